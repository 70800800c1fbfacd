"""The operator's policy in a replica that has no sampler, for the text that it checks itself."""

from decoding.guard.inputs import InputCheck
from decoding.guard.texts import Searches
from decoding.rules.policy import EMPTY_POLICY, Policy
from deployments.policy.operator_policy import OperatorPolicy


class TextPolicy:
    def __init__(self, operator: OperatorPolicy | None, match_accents: bool) -> None:
        self.operator, self.searches = operator, Searches(match_accents)
        self.check_input = InputCheck(self.searches)
        self.policy = EMPTY_POLICY
        if operator:
            self._adopt(operator.policy)

    def poll(self) -> None:
        """Call it on a thread."""
        if self.operator:
            self.operator.poll()
            self._adopt(self.operator.policy)

    def _adopt(self, policy: Policy) -> None:
        """Compiles the rules on input first, so that no request waits for that."""
        for rule in policy.rules if policy is not self.policy else ():
            if "input" in rule.parts:
                self.searches[rule.blocklist]
        self.policy = policy
