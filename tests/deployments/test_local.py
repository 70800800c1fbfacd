import asyncio
import subprocess
import sys

import numpy as np
import pytest

from deployments import LocalModel
from tests import rule
from tests.checkpoints import write_checkpoint

FIELDS = {"prompt": "the quick", "max_tokens": 20, "temperature": 1, "seed": 3, "logprobs": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    write_checkpoint(folder)
    (folder / "list.txt").write_text("*e*\n")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with LocalModel(folder, device="cpu", blocklist=[folder / "list.txt"], max_batch_size=4) as model:
        yield model


def test_it_gives_the_servers_reply_for_the_same_seed(stage, folder):
    with LocalModel(folder, device="cpu") as model:
        for fields in (FIELDS, FIELDS | {"blocked_phrases": ["*a*"], "n": 2}):
            assert model.generate(**fields) == stage(folder=folder, device="cpu").generate(**fields)
    with pytest.raises(RuntimeError, match="closed"):
        model.generate(**FIELDS)


def test_many_requests_run_as_a_batch_in_order_with_progress(model, capsys):
    requests = [FIELDS | {"seed": seed, "n": 1 + seed % 3} for seed in range(30)]
    replies = model.generate_many(requests)
    assert "30/30" in capsys.readouterr().err
    assert replies[::7] == [model.generate(**fields) for fields in requests[::7]]
    assert not any(rule.is_blocked(reply["text"], ["*e*"]) for reply in replies)


def test_it_works_inside_a_running_event_loop(model):
    async def cell():
        return model.generate(**FIELDS)

    assert asyncio.run(cell()) == model.generate(**FIELDS)


def test_a_mistake_raises_the_servers_message(model, folder):
    with pytest.raises(ValueError, match="request 1: blocked_phrase: no such field; did you mean blocked_phrases"):
        model.generate_many([FIELDS, FIELDS | {"blocked_phrase": ["a"]}])
    with pytest.raises(ValueError, match="request 0: it must be a dict of fields"):
        model.generate_many(["hello"])
    with pytest.raises(ValueError, match="a value of the type object"):
        model.generate(prompt=object())
    with pytest.raises(ValueError, match="request_timeout is only for a server"):
        LocalModel(folder, request_timeout=5)
    with pytest.raises(ValueError, match="stream: "):
        model.generate(**FIELDS, stream=True)
    with pytest.raises(ValueError, match="precison"):
        LocalModel(folder, precison="int8")
    with pytest.raises(ValueError, match="no tenant 'north'"):
        LocalModel(folder, tenant="north")


def test_arrays_and_sets_are_taken_as_lists(model):
    given = FIELDS | {"seed": np.int64(3), "blocked_phrases": {"*a*"}, "blocked_token_ids": np.arange(9)}
    assert model.generate(**given) == model.generate(**FIELDS, blocked_phrases=["*a*"], blocked_token_ids=[*range(9)])


def test_a_request_that_the_cache_cannot_hold_is_refused_before_any_runs(folder):
    with LocalModel(folder, device="cpu", kv_cache_memory="256KiB") as model:
        with pytest.raises(ValueError, match=r"request 1: .* the KV cache has room for"):
            model.generate_many([FIELDS, FIELDS | {"max_tokens": 200, "n": 16}])
        assert model._service.engine.totals.steps == 0


def test_it_needs_no_ray_and_lets_python_exit(folder):
    code = f"import sys, deployments; m = deployments.LocalModel({str(folder)!r}); m.generate(prompt='a')"
    code += "; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"


@pytest.mark.parametrize("ending", ["m.close()", "del m", "pass"])
def test_its_thread_has_ended_before_python_exits(folder, ending):
    code = "import atexit, threading; atexit.register(lambda: print(thread.is_alive())); import deployments"
    code += f"; m = deployments.LocalModel({str(folder)!r}); m.generate(prompt='a')"
    code += f"; thread = next(each for each in threading.enumerate() if each.name == 'bridle'); {ending}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "False\n"
