"""`bridle serve`: checks the settings, starts a private Ray, and serves the graph until it is stopped."""

import argparse
import asyncio
import json
import os
import socket
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from deployments.audit.hits import AuditLog
from deployments.cli.errors import CommandError
from deployments.cli.private_ray import private_ray, serve_graph, wait_while_ray_lives
from deployments.model.loading import draft_checkpoint
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import Settings
from deployments.tokenizer.chat.dialect import Dialect
from deployments.tokenizer.keys import Keys
from deployments.upstream.service import survey
from model.vocabulary import Vocabulary

METAVARS = dict.fromkeys(("blocklist", "policy", "audit_log", "chat_template"), "FILE") | {
    "cors_origin": "ORIGIN",
    "draft_model": "MODEL",
    "kv_cache_memory": "SIZE",
    "removal_delay": "SECONDS",
    "request_timeout": "SECONDS",
    "upstream": "URL",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    parser.add_argument("--max-replicas", type=int, default=1, metavar="N", help="of the model (default: %(default)s)")
    parser.add_argument("--metrics-port", type=int, metavar="PORT", help="for Prometheus, which sends RAY_AUTH_TOKEN")
    # The other flags are the settings, which validate them.
    for name, field in Settings.model_fields.items():
        shows_default = field.default and field.annotation is not bool
        style: dict[str, Any] = {
            "help": f"{field.description}{f' (default: {field.default})' if shows_default else ''}"
        }
        if name == "model":
            parser.add_argument(name, nargs="?", metavar="MODEL", **style)
            continue
        if field.annotation is bool:
            style["action"] = "store_true"
        elif get_origin(field.annotation) is Literal:
            style["choices"] = get_args(field.annotation)
        else:
            is_number = name.startswith("max_") or name in ("threads", "run_ahead")
            style["metavar"] = METAVARS.get(name, "N" if is_number else "NAME")
            style["action"] = "append" if field.default == () else "store"
        parser.add_argument(_flag(name), **style)


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_replicas < 1:
        raise CommandError("--max-replicas must be at least 1")
    if not os.environ.get("BRIDLE_API_KEY", "unset").strip():
        raise CommandError("BRIDLE_API_KEY is set and empty; give it a key, or unset it to serve without one")
    settings = _read_settings(arguments)
    if (settings.device, settings.precision) == ("cuda", "int8"):
        raise CommandError("--precision int8 runs only on the CPU; leave it out, or leave out --device cuda")
    _check_port_is_free("--port", arguments.host, arguments.port)
    if arguments.metrics_port is not None:
        _check_port_is_free("--metrics-port", "127.0.0.1", arguments.metrics_port)
        if not os.environ.get("RAY_AUTH_TOKEN") and not os.environ.get("RAY_AUTH_TOKEN_PATH"):
            raise CommandError("Ray gives metrics only for its token; set RAY_AUTH_TOKEN to a long random secret")
    print(f"reading {settings.model}", flush=True)
    settings = _checked_and_absolute(settings)

    needs_key = Keys(os.environ.get("BRIDLE_API_KEY"), settings.policy).are_needed

    is_ready = False
    try:
        print("starting Ray", flush=True)
        with private_ray(arguments.max_replicas, arguments.metrics_port):
            print("starting the replicas" if settings.upstream else "loading the model", flush=True)
            serve_graph(settings, arguments.host, arguments.port, arguments.max_replicas)
            _announce(arguments.host, arguments.port, needs_key)
            is_ready = True
            wait_while_ray_lives()
    except KeyboardInterrupt:
        if not is_ready:
            raise
    return 0


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read_settings(arguments: argparse.Namespace) -> Settings:
    given = {name: value for name in Settings.model_fields if (value := getattr(arguments, name)) is not None}
    try:
        return Settings(**given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:  # It is about two settings, and begins with the name of one.
            name, _, rest = problem.partition(" ")
            raise CommandError(f"{_flag(name)} {rest}") from None
        name = str(error["loc"][0])
        value = "not usable" if name == "upstream" else repr(given[name])  # A URL may hold a password.
        raise CommandError(f"{'MODEL' if name == 'model' else _flag(name)} is {value}: {problem}") from None


def _checked_and_absolute(settings: Settings) -> Settings:
    """Finds most mistakes before Ray starts, and fetches the weights where their progress can be seen."""
    checkpoint = settings.checkpoint()
    settings.context_length(checkpoint.architecture)
    vocabulary = Vocabulary(checkpoint)
    Dialect(settings, checkpoint, vocabulary)
    OperatorPolicy(settings, vocabulary.has_token)
    AuditLog(settings.audit_log)
    if settings.upstream:
        _look_for_engines(settings, vocabulary)
    else:
        checkpoint.weight_files()
    if draft := draft_checkpoint(settings, vocabulary):
        draft.weight_files()
    changes = {
        "model": str(checkpoint.folder.absolute()),
        "revision": None,
        "draft_model": draft and str(draft.folder.absolute()),
        "served_model_name": settings.name,
        "chat_template": settings.chat_template and settings.chat_template.absolute(),
        # Not resolved, so that a swapped link is noticed.
        "blocklist": tuple(Path(path).absolute() for path in settings.blocklist),
        "policy": settings.policy and settings.policy.absolute(),
        "audit_log": settings.audit_log and settings.audit_log.absolute(),
    }
    return settings.model_copy(update=changes)


def _look_for_engines(settings: Settings, vocabulary: Vocabulary) -> None:
    for each in asyncio.run(survey(settings, vocabulary)):
        found = f"found {each.engine} at {each.url}, with {each.model} and a context of {each.context_length} tokens"
        print(f"warning: {each.error}; it will be used once it answers" if each.error else found, flush=True)


def _check_port_is_free(flag: str, host: str, port: int) -> None:
    """Two Ray proxies can listen on one port with no error, and each would get some of the requests."""
    if not 0 < port < 2**16:
        raise CommandError(f"{flag} is {port}; give one from 1 to 65535")
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0].lower()
        raise CommandError(f"cannot listen on {host}:{port}: {cause}; choose another {flag}") from None


def _announce(host: str, port: int, needs_key: bool) -> None:
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    key = ' -H "Authorization: Bearer $BRIDLE_API_KEY"' if needs_key else ""
    body = json.dumps({"prompt": "The capital of France is", "max_tokens": 16, "blocked_phrases": ["Paris"]})
    print(f"ready at {url}\ntry: curl {url}/generate{key} -d '{body}'", flush=True)
