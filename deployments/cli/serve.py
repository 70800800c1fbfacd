"""`bridle serve`: checks the settings, starts a private Ray, and serves the graph until it is stopped."""

import argparse
import asyncio
import json
import os
from pathlib import Path

from deployments.audit.hits import AuditLog
from deployments.cli.errors import CommandError
from deployments.cli.flags import add_address, add_settings, check_address, read_settings, url_of
from deployments.cli.private_ray import private_ray, serve_graph, wait_while_ray_lives
from deployments.model.loading import draft_checkpoint
from deployments.policy.operator_policy import OperatorPolicy
from deployments.settings import Settings
from deployments.tokenizer.chat.dialect import Dialect
from deployments.tokenizer.keys import Keys
from deployments.upstream.service import survey
from model.vocabulary import Vocabulary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_address(parser)
    parser.add_argument("--max-replicas", type=int, default=1, metavar="N", help="of the model (default: %(default)s)")
    parser.add_argument("--metrics-port", type=int, metavar="PORT", help="for Prometheus, which sends RAY_AUTH_TOKEN")
    add_settings(parser, Settings)


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_replicas < 1:
        raise CommandError("--max-replicas must be at least 1")
    settings = read_settings(arguments, Settings)
    if settings.device == "cuda" and settings.precision.startswith("int"):
        raise CommandError(
            f"--precision {settings.precision} runs only on the CPU; leave it out, or leave out --device cuda"
        )
    check_address(arguments)
    has_token = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if arguments.metrics_port is not None and not has_token:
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
            _announce(url_of(arguments), needs_key)
            is_ready = True
            wait_while_ray_lives()
    except KeyboardInterrupt:
        if not is_ready:
            raise
    return 0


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


def _announce(url: str, needs_key: bool) -> None:
    key = ' -H "Authorization: Bearer $BRIDLE_API_KEY"' if needs_key else ""
    body = json.dumps({"prompt": "The capital of France is", "max_tokens": 16, "blocked_phrases": ["Paris"]})
    print(f"ready at {url}\ntry: curl {url}/generate{key} -d '{body}'", flush=True)
