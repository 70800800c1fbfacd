"""What the replicas of one deployed config have in common, though they start at different times."""

import hashlib
import logging
import pickle
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray.experimental import internal_kv

from deployments.cluster.status import Rollout
from deployments.cluster.status_board import is_live, read_reports
from deployments.settings import Settings
from model.checkpoint import Checkpoint
from model.errors import ModelError

logger = logging.getLogger("ray.serve")

NAMESPACE = "bridle-rollouts"
UNUSED_SECONDS = 24 * 3600


def begin_rollout(settings: Settings) -> Rollout:
    """If replicas with these settings are running, as after a failed update, Ray keeps them, and so their rollout."""
    digest = hashlib.sha256(settings.model_dump_json().encode()).hexdigest()
    if ray.is_initialized():
        reports = read_reports("").values()
        _forget_all_but({report.rollout.id for report in reports if report.rollout})
        for report in reports:
            if report.rollout and report.rollout.settings == digest and is_live(report):
                return report.rollout
    return Rollout(id=f"{int(time.time())}-{secrets.token_hex(8)}", settings=digest, revision=resolve(settings))


def resolve(settings: Settings) -> str | None:
    """The commit of a hub model, so that a replica that starts after its branch has moved gets the same files."""
    if not Path(settings.model).expanduser().is_dir():
        with suppress(ModelError):  # The replicas report it, unless the model is a folder that only their nodes have.
            return Checkpoint(settings.model, settings.revision).folder.name
    return settings.revision


class RolloutStore:
    """Values that outlive the replica that saved them, in Ray's key-value store. Its calls block."""

    def __init__(self, rollout: Rollout) -> None:
        self._prefix = f"{rollout.id}/{serve.get_replica_context().app_name}/"

    def recall(self, name: str) -> Any:
        """None if nothing was saved."""
        saved = internal_kv._internal_kv_get(self._prefix + name, namespace=NAMESPACE)
        return None if saved is None else pickle.loads(saved)

    def save(self, name: str, value: object) -> bool:
        try:
            internal_kv._internal_kv_put(self._prefix + name, pickle.dumps(value), namespace=NAMESPACE)
        except Exception as error:  # Requests go on while Ray's head is away.
            logger.warning("%s was not saved for new replicas (%s)", name, type(error).__name__)
            return False
        return True


def _forget_all_but(in_use: set[str]) -> None:
    for key in internal_kv._internal_kv_list("", namespace=NAMESPACE):
        id_ = key.decode().partition("/")[0]
        # A young rollout may be another application's, whose replicas are still starting.
        if id_ not in in_use and time.time() - int(id_.partition("-")[0]) > UNUSED_SECONDS:
            internal_kv._internal_kv_del(key, namespace=NAMESPACE)
