"""Measures how much each precision changes perplexity, with the same runner that the server uses.

python -m benchmarks.perplexity TEXT_FILE [--model NAME] [--windows 16] [--window 512]
"""

import argparse
import math
import statistics
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.runner import PRECISIONS, Runner
from model.scheduling.batch import Batch, Chunk, pages_for


def cut_windows(tokens: list[int], count: int, length: int) -> list[list[int]]:
    """Returns `count` windows, spread evenly over the text without overlap."""
    spacing = len(tokens) // count
    if spacing < length:
        raise ModelError(f"the text has {len(tokens)} tokens, too few for {count} windows of {length}")
    return [tokens[index * spacing : index * spacing + length] for index in range(count)]


def mean_loss(runner: Runner, window: list[int]) -> float:
    """The mean loss in nats, over every token but the first."""
    pages = list(range(pages_for(len(window))))
    chunk = Chunk(window[:-1], 0, tuple(pages), wants_next=False, wants_all=True)
    (rows,) = runner.run(Batch([chunk], fresh_pages=pages)).all_logits
    losses = []
    for logits, token in zip(rows, window[1:], strict=True):
        shifted = logits - logits.max()
        losses.append(math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[token]))
    return statistics.fmean(losses)


def report(checkpoint: Checkpoint, windows: list[list[int]], precisions: list[str]) -> None:
    print("| Precision | Perplexity | Against float32 | Standard error |\n|---|---|---|---|")
    losses = {}
    for precision in dict.fromkeys(["float32", *precisions]):
        runner = Runner(checkpoint, precision, "cpu", len(windows[0]))
        losses[precision] = np.array([mean_loss(runner, window) for window in windows])
        changes = losses[precision] - losses["float32"]
        error = changes.std(ddof=1) / math.sqrt(len(windows))
        perplexity = math.exp(losses[precision].mean())
        print(f"| {precision} | {perplexity:.3f} | {math.expm1(changes.mean()):+.2%} | {error:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="What each precision costs in perplexity.")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto", "int8"])
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    arguments = parser.parse_args()
    if min(arguments.windows, arguments.window) < 2:
        parser.error("--windows and --window must be at least 2")

    try:
        text, checkpoint = arguments.text.read_text(encoding="utf-8"), Checkpoint(arguments.model)
        if arguments.window > (context := checkpoint.architecture.context_length):
            parser.error(f"--window is longer than the model's context of {context} tokens")
        tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        windows = cut_windows(tokenizer.encode(text, add_special_tokens=False).ids, arguments.windows, arguments.window)
        print(f"{arguments.model}, {arguments.windows} windows of {arguments.window} tokens of {arguments.text.name}\n")
        report(checkpoint, windows, arguments.precisions)
    except UnicodeDecodeError:
        parser.error(f"{arguments.text} is not UTF-8")
    except (ModelError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
