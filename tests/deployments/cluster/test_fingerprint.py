from types import SimpleNamespace

import numpy as np
import pytest

from decoding.spec import Options, TaskSpec
from decoding.state import State, Token
from deployments.cluster import fingerprint
from deployments.cluster.fingerprint import MismatchError, fingerprint_of, job_fingerprint, seal, unseal
from deployments.messages import Call, Step, TaskSteps
from deployments.model.loading import with_fallback
from deployments.settings import Settings
from model.checkpoint import Checkpoint
from tests.scripted import pickled, says


def vocabulary(tokens=(b"a", b"b"), ends=(0,)):
    return SimpleNamespace(token_bytes=list(tokens), end_token_ids=ends)


def test_it_covers_the_vocabulary_the_matching_options_and_the_protocol(monkeypatch):
    seen = [fingerprint_of(vocabulary(), False), fingerprint_of(vocabulary(), True)]
    assert seen[0] == fingerprint_of(vocabulary(), False)
    seen += [fingerprint_of(vocabulary((b"b", b"a")), False), fingerprint_of(vocabulary(ends=(1,)), False)]
    monkeypatch.setitem(Token.__annotations__, "a_new_field", int)
    seen.append(fingerprint_of(vocabulary(), False))
    monkeypatch.setattr(fingerprint, "PROTOCOL", 0)
    seen.append(fingerprint_of(vocabulary(), False))
    assert len(set(seen)) == 6


def test_a_message_is_not_unpickled_under_another_fingerprint():
    with pytest.raises(MismatchError):
        unseal(("old", b"not a pickle that this version can read", []), "new")


def test_whole_rows_travel_beside_the_pickle():
    options, rows = Options(1), np.arange(100_000, dtype=np.float32).reshape(2, -1)
    envelope = seal(Call([TaskSteps(TaskSpec(options), State.start(options), [Step(list(rows))])], ""), "same")
    assert len(envelope[1]) < 2000
    assert np.array_equal(unseal(pickled(envelope), "same").tasks[0].steps[0].logits, rows)


def test_a_model_replica_samples_for_itself_when_no_sampler_matches(stage):
    served, tries = stage(says(" dog dog")), []

    async def mismatched(call):
        tries.append(call)
        raise MismatchError

    served.sample = with_fallback(mismatched, served.sampler)
    assert served.generate()["text"] == " dog dog"
    assert len(tries) == 1


def test_a_job_goes_only_to_the_model_that_its_tokenizer_names():
    models = [{}, {"model": "other"}, {"revision": "abc"}, {"max_model_len": 9}, {"match_accents": True}]
    assert len({job_fingerprint(vocabulary(), Settings(**each)) for each in models}) == len(models)
    assert job_fingerprint(vocabulary(), Settings(max_tokens=9)) == job_fingerprint(vocabulary(), Settings())


def test_one_changed_byte_gives_other_weights(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    hashes = []
    for middle in (b"a", b"b", b"a"):
        (tmp_path / "model.safetensors").write_bytes(bytes(2**20) + middle + bytes(2**20))
        hashes.append(Checkpoint(str(tmp_path)).weights_hash)
    assert hashes[0] == hashes[2] != hashes[1]
