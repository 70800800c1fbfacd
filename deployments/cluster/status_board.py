"""Where model replicas post their status: Ray's key-value store, so that reading it wakes no replica."""

import time

from ray import serve
from ray.experimental import internal_kv

from deployments.cluster.status import BlocklistStatus, ReplicaStatus, Report, weakest_list

POST_SECONDS = 2.0
STALE_SECONDS = 5 * POST_SECONDS
NAMESPACE = "bridle"


class StatusBoard:
    """Its calls block, so make them on a thread."""

    def __init__(self) -> None:
        self._prefix = f"{serve.get_replica_context().app_name}/"

    def post(self, report: Report) -> None:
        internal_kv._internal_kv_put(self._prefix + report.status.id, report.model_dump_json(), namespace=NAMESPACE)

    def live(self) -> list[Report]:
        return list(filter(is_live, read_reports(self._prefix).values()))

    def read(self) -> tuple[BlocklistStatus | None, list[ReplicaStatus]]:
        """Returns the list in force and the live replicas. With no live replica, the list is the last one's."""
        reports = read_reports(self._prefix)
        newest = sorted(reports.values(), key=lambda report: report.written)[-1:]
        live = list(filter(is_live, reports.values()))
        for key, report in reports.items():
            if report not in live + newest:
                internal_kv._internal_kv_del(key, namespace=NAMESPACE)
        return weakest_list(live or newest), [report.status for report in live]


def read_reports(prefix: str) -> dict[bytes, Report]:
    keys = internal_kv._internal_kv_list(prefix, namespace=NAMESPACE)
    posted = {key: internal_kv._internal_kv_get(key, namespace=NAMESPACE) for key in keys}
    return {key: Report.model_validate_json(report) for key, report in posted.items() if report}


def is_live(report: Report) -> bool:
    return not report.is_last and time.time() - report.written < STALE_SECONDS
