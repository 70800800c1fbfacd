"""The proxy as a Ray Serve application, which `deploy/proxy.yaml` names."""

import asyncio
import secrets
import time

from ray import serve
from ray.serve import metrics
from starlette.types import ASGIApp

from decoding.rules.blocklist import BlocklistError
from deployments.cluster.process import prepare_replica
from deployments.cluster.rollout import RolloutStore
from deployments.cluster.status import Rollout
from deployments.proxy.app import Proxy
from deployments.proxy.settings import ProxySettings
from deployments.tokenizer.upkeep import SLOW_POLL_SECONDS, repeat

OPEN_REQUESTS = 1024
TENANTS = "tenants"


class ProxyReplica:
    async def __init__(self, settings: ProxySettings, rollout: Rollout) -> None:  # type: ignore[misc]
        self._store, self._saved = RolloutStore(rollout), dict[str, object]()
        self._proxy = Proxy(settings, metrics, self._store.recall, self._store.recall(TENANTS))
        self._proxy.start()
        self._saving = asyncio.create_task(repeat(self._save_last_good, SLOW_POLL_SECONDS))
        prepare_replica()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._proxy

    async def reconfigure(self, user_config: object, rank: object) -> None:
        """Ray calls this for a `user_config` of None only if it takes `rank`."""
        try:
            await asyncio.to_thread(self._proxy.operator.set_inline, user_config)
        except BlocklistError:
            if not self._proxy.operator.has_inline:
                raise
        await asyncio.to_thread(self._proxy.rules.poll)

    def _save_last_good(self) -> None:
        """So that a replica can start while a file is broken."""
        latest: dict[str, object] = {good.stamp.name: good for good in self._proxy.operator.last_good}
        for name, value in (latest | {TENANTS: self._proxy.keys.tenants}).items():
            if self._saved.get(name) is not value and self._store.save(name, value):
                self._saved[name] = value


def build(settings: ProxySettings) -> serve.Application:
    deployment = serve.deployment(
        serve.ingress()(ProxyReplica),
        name="proxy",
        max_ongoing_requests=OPEN_REQUESTS,
        graceful_shutdown_timeout_s=settings.request_timeout,
        logging_config={"enable_access_log": False},
    )
    rollout = Rollout(id=f"{int(time.time())}-{secrets.token_hex(8)}", settings="", revision=None)
    application: serve.Application = deployment.bind(settings, rollout)
    return application
