"""What a model replica says of itself, for `/info` and the metrics."""

from collections.abc import Sequence

from pydantic import BaseModel


class BlocklistStatus(BaseModel):
    version: str
    phrases: int
    token_ids: int
    error: str | None
    warning: str | None = None  # a reload has dropped most of a source's entries
    waiting: str | None = None  # what a file has dropped is still in force


class UpstreamStatus(BaseModel):
    url: str
    error: str | None  # why it is not used now
    # None until it has answered.
    engine: str | None
    model: str | None
    context_length: int | None
    requests: int  # for tokens, since the replica started
    tokens: int  # that came back, including those that were thrown away


class ReplicaStatus(BaseModel):
    id: str
    blocklist: BlocklistStatus
    running: int
    waiting: int
    pages: int = 0
    free_pages: int = 0
    # None for a replica of the previous release, and with an upstream engine.
    device: str | None = None
    precision: str | None = None
    kernels: str | None = None
    upstreams: list[UpstreamStatus] = []


class Rollout(BaseModel):
    """One deployed config."""

    id: str
    settings: str  # their hash
    revision: str | None  # the commit of a hub model


class Report(BaseModel):
    """New fields need defaults, since replicas of the previous release post reports during an update."""

    status: ReplicaStatus
    list_since: float
    written: float  # on the wall clock
    is_last: bool = False  # the replica is stopping
    fingerprint: str = ""
    rollout: Rollout | None = None


def weakest_list(reports: Sequence[Report]) -> BlocklistStatus | None:
    """If the replicas differ, gives the list that has been in force longest, with the messages of them all."""
    if not reports:
        return None

    def of_all(key: str) -> str | None:
        messages = (getattr(report.status.blocklist, key) for report in reports)
        return "\n".join(dict.fromkeys(filter(None, messages))) or None

    oldest = min(reports, key=lambda report: report.list_since).status.blocklist
    return oldest.model_copy(update={key: of_all(key) for key in ("error", "warning", "waiting")})
