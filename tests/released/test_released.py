"""What a release offered, and what its users stored, keeps working. Each folder here is named after its commit.

Never edit those folders. tests/cluster deploys the first one's Serve config.
"""

import argparse
import json
import runpy
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from deployments.cli.main import COMMANDS, main
from deployments.settings import Settings
from deployments.tokenizer.http.schema import openapi
from model.training.state import read_state
from tests.scripted import prefers

RELEASES = FIRST, SECOND = [Path(__file__).parent / commit for commit in ("8fe4cd9", "b05a16f")]


def offered(kind):
    """Each command with its flags, or each route with its fields, of every release."""
    surfaces = {release.name: json.loads((release / "surface.json").read_text())[kind] for release in RELEASES}
    return [pytest.param(*each, id=f"{name} {each[0]}") for name, it in surfaces.items() for each in it.items()]


@pytest.fixture(scope="module")
def document():
    return openapi()


def field_names(part, schemas, seen):
    """Of every object in this part of the OpenAPI document, and in the schemas that it refers to."""
    if isinstance(part, dict):
        yield from part.get("properties", ())
        if (reference := part.get("$ref")) and reference not in seen:
            seen.add(reference)
            yield from field_names(schemas[reference.rpartition("/")[2]], schemas, seen)
        part = list(part.values())
    for inner in part if isinstance(part, list) else ():
        yield from field_names(inner, schemas, seen)


@pytest.mark.parametrize(("command", "flags"), offered("flags"))
def test_its_flags_exist(command, flags):
    assert command in COMMANDS
    parser = argparse.ArgumentParser()
    import_module(f"deployments.cli.{command}").add_arguments(parser)
    assert set(flags) <= {flag for action in parser._actions for flag in action.option_strings}


@pytest.mark.parametrize(("route", "fields"), offered("fields"))
def test_its_fields_exist(document, route, fields):
    names = field_names(document["paths"][route], document["components"]["schemas"], set())
    assert set(fields) <= set(names)


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_its_configs_settings_are_the_defaults(release):
    (application,) = yaml.safe_load((release / "serve_config.yaml").read_text())["applications"]
    assert Settings(**application["args"]) == Settings()


def test_its_policy_acts_as_it_did_and_gives_its_audit_lines(stage, tmp_path):
    script = prefers("Acme, bob@example.com: a guarantee")
    served = stage(script, policy=SECOND / "policy.yaml", audit_log=tmp_path / "hits.jsonl")
    assert served.generate(max_tokens=50)["text"] == "another company, [redacted]: a guarantee"
    then, now = ([*map(json.loads, (at / "hits.jsonl").read_text().splitlines())] for at in (SECOND, tmp_path))
    lasting = then[0].keys() - {"time", "request_id", "version"}
    assert all(line.keys() >= then[0].keys() for line in now)
    assert {tuple(map(line.get, lasting)) for line in now} == {tuple(map(line.get, lasting)) for line in then}


def test_its_program_runs():
    assert runpy.run_path(str(SECOND / "program.py"))["reply"]["blocklist"]["hits"]


@torch.no_grad()
def test_its_model_gives_the_probabilities_that_transformers_does(stage):
    folder, prompt = FIRST / "character-model", "First Citizen:"
    (choice,) = stage(folder=folder, precision="float32").generate(prompt, max_tokens=16, temperature=1)["choices"]
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(prompt) + choice["token_ids"])
    logprobs = AutoModelForCausalLM.from_pretrained(folder)(ids[None, :-1]).logits[0].log_softmax(-1)
    assert len(choice["text"]) == 16
    assert choice["logprob"] == pytest.approx(logprobs.gather(1, ids[1:, None])[-16:].sum().item(), abs=1e-3)


def test_its_half_trained_model_resumes(tmp_path, capsys):
    folder = shutil.copytree(FIRST / "character-model", tmp_path / "model")
    before = read_state(folder / "training_state.pt").checks
    assert main(["train", str(FIRST / "corpus.txt"), "--out", str(folder), "--resume", "--device=cpu"]) == 0
    assert "Resuming after step 40" in capsys.readouterr().err
    after = read_state(folder / "training_state.pt").checks
    assert after[: len(before)] == before
    assert after[-1].step == 600
    # A run that had lost its weights would begin again at a higher loss.
    assert after[len(before)].training_loss < before[-1].training_loss
    assert after[-1].validation_loss < before[-1].validation_loss
