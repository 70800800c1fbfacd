"""A stage whose tokens come from upstream engines: by default from one double of vLLM that follows the script."""

import asyncio
from pathlib import Path

from decoding.rules.blocklist import EMPTY_BLOCKLIST, Blocklist
from deployments.policy.operator_policy import OperatorPolicy
from deployments.sampler.local import LocalSampler
from deployments.upstream.service import UpstreamService
from tests.scripted import Stage
from tests.vllm_double import VllmDouble


class UpstreamStage(Stage):
    def __init__(self, folder, script=None, doubles=({},), **settings):
        """`doubles` has the quirks of each. With `upstream`, there are none."""
        self.doubles = [] if "upstream" in settings else [VllmDouble(Path(folder), script, **each) for each in doubles]
        self._has_started = False
        super().__init__(
            folder, script, **{"upstream": [each.url for each in self.doubles], "run_ahead": 32} | settings
        )

    @property
    def double(self):
        return self.doubles[0]

    def start_model(self, script, operator=EMPTY_BLOCKLIST, pages=None):
        vocabulary = self.translator.vocabulary
        operator = self.policy_of(operator) if isinstance(operator, Blocklist) else operator
        if self.settings.policy:
            operator = OperatorPolicy(self.settings, vocabulary.has_token).policy
        self.sampler = LocalSampler(vocabulary, self.settings.match_accents)
        self.sample = self._pickled_sample if self.hops else self.sampler
        model = UpstreamService(
            self.settings, vocabulary, lambda call: self.sample(call), self.sampler.steering, operator
        )
        if not self._has_started:
            self._has_started = True
            for double in self.doubles:
                double.max_model_len = min(double.max_model_len or 2**20, self.translator.context_length)
                self.run(double.start())
            try:
                self.run(model.start())
            except Exception:
                self.stop()
                raise
            for double in self.doubles:
                double.requests.clear()
        model.task = self.loop.get_loop().create_task(model.run())
        return model

    def until(self, is_so):
        async def wait():
            async with asyncio.timeout(30):
                while not is_so():
                    await asyncio.sleep(0.002)

        return wait()

    def stop(self):
        for double in self.doubles:
            self.run(double.kill())

    @property
    def is_idle(self):
        pool = self.model.pool
        self.run(self.until(lambda: not (pool.seated or pool.waiting or any(each.open for each in self.doubles))))
        self.stop()
        return not any(each.faults for each in self.doubles)
