"""What a release offered, and what its users stored, keeps working. Each folder here is named after its commit.

Never edit those folders. tests/cluster deploys the Serve config.
"""

import argparse
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from deployments.cli.main import COMMANDS, main
from deployments.tokenizer.http.schema import openapi
from model.training.state import read_state

RELEASE = Path(__file__).parent / "8fe4cd9"
SURFACE = json.loads((RELEASE / "surface.json").read_text())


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


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_its_flags_exist(command):
    assert command in COMMANDS
    parser = argparse.ArgumentParser()
    import_module(f"deployments.cli.{command}").add_arguments(parser)
    assert set(SURFACE["flags"][command]) <= {flag for action in parser._actions for flag in action.option_strings}


@pytest.mark.parametrize("route", SURFACE["fields"])
def test_its_fields_exist(route):
    document = openapi()
    names = field_names(document["paths"][route], document["components"]["schemas"], set())
    assert set(SURFACE["fields"][route]) <= set(names)


@torch.no_grad()
def test_its_model_gives_the_probabilities_that_transformers_does(stage):
    folder, prompt = RELEASE / "character-model", "First Citizen:"
    (choice,) = stage(folder=folder, precision="float32").generate(prompt, max_tokens=16, temperature=1)["choices"]
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder).encode(prompt) + choice["token_ids"])
    logprobs = AutoModelForCausalLM.from_pretrained(folder)(ids[None, :-1]).logits[0].log_softmax(-1)
    assert len(choice["text"]) == 16
    assert choice["logprob"] == pytest.approx(logprobs.gather(1, ids[1:, None])[-16:].sum().item(), abs=1e-3)


def test_its_half_trained_model_resumes(tmp_path, capsys):
    folder = shutil.copytree(RELEASE / "character-model", tmp_path / "model")
    before = read_state(folder / "training_state.pt").checks
    assert main(["train", str(RELEASE / "corpus.txt"), "--out", str(folder), "--resume", "--device=cpu"]) == 0
    assert "Resuming after step 40" in capsys.readouterr().err
    after = read_state(folder / "training_state.pt").checks
    assert after[: len(before)] == before
    assert after[-1].step == 600
    # A run that had lost its weights would begin again at a higher loss.
    assert after[len(before)].training_loss < before[-1].training_loss
    assert after[-1].validation_loss < before[-1].validation_loss
