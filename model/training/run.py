"""One training run: learn, check, save, and keep the best weights."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import psutil
import torch

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.architecture import read_architecture
from model.networks.weights import load_network
from model.training.batches import TrainingBatches, validation_windows
from model.training.corpus import Corpus
from model.training.description import model_files, trained_config
from model.training.folder import PLOT, STATE, ModelFolder
from model.training.learner import Learner, measure_loss
from model.training.plot import plot_losses
from model.training.recipe import Recipe
from model.training.state import Check, SavedState, best_of

# How much validation text a check reads. Reading all of it each time would take longer than the training.
CHARACTERS_PER_CHECK = 16_384
CHARACTERS_AT_THE_END = 262_144
FEWEST_STEPS_PER_CHECK, MOST_STEPS_PER_CHECK = 10, 100
SMALLER = "lower --width, --layers, --context or --batch-characters"


@dataclass(frozen=True)
class Progress:
    step: int
    share: float  # the fraction of the schedule that is done
    training_loss: float


@dataclass(frozen=True)
class Outcome:
    best: Check
    last: Check
    validation_loss: float  # of the saved model
    validated_characters: int
    validated_all: bool


def require_trainable(corpus: Corpus, recipe: Recipe, device: torch.device) -> None:
    corpus.require_window(recipe.context)
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    needed = recipe.least_memory(len(corpus.characters))
    if needed > memory:
        raise ModelError(
            f"these settings need at least {needed / 2**30:,.1f} GiB of memory, "
            f"and the {'GPU' if on_gpu else 'machine'} has {memory / 2**30:,.1f}; {SMALLER}"
        )


class TrainingRun:
    def __init__(self, corpus: Corpus, recipe: Recipe, folder: ModelFolder, device: torch.device) -> None:
        require_trainable(corpus, recipe, device)
        self.corpus, self.recipe, self._folder, self._device = corpus, recipe, folder, device
        self._config = trained_config(recipe, len(corpus.characters))
        self.learner = Learner(read_architecture(self._config), recipe, device)
        self._batches = TrainingBatches(corpus.training, recipe)
        self._check_windows = validation_windows(corpus.validation, recipe.context, CHARACTERS_PER_CHECK)
        # A small text is overfitted within a few passes, so it is checked after each.
        self._steps_per_check = min(max(self._batches.steps_per_pass, FEWEST_STEPS_PER_CHECK), MOST_STEPS_PER_CHECK)
        self.checks: list[Check] = []

    def restore(self, state: SavedState) -> None:
        if state.corpus_digest != self.corpus.digest:
            raise ModelError(f"{self.corpus.name} is not the text that the run in {self._folder.path} began with")
        self._folder.require_own_model()
        self.learner.restore(state.learner)
        self.checks = list(state.checks)
        # The state is saved before the model, so after a kill the model may be out of date. Write it again.
        self._folder.write(self._visible_files())

    @property
    def saved_progress(self) -> Progress:
        if not self.checks:
            return Progress(0, 0.0, math.nan)
        last = self.checks[-1]
        return Progress(last.step, self.recipe.progress(last.step, last.seconds), last.training_loss)

    def steps(self) -> Iterator[Progress]:
        """Trains to the end of the schedule, reporting after each step."""
        step, share = self.saved_progress.step, self.saved_progress.share
        started = time.monotonic() - (self.checks[-1].seconds if self.checks else 0)
        losses: list[float] = []
        while share < 1:
            windows = self._batches.at(step, self._window_length(step, share))
            losses.append(self._finite(self.learner.learn(windows, self.recipe.rate_share(step, share))))
            step, seconds = step + 1, time.monotonic() - started
            share = self.recipe.progress(step, seconds)
            progress = Progress(step, share, fmean(losses[-10:]))
            if share == 1 or len(losses) == self._steps_per_check:
                self._check(step, seconds, fmean(losses))
                losses.clear()
            yield progress

    def outcome(self) -> Outcome:
        """Measures the model in the folder, loaded as the server loads it."""
        network = load_network(Checkpoint(str(self._folder.path)), "float32", self._device)
        validation, context = self.corpus.validation, self.recipe.context
        windows = validation_windows(validation, context, CHARACTERS_AT_THE_END)
        characters = len(windows) * context
        validated_all = characters + context >= len(validation)
        return Outcome(best_of(self.checks), self.checks[-1], measure_loss(network, windows), characters, validated_all)

    def _window_length(self, step: int, share: float) -> int:
        return self.recipe.window_length(share, self._batches.passes_before(step))

    def _check(self, step: int, seconds: float, training_loss: float) -> None:
        validation_loss = self._finite(measure_loss(self.learner.network, self._check_windows))
        self.checks.append(Check(step, seconds, training_loss, validation_loss))
        state = SavedState(self.recipe, self.corpus.digest, self.checks, self.learner.state())
        self._folder.write({STATE: state.to_bytes(), **self._visible_files()})

    def _visible_files(self) -> dict[str, bytes]:
        """The files to save beside the state: the plot, and the model if the last check is the best so far."""
        is_best = best_of(self.checks) is self.checks[-1]
        model = model_files(self._config, self.corpus.characters, self.learner.network) if is_best else {}
        short_window_steps = [
            check.step
            for check in self.checks
            if self._window_length(check.step, self.recipe.progress(check.step, check.seconds)) < self.recipe.context
        ]
        return model | {PLOT: plot_losses(self.checks, max(short_window_steps, default=0))}

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            kept = f"{self._folder.path} keeps the best model so far" if self.checks else "nothing was saved"
            raise ModelError(f"training diverged (the loss is {loss}) and {kept}; try a lower --learning-rate")
        return loss
