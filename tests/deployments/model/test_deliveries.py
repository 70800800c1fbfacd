import random
from collections import Counter

import pytest

from decoding.rules.blocklist import Blocklist
from deployments.model.deliveries import Deliveries
from deployments.sampler import service
from deployments.sampler.local import LocalSampler
from tests.scripted import says


@pytest.mark.parametrize("seed", range(3))
def test_each_list_travels_once_to_each_sampler_replica(stage, monkeypatch, seed):
    monkeypatch.setattr(service, "SLOW_DECISION_SECONDS", 1e9)  # A slow list travels with every step.
    served, rng = stage(says(" dog" * 30), operator=Blocklist.of(["cat"]), threaded=True), random.Random(seed)
    samplers = {name: LocalSampler(served.translator.vocabulary, False) for name in "abcd"}
    deliveries, travelled, routed_to = Deliveries(), Counter(), "abcd"

    async def sample(call):
        replica = rng.choice(routed_to)

        def dispatch(call):
            travelled.update((replica, *each.phrases) for each in call.lists)
            return samplers[replica](call)

        return await deliveries.send(call, replica, dispatch)

    served.sample = sample
    replies = served.together([{"prompt": ">"}] * 3 + [{"prompt": ">", "blocked_phrases": ["moon"]}], [0, 9, 40, 0])
    assert [reply["text"] for reply in replies] == [" dog" * 30] * 4
    for routed_to in "dcba":  # noqa: B007  # Chance may have left one out.
        served.generate(blocked_phrases=["moon"], max_tokens=2)
    assert travelled == {(replica, phrase): 1 for replica in "abcd" for phrase in ("cat", "moon")}

    samplers["a"] = LocalSampler(served.translator.vocabulary, False)  # as if its cache had dropped the list
    assert served.generate()["text"] == " dog" * 30
    assert travelled["a", "cat"] == 2
