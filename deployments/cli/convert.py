"""`bridle convert`: turns a nanoGPT character model into a folder that the server loads."""

import argparse
import shlex
from pathlib import Path

from deployments.cli.errors import CommandError
from model.networks.architecture import ACTIVATIONS
from model.training.description import model_files
from model.training.folder import open_folder
from model.training.nanogpt import read_characters, read_nanogpt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="nanoGPT's ckpt.pt, or a bare state dict")
    parser.add_argument("characters", type=Path, metavar="CHARACTERS", help="nanoGPT's meta.pkl, or a .json list")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the model")
    parser.add_argument("--heads", type=int, metavar="N", help="attention heads, which a bare state dict does not give")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="gelu", help="of the MLP (gelu)")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in DIR")


def run(arguments: argparse.Namespace) -> int:
    characters = read_characters(arguments.characters)
    config, network = read_nanogpt(arguments.checkpoint, arguments.heads, arguments.activation)
    shape = network.architecture
    if shape.vocab_size != len(characters):
        raise CommandError(
            f"{arguments.checkpoint} has {shape.vocab_size} tokens, but {arguments.characters} lists "
            f"{len(characters)} characters; give the characters that the model was trained with"
        )
    out: Path = arguments.out.expanduser()
    with open_folder(out) as folder:
        folder.claim(arguments.overwrite)
        folder.write(model_files(config, characters, network))
    print(
        f"Converted: {shape.layers} layers, {shape.heads} heads, width {shape.width}, "
        f"context {shape.context_length}, {shape.vocab_size} characters"
    )
    print(f"Serve it with: bridle serve {shlex.quote(str(out))}")
    return 0
