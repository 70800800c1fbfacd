"""Who may send requests: the holder of `BRIDLE_API_KEY`, and the policy's tenants."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from decoding.lists.policy_file import read_tenants
from deployments.tokenizer.errors import ApiError
from deployments.watch import POLL_SECONDS, FileWatch


class Keys:
    def __init__(
        self, api_key: str | None, policy: Path | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        if api_key is not None and not api_key.strip():
            raise ValueError("BRIDLE_API_KEY is set and empty; give it a key, or unset it to serve without one")
        self._own = None if api_key is None else _digest(api_key.encode())
        self._tenants: Mapping[str, str] = {}
        self.are_needed = api_key is not None
        self._watch = None if policy is None else FileWatch(policy, clock)
        if policy:
            self._accept(read_tenants(policy))

    def tenant_of(self, authorization: str) -> str | None:
        """Raises `ApiError` for a missing or unknown key."""
        if not self.are_needed:
            return None
        scheme, _, given = authorization.partition(" ")
        # Only digests are compared, so the time that it takes tells nothing of a key.
        digest = _digest(given.encode("latin-1"))
        if scheme.lower() == "bearer" and given.strip() and (digest in self._tenants or digest == self._own):
            return self._tenants.get(digest)
        raise ApiError(401, "send this server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def watch(self) -> None:
        while self._watch:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.poll)

    def poll(self) -> None:
        if not self._watch or not self._watch.is_due() or self._watch.is_special:
            return
        try:
            tenants = read_tenants(self._watch.path)
        except Exception:  # The last good keys stay, and the model replicas report the fault.
            self._watch.read_again_later()
            return
        if self._watch.confirm_read():
            self._accept(tenants)

    def _accept(self, tenants: Mapping[str, str] | None) -> None:
        self._tenants = tenants or {}
        self.are_needed |= tenants is not None  # Removing the last tenant must not open the server to everyone.


def _digest(key: bytes) -> str:
    return hashlib.sha256(key.strip()).hexdigest()
