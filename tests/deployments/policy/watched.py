"""The operator's policy and the tenants' keys, polled as a server polls them, on a clock that the test moves."""

from decoding.guard.guard import Guard
from decoding.guard.scanner import Scanner
from decoding.matching.search import ListSearch
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import Settings
from deployments.tokenizer.keys import Keys
from tests.scripted import pickled

PAST_THE_DELAY = 16


class Watched:
    def __init__(self, after=None, **settings):
        """`after` is a replica whose last good rules this one can recall."""
        self.now, given = 0.0, Settings(**settings)
        saved = pickled({good.stamp.name: good for good in after.operator.last_good}) if after else {}
        self.operator = OperatorPolicy(given, lambda token_id: token_id < 100, lambda: self.now, saved.get)
        self.keys = Keys(None, given.policy, lambda: self.now, after and pickled(after.keys.tenants))

    def wait(self, seconds=2):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.operator.poll()
            self.keys.poll()
        return self

    @property
    def policy(self):
        return self.operator.policy

    @property
    def phrases(self):
        return {phrase for rule in self.policy.rules for phrase in rule.blocklist.phrases}

    def shows(self, text, tenant=None):
        """What a reader would get of the text."""
        guard = Guard(Scanner([(rule, ListSearch(rule.blocklist, False)) for rule in self.policy.rules_for(tenant)]))
        first = guard.feed(text)
        return first.text + ("" if first.is_stopped else guard.finish().text)
