from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from deployments.cli.train import read_corpus
from model.training.folder import STATE, open_folder
from model.training.recipe import Recipe
from model.training.run import TrainingRun
from model.training.state import read_state

TINY = Recipe(layers=1, heads=2, width=32, context=16, steps=30, batch_characters=256)


@pytest.fixture(scope="session")
def text_path():
    return Path(__file__).with_name("harbour.txt")


@pytest.fixture(scope="session")
def open_run(text_path):
    @contextmanager
    def open_run(out, corpus=text_path, resume=False, overwrite=False, device="cpu", **settings):
        with open_folder(out) as folder:
            run = TrainingRun(read_corpus(corpus), replace(TINY, **settings), folder, torch.device(device))
            if resume:
                run.restore(read_state(out / STATE))
            else:
                folder.claim(overwrite)
            yield run

    return open_run


@pytest.fixture(scope="session")
def train(open_run):
    def train(out, **options):
        with open_run(out, **options) as run:
            for _ in run.steps():
                pass
        return run

    return train


@pytest.fixture(scope="session")
def finished(train, tmp_path_factory):
    """The folder of a tiny run that nothing disturbed. Tests only read it."""
    out = tmp_path_factory.mktemp("finished")
    train(out)
    return out
