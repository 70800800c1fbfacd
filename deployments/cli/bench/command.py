"""`bridle bench`: load-tests OpenAI-compatible servers in turn and prints the results side by side."""

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from deployments.cli.bench.comparison import Plan, compare
from deployments.cli.bench.load import Server
from deployments.cli.bench.report import plot, table
from deployments.cli.errors import CommandError

DEFAULT_FIELDS = {"temperature": 1.0, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "ignore_eos": True}
PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("urls", nargs="+", metavar="URL", help="a server's base URL, or NAME=URL")
    add("--clients", type=_counts, default=[1, 16], metavar="N,N", help="at once (default: 1,16)")
    add("--rounds", type=_count, default=3, metavar="N", help="for each server and load (default: %(default)s)")
    add("--requests", type=_count, default=2, metavar="N", help="of each client in a round (default: %(default)s)")
    add("--prompt-tokens", type=_count, default=128, metavar="N", help="(default: %(default)s)")
    add("--max-tokens", type=_count, default=128, metavar="N", help="(default: %(default)s)")
    add("--model", help="by default, the first that each server lists")
    add("--fields", default="{}", metavar="JSON", help=f"over {json.dumps(DEFAULT_FIELDS)}; null leaves one out")
    add("--api-key-variable", metavar="NAME", help="the environment variable whose key is sent to every URL")
    add("--seed", type=int, help="of the prompts; a repeated seed may find them in a server's cache")
    add("--json", type=Path, metavar="FILE", help="writes the results there")
    add("--plot", type=Path, metavar="FILE", help=f"draws them there, as {', '.join(PLOT_FORMATS)}")


def run(arguments: argparse.Namespace) -> int:
    fields, api_key = _fields(arguments), os.environ.get(arguments.api_key_variable or "")
    if arguments.api_key_variable and not api_key:
        raise CommandError(f"--api-key-variable names {arguments.api_key_variable}, which is not set")
    servers = [_server(given, fields, api_key) for given in arguments.urls]
    if len({server.name for server in servers}) < len(servers):
        raise CommandError("two servers have one name; write each as NAME=URL")
    if arguments.plot and arguments.plot.suffix not in PLOT_FORMATS:
        raise CommandError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}")
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            raise CommandError(f"{path} cannot be written: {path.parent} is not a folder")

    plan = Plan(arguments.clients, arguments.rounds, arguments.requests, arguments.prompt_tokens, arguments.seed)
    with tqdm(
        total=len(servers) * (1 + len(plan.clients) * plan.rounds), unit="round", leave=False, disable=None
    ) as bar:
        results = compare(servers, plan, lambda _: bar.update())
    print(table(results))
    if arguments.json:
        report = {"plan": asdict(plan), "fields": fields, "results": [asdict(result) for result in results]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.plot:
        plot(results, arguments.plot)
    return 0


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(map(_count, text.split(","))))


def _fields(arguments: argparse.Namespace) -> dict[str, object]:
    try:
        given = json.loads(arguments.fields)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise CommandError("""--fields must be a JSON object, such as '{"top_p": 1}'""")
    fields = {**DEFAULT_FIELDS, "max_tokens": arguments.max_tokens, "model": arguments.model, **given}
    return {name: value for name, value in fields.items() if value is not None}


def _server(given: str, fields: dict[str, object], api_key: str | None) -> Server:
    name, url = given.split("=", 1) if "=" in given.partition("://")[0] else (given, given)
    if not url.startswith(("http://", "https://")):
        raise CommandError(f"{url} is not a URL; give one such as http://127.0.0.1:8000")
    return Server(name, url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1", fields, api_key)
