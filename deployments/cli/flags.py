"""The flags that `bridle serve` and `bridle proxy` share: the address, and one for each setting."""

import argparse
import os
import socket
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError

from deployments.cli.errors import CommandError
from deployments.settings import PolicySettings

S = TypeVar("S", bound=PolicySettings)

POSITIONAL = {"model": "MODEL", "url": "URL"}
METAVARS = dict.fromkeys(("blocklist", "policy", "audit_log", "chat_template"), "FILE") | {
    "cors_origin": "ORIGIN",
    "draft_model": "MODEL",
    "kv_cache_memory": "SIZE",
    "removal_delay": "SECONDS",
    "request_timeout": "SECONDS",
    "upstream": "URL",
}


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")


def add_settings(parser: argparse.ArgumentParser, kind: type[PolicySettings]) -> None:
    """The settings validate these flags."""
    for name, field in kind.model_fields.items():
        shows_default = field.default and field.annotation is not bool
        style: dict[str, Any] = {
            "help": f"{field.description}{f' (default: {field.default})' if shows_default else ''}"
        }
        if name in POSITIONAL:
            parser.add_argument(name, nargs=None if field.is_required() else "?", metavar=POSITIONAL[name], **style)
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


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(arguments: argparse.Namespace, kind: type[S]) -> S:
    if not os.environ.get("BRIDLE_API_KEY", "unset").strip():
        raise CommandError("BRIDLE_API_KEY is set and empty; give it a key, or unset it to serve without one")
    given = {name: value for name in kind.model_fields if (value := getattr(arguments, name)) is not None}
    try:
        return kind(**given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:  # It is about two settings, and begins with the name of one.
            name, _, rest = problem.partition(" ")
            raise CommandError(f"{_flag(name)} {rest}") from None
        name = str(error["loc"][0])
        value = "not usable" if name in ("upstream", "url") else repr(given[name])  # A URL may hold a password.
        raise CommandError(f"{POSITIONAL.get(name) or _flag(name)} is {value}: {problem}") from None


def check_address(arguments: argparse.Namespace) -> None:
    _check_port_is_free("--port", arguments.host, arguments.port)
    if arguments.metrics_port is not None:
        _check_port_is_free("--metrics-port", "127.0.0.1", arguments.metrics_port)


def url_of(arguments: argparse.Namespace) -> str:
    return f"http://{f'[{arguments.host}]' if ':' in arguments.host else arguments.host}:{arguments.port}"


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
