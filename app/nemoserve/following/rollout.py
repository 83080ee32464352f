"""Decide which replica swaps its weights next. Only one does at a time."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nemoserve.conversion.version_records import VersionRecord
from nemoserve.following import history

ANY_NEW_REPLICA = "*"
_MOST_REPLICAS_LOST = 2  # One may have been lost by chance.


class ReplicaReport(NamedTuple):
    """What a replica says of itself."""

    version: str
    loading: str | None = None  # The version whose weights it is reading. It answers nothing meanwhile.


class SwapOrder(NamedTuple):
    replica: str
    version: str


class Rollout:
    """Brings the replicas to the version that a record asks for, and notes in the record how far they are."""

    def __init__(self) -> None:
        self.order: SwapOrder | None = None
        self._last_reports: Mapping[str, ReplicaReport] = {}
        self._replicas_lost: Counter[str] = Counter()  # By the version that they were loading.

    def advance(self, record: VersionRecord, reports: Mapping[str, ReplicaReport], needed: Collection[str]) -> None:
        """`reports` are those of the running replicas. `needed` are versions on which lost streams must go on."""
        self._count_lost_replicas(record, reports)
        if record.target and reports:
            has_target = [report == ReplicaReport(record.target) for report in reports.values()]
            record[record.target].is_proven |= any(has_target)
            if all(has_target):
                record.serving, record.target = record.target, None
        elif record.target and record[record.target].is_proven:
            record.serving, record.target = record.target, None
        if not any(report.loading for report in reports.values()):
            self.order = self._next_order(record, reports, needed)

    def _count_lost_replicas(self, record: VersionRecord, reports: Mapping[str, ReplicaReport]) -> None:
        for replica, report in self._last_reports.items():
            if replica not in reports and report.loading:
                self._replicas_lost[report.loading] += 1
        self._last_reports = reports
        if record.target and self._replicas_lost[record.target] >= _MOST_REPLICAS_LOST:
            del self._replicas_lost[record.target]
            error = f"{_MOST_REPLICAS_LOST} replicas were lost while they loaded it. Check the nodes' memory."
            history.refuse(record, record.target, error, may_be_tried_again=True)

    def _next_order(
        self, record: VersionRecord, reports: Mapping[str, ReplicaReport], needed: Collection[str]
    ) -> SwapOrder | None:
        if not reports:
            return SwapOrder(ANY_NEW_REPLICA, record.target) if record.target else None
        # The replica that has an order already comes first, since it may be halfway through waiting for its requests.
        ordered = self.order.replica if self.order else None
        free = [replica for replica in reports if reports[replica].version not in needed]
        free.sort(key=lambda replica: (replica != ordered, replica))
        missing = set(needed) - {report.version for report in reports.values()}
        if missing and free:
            return SwapOrder(free[0], min(missing))
        wanted = record.target or record.serving
        behind = [replica for replica in free if reports[replica].version != wanted]
        return SwapOrder(behind[0], wanted) if behind else None
