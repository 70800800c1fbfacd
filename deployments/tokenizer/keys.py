"""Who may send requests: the holder of `BRIDLE_API_KEY`, and the policy's tenants."""

import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from decoding.rules.blocklist import BlocklistError
from decoding.rules.files.policy_file import read_tenants
from deployments.policy.watch import WatchedFile
from deployments.tokenizer.errors import ApiError


class Tenants(NamedTuple):
    by_key: Mapping[str, str]  # by the key's SHA-256
    were_named: bool  # now or earlier, since removing the last tenant must not open the server to everyone


class Keys:
    def __init__(
        self,
        api_key: str | None,
        policy: Path | None = None,
        clock: Callable[[], float] = time.monotonic,
        last_good: Tenants | None = None,
    ) -> None:
        """Raises if the policy is broken, unless `last_good` has what another replica read from it."""
        if api_key is not None and not api_key.strip():
            raise ValueError("BRIDLE_API_KEY is set and empty; give it a key, or unset it to serve without one")
        self._own = None if api_key is None else _digest(api_key.encode())
        self.tenants = last_good or Tenants({}, were_named=False)
        self._file = None if policy is None else WatchedFile(policy, clock, read_tenants)
        if self._file and isinstance(self._file.outcome, BlocklistError) and not last_good:
            raise self._file.outcome
        self._accept()

    @property
    def are_needed(self) -> bool:
        return self._own is not None or self.tenants.were_named

    def tenant_of(self, authorization: str) -> str | None:
        """Raises `ApiError` for a missing or unknown key."""
        if not self.are_needed:
            return None
        scheme, _, given = authorization.partition(" ")
        # Only digests are compared, so the time that it takes tells nothing of a key.
        digest, by_key = _digest(given.encode("latin-1")), self.tenants.by_key
        if scheme.lower() == "bearer" and given.strip() and (digest in by_key or digest == self._own):
            return by_key.get(digest)
        raise ApiError(401, "send this server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    def poll(self) -> None:
        if self._file and self._file.poll():
            self._accept()

    def _accept(self) -> None:
        """At a fault the last good keys stay, and the model replicas report it."""
        if self._file and not isinstance(by_key := self._file.outcome, BlocklistError):
            self.tenants = Tenants(by_key or {}, self.tenants.were_named or by_key is not None)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key.strip()).hexdigest()
