"""Measures what each precision costs in perplexity and in divergence from float32, with the server's own runner.

python -m benchmarks.perplexity TEXT_FILE... [--model NAME] [--windows 16] [--window 512] [--gguf FILE]
"""

import argparse
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from model.checkpoint import Checkpoint
from model.errors import ModelError
from model.networks.architecture import OwnArchitecture
from model.networks.weights import stored_modules
from model.runner import PRECISIONS, Runner
from model.scheduling.batch import Batch, Chunk, pages_for


def cut_windows(tokens: list[int], count: int, length: int) -> list[list[int]]:
    """Returns `count` windows, spread evenly over the text without overlap."""
    spacing = len(tokens) // count
    if spacing < length:
        raise ModelError(f"the text has {len(tokens)} tokens, too few for {count} windows of {length}")
    return [tokens[index * spacing : index * spacing + length] for index in range(count)]


def predictions(checkpoint: Checkpoint, precision: str, windows: list[list[int]]) -> Iterator[Tensor]:
    """For each window, the log-probabilities after every token but the last."""
    runner, pages = Runner(checkpoint, precision, "cpu", len(windows[0])), range(pages_for(len(windows[0])))
    for window in windows:
        chunk = Chunk(window[:-1], 0, tuple(pages), wants_next=len(window) - 1)
        yield runner.run(Batch([chunk], fresh_pages=list(pages))).on_device.float().log_softmax(1)


def unpack_gguf(path: Path, checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """The file's rounded weights as a checkpoint. llama.cpp also rounds inputs, so this slightly flatters the file."""
    shape = checkpoint.architecture
    if not isinstance(shape, OwnArchitecture) or checkpoint.read_json("config.json")["model_type"] != "llama":
        raise ModelError("--gguf needs a Llama model")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers), {}
    for name in (name for module in stored_modules(shape).values() for name in module.names):
        if tensor := stored.get(f"{names.get_name(name)}.weight"):
            weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float16)
            if name.endswith(("q_proj", "k_proj")):  # llama.cpp interleaves the two halves of each head.
                weight = weight.unflatten(0, (-1, shape.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
            tensors[f"{name}.weight"] = weight.contiguous()
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(checkpoint.file("config.json"), folder)
    return Checkpoint(str(folder))


def report(runs: dict[str, tuple[Checkpoint, str]], windows: list[list[int]]) -> None:
    """The first run is the reference."""
    print("| Weights | Perplexity | Against float32 | KL divergence, nats |\n|---|---|---|---|")
    references: list[Tensor] = []
    for name, run in runs.items():
        measured = []
        for at, (window, logprobs) in enumerate(zip(windows, predictions(*run, windows), strict=True)):
            references += [logprobs] * (at == len(references))
            gaps, truth = references[at] - logprobs, (range(len(logprobs)), window[1:])
            measured.append([-logprobs[truth].mean(), gaps[truth].mean(), (references[at].exp() * gaps).sum(1).mean()])
        table = torch.tensor(measured)
        (loss, change, divergence), errors = table.mean(0), table.std(0) / math.sqrt(len(windows))
        print(
            f"| {name} | {loss.exp():.3f} | {change.expm1():+.2%} ± {100 * errors[1]:.2f} "
            f"| {divergence:.5f} ± {errors[2]:.5f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="What each precision costs in perplexity.")
    parser.add_argument("texts", type=Path, nargs="+", help="UTF-8 text files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["auto", "int8", "int4"])
    parser.add_argument("--gguf", type=Path, help="the same model, quantised by llama.cpp")
    parser.add_argument("--windows", type=int, default=16, help="of each text")
    parser.add_argument("--window", type=int, default=512, help="tokens in each")
    arguments = parser.parse_args()
    if min(arguments.windows, arguments.window) < 2:
        parser.error("--windows and --window must be at least 2")

    try:
        texts, checkpoint = [path.read_text(encoding="utf-8") for path in arguments.texts], Checkpoint(arguments.model)
        if arguments.window > (context := checkpoint.architecture.context_length):
            parser.error(f"--window is longer than the model's context of {context} tokens")
        tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        encoded = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
        windows = [window for ids in encoded for window in cut_windows(ids, arguments.windows, arguments.window)]
        print(f"{arguments.model}, {len(windows)} windows of {arguments.window} tokens\n")
        runs = {precision: (checkpoint, precision) for precision in ("float32", *arguments.precisions)}
        with tempfile.TemporaryDirectory() as folder:
            if arguments.gguf:
                runs[arguments.gguf.name] = unpack_gguf(arguments.gguf, checkpoint, Path(folder)), "float16"
            report(runs, windows)
    except UnicodeDecodeError:
        parser.error("a text is not UTF-8")
    except (ModelError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
