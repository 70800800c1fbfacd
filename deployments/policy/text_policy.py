"""The operator's policy in a process that has no sampler, for the text that it checks itself."""

import threading
from collections.abc import Callable
from contextlib import suppress

from decoding.guard.inputs import InputCheck
from decoding.guard.texts import Searches
from decoding.rules.blocklist import BlocklistError
from decoding.rules.policy import EMPTY_POLICY
from deployments.audit.changes import ChangeTrail
from deployments.policy.operator_policy import OperatorPolicy
from deployments.policy.sources import Recall, recall_nothing
from deployments.settings import PolicySettings

_UNKNOWN = object()


class TextPolicy:
    """A server's tokenizer needs the operator's lists only for `/check`, so it reads and compiles them at the first.

    Every method blocks, so call it on a thread.
    """

    def __init__(
        self,
        settings: PolicySettings,
        has_token: Callable[[int], bool] = lambda _: True,
        recall: Recall = recall_nothing,
        trail: ChangeTrail | None = None,
    ) -> None:
        self.settings, self.searches = settings, Searches(settings.match_accents)
        self.check_input = InputCheck(self.searches)
        self.operator: OperatorPolicy | None = None
        self.policy, self.is_complete = EMPTY_POLICY, False
        self.read_inline: Callable[[], object] | None = None
        """Gives `user_config` where another deployment gets it, or raises `LookupError`."""
        self._has_token, self._recall, self._trail = has_token, recall, trail
        self._inline, self._compiles_all, self._lock = _UNKNOWN, False, threading.RLock()
        if settings.policy or settings.audit_context:
            self._adopt(self._open())

    def complete(self) -> OperatorPolicy:
        """From now on `policy` has every source's rules, compiled. Raises `BlocklistError` if one has never loaded."""
        with self._lock:
            operator = self._open()
            self.follow_inline()
            if self.read_inline and not operator.has_inline:
                raise BlocklistError(operator.error or "Serve's controller has not said what user_config holds")
            self._compiles_all = True
            self._adopt(operator)
            self.is_complete = True
            return operator

    def poll(self) -> None:
        with self._lock:
            if self.operator:
                self.operator.poll()
                if self.operator.policy is not self.policy:
                    self._adopt(self.operator)

    def follow_inline(self) -> None:
        """At a fault the last good entries stay, and the model replicas report it."""
        with suppress(LookupError, BlocklistError):
            if self.operator and self.read_inline and (config := self.read_inline()) != self._inline:
                with self._lock:
                    self._inline = config
                    self.operator.set_inline(config)

    def _open(self) -> OperatorPolicy:
        if not self.operator:
            # Other replicas' rules are recalled only now, so that no later reload waits for Ray's head.
            self.operator = OperatorPolicy(
                self.settings,
                self._has_token,
                recall=lambda name: None if self.operator else self._recall(name),
                trail=self._trail,
            )
        return self.operator

    def _adopt(self, operator: OperatorPolicy) -> None:
        """Compiles the lists first, so that no request waits for that."""
        policy = operator.policy
        for rule in policy.rules:
            if self._compiles_all or "input" in rule.parts:
                self.searches[rule.blocklist]
        self.policy = policy
