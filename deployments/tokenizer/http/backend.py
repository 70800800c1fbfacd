"""What the routes need of the server behind them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from deployments.cluster.status import BlocklistStatus, ReplicaStatus
from deployments.tokenizer.jobs import Translator
from deployments.tokenizer.keys import Keys
from deployments.tokenizer.relay import Relay


@dataclass(frozen=True)
class Backend:
    translator: Translator
    relay: Relay
    read_status: Callable[[], Awaitable[tuple[BlocklistStatus | None, list[ReplicaStatus]]]]
    keys: Keys
