"""What a model replica says of itself, for `/info` and the metrics."""

from collections.abc import Sequence

from pydantic import BaseModel


class BlocklistStatus(BaseModel):
    version: str
    phrases: int
    token_ids: int
    error: str | None


class ReplicaStatus(BaseModel):
    id: str
    blocklist: BlocklistStatus
    running: int
    waiting: int
    pages: int
    free_pages: int


class Report(BaseModel):
    status: ReplicaStatus
    list_since: float
    written: float  # on the wall clock
    is_last: bool = False  # the replica is stopping


def weakest_list(reports: Sequence[Report]) -> BlocklistStatus | None:
    """While replicas differ: the list that has been in force longest, with any replica's error."""
    if not reports:
        return None
    errors = dict.fromkeys(filter(None, (report.status.blocklist.error for report in reports)))
    oldest = min(reports, key=lambda report: report.list_since).status.blocklist
    return oldest.model_copy(update={"error": "\n".join(errors) or None})
