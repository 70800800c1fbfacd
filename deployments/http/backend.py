"""What the routes need of the server behind them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from deployments.http.jobs import Translator
from deployments.relay import Relay
from deployments.status import BlocklistStatus, ReplicaStatus


@dataclass(frozen=True)
class Backend:
    translator: Translator
    relay: Relay
    read_status: Callable[[], Awaitable[tuple[BlocklistStatus | None, list[ReplicaStatus]]]]
