"""`bridle train`: trains a character model on a text file."""

import argparse
import shlex
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from decoding import safe_nucleus_sample
from decoding.rules.files.encoding import EncodingError, decode_text
from deployments.cli.errors import CommandError
from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.weights import load_network
from model.torch_backend.attention import attend_causally
from model.training.corpus import Corpus, corpus_of
from model.training.description import WEIGHTS
from model.training.folder import PLOT, STATE, open_folder
from model.training.recipe import Recipe, flag_of
from model.training.run import SMALLER, Outcome, TrainingRun, require_trainable
from model.training.state import SavedState, read_state

SAMPLE_CHARACTERS = 200
SAMPLE_TOP_P = 0.9

SETTINGS = {
    "layers": "transformer blocks",
    "heads": "attention heads",
    "width": "size of the hidden state",
    "context": "characters that the model sees",
    "batch_characters": "characters in a step",
    "learning_rate": "Muon's peak rate",
    "weight_decay": "Muon's weight decay",
    "seed": "decides the first weights and the order of the text",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Recipe()
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help="a text file; its last tenth is for validation")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the model")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, metavar="N", help=f"length of the schedule ({defaults.steps})")
    length.add_argument("--minutes", type=float, metavar="N", help="fit the whole schedule into this time")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on with the run in DIR, with its settings")
    existing.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    for name, meaning in SETTINGS.items():
        default = getattr(defaults, name)
        parser.add_argument(flag_of(name), type=type(default), metavar="N", help=f"{meaning} ({default})")
    parser.add_argument("--encoding", help="of CORPUS, where it is not UTF-8, UTF-16 or Windows-1252")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto takes a GPU if any")


def run(arguments: argparse.Namespace) -> int:
    out: Path = arguments.out.expanduser()
    given = {field.name: value for field in fields(Recipe) if (value := getattr(arguments, field.name)) is not None}
    device = _device(arguments.device)
    saved = _saved_state(out, given) if arguments.resume else None
    recipe = saved.recipe if saved else Recipe(**given)
    corpus = read_corpus(arguments.corpus, arguments.encoding)
    require_trainable(corpus, recipe, device)  # before the folder is made

    with open_folder(out) as folder:
        if saved is None:
            folder.claim(arguments.overwrite)
        try:
            training = TrainingRun(corpus, recipe, folder, device)
            if saved is not None:
                training.restore(saved)
            _train(training, device)
        except torch.OutOfMemoryError:
            raise CommandError(f"the GPU ran out of memory; free some, or {SMALLER}") from None
        _report(training.outcome(), _sample(out, training), out)
    return 0


def read_corpus(path: Path, encoding: str | None = None) -> Corpus:
    if path.is_dir():
        raise ModelError(f"{path} is a folder; join its texts into one file and give that")
    try:
        text, guessed_windows_1252 = decode_text(path.read_bytes(), encoding)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None
    except EncodingError as error:
        raise ModelError(f"{path}: {error}") from None
    if guessed_windows_1252:
        _note(f"{path} is not UTF-8 and was read as Windows-1252; if that is wrong, pass --encoding")
    return corpus_of(text, str(path))


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device is cuda, but torch finds no GPU; pass --device cpu")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _saved_state(out: Path, given: dict[str, Any]) -> SavedState | None:
    if not out.exists():
        raise CommandError(f"there is nothing to resume: {out} does not exist")
    if not (out / STATE).exists():
        if (out / WEIGHTS).exists():
            raise CommandError(f"there is nothing to resume: {out} has no {STATE}")
        _note(f"Nothing was saved in {out} yet, so training starts from the beginning")
        return None
    saved = read_state(out / STATE)
    for name, value in given.items():
        if value != getattr(saved.recipe, name) or (name == "steps" and saved.recipe.minutes is not None):
            raise CommandError(
                f"the run in {out} did not begin with {flag_of(name)} {value}, and --resume keeps its settings; "
                f"leave out {flag_of(name)}, or start a new run"
            )
    return saved


def _train(training: TrainingRun, device: torch.device) -> None:
    corpus, begun = training.corpus, training.saved_progress
    parameters = sum(weight.numel() for weight in training.learner.network.parameters())
    print(f"Text: {len(corpus.tokens):,} characters, {len(corpus.characters):,} different")
    print(f"Model: {parameters:,} parameters, on {device.type}", flush=True)
    if begun.step:
        _note(f"Resuming after step {begun.step:,}" if begun.share < 1 else "This run has already finished")
    layout = "{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"
    seconds_per_redraw = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    try:
        with tqdm(total=1, initial=begun.share, bar_format=layout, mininterval=seconds_per_redraw, miniters=0) as bar:
            for progress in training.steps():
                validation = f", validation {training.checks[-1].validation_loss:.3f}" if training.checks else ""
                bar.set_postfix_str(f"step {progress.step}, loss {progress.training_loss:.3f}{validation}", False)
                bar.update(progress.share - bar.n)
    except KeyboardInterrupt:
        _note("Stopped; --resume goes on from the last save" if training.checks else "Stopped before the first save")
        raise


def _sample(out: Path, training: TrainingRun) -> str:
    """The saved model's continuation of the training text."""
    network = load_network(Checkpoint(str(out)), "float32", torch.device("cpu"))
    context, generator = training.recipe.context, torch.Generator().manual_seed(training.recipe.seed)
    tokens, nothing_blocked = training.corpus.training[-1:].tolist(), torch.empty(0, dtype=torch.long)
    for _ in range(SAMPLE_CHARACTERS):
        window = torch.tensor([tokens[-context:]])
        logits = network.head(network(window, torch.arange(window.shape[1]), attend_causally)[:, -1])
        tokens.append(int(safe_nucleus_sample(logits, SAMPLE_TOP_P, nothing_blocked, generator)))
    return "".join(training.corpus.characters[token] for token in tokens[1:])


def _report(outcome: Outcome, sample: str, out: Path) -> None:
    extent = "the whole validation text"
    if not outcome.validated_all:
        extent = f"{outcome.validated_characters:,} characters spread through the validation text"
    print(f"Best validation loss: {outcome.validation_loss:.4f} over {extent}")
    print(f"Kept step {outcome.best.step:,} of {outcome.last.step:,}; the loss curves are in {out / PLOT}")
    if outcome.best.step < outcome.last.step / 2:
        print("The model overfitted early: a shorter schedule, a smaller model or more text should do better")
    encoding = sys.stdout.encoding or "utf-8"
    print(f"\nSample:\n{sample.encode(encoding, 'replace').decode(encoding)}\n")
    print(f"Serve it with: bridle serve {shlex.quote(str(out))}")


def _note(message: str) -> None:
    print(message, file=sys.stderr)
