"""Picks the subcommand, and turns a user's mistake into one line and exit status 2."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from decoding.rules.blocklist import BlocklistError
from deployments.cli.errors import CommandError
from model.errors import ModelError

# Each names a module here with `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "serve": "serve a model on a private one-machine Ray",
    "proxy": "guard the text of another OpenAI-compatible API",
    "check": "show a blocklist or a policy as it is read, or try it on a text",
    "audit": "sum up audit logs by rule, tenant and day",
    "train": "train a character model on a text file",
    "convert": "convert a nanoGPT character model",
    "bench": "load OpenAI-style servers in turn and print them side by side",
}


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = OneLineParser(prog="bridle", description="A text-generation server whose blocklist holds.")
    parser.add_argument("--version", action="version", version=f"bridle {version('bridle')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported: some load torch or Ray.
        if name in argv[:1]:
            command = import_module(f"deployments.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    try:
        status: int = command.run(arguments)
    except (CommandError, BlocklistError, ModelError, OSError) as error:
        print(f"bridle {arguments.command}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
