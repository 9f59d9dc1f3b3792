"""Hands a run's records to each group of metrics, and gathers the groups for a scrape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client.core import Metric

from alh.alerts.receiver import Receiver
from alh.exporter.findings import FindingMetrics
from alh.exporter.levels import LevelMetrics
from alh.exporter.replicas import ReplicaMetrics
from alh.exporter.status import StatusMetrics
from alh.exporter.traffic import TrafficMetrics
from alh.exporter.type_labels import TypeLabels
from alh.model.batch import Batch, Objects, Requests
from alh.model.records import Role


@dataclass(frozen=True)
class Snapshot:
    """Shares nothing with the run, so another thread can encode it."""

    run: str
    families: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        for metric in self.families:
            for sample in metric.samples:
                sample.labels["run"] = self.run
            if metric.samples:
                yield metric


class Collector:
    def __init__(self, command: str, run: str, receivers: Sequence[Receiver]) -> None:
        self.status = StatusMetrics(command, receivers)
        self.findings = FindingMetrics()
        self._run = run
        self._labels = TypeLabels()
        self._traffic = TrafficMetrics()
        self._levels = LevelMetrics()
        self._replicas = ReplicaMetrics()

    def observe(self, batch: Batch, restarts: int) -> None:
        if len(requests := _sent(batch.requests)):
            labels, is_traffic = self._follow_levels(requests), requests.role == Role.TRAFFIC
            self._traffic.add(labels[is_traffic], requests[is_traffic])
        self._replicas.add(batch.scrapes)
        self.status.add(batch, restarts)

    def recall(self, batch: Batch) -> None:
        """History sets the levels. It stays out of the counters, where it would look like a burst of traffic."""
        if len(requests := _sent(batch.requests)):
            self._follow_levels(requests)

    def snapshot(self) -> Snapshot:
        groups = self.status, self.findings, self._traffic, self._replicas
        levels = self._levels.families(self._labels.by_label(self.findings.sentinels))
        return Snapshot(self._run, [*(metric for group in groups for metric in group.families()), *levels])

    def _follow_levels(self, requests: Requests) -> Objects:
        """Returns each request's label."""
        now = float(requests.timestamp.max())
        retired = self._labels.retire_idle(now)
        self._traffic.forget(retired)
        self._levels.forget(retired)
        labels = self._labels.assign(requests.prompt_type, now)
        self._levels.add(labels, requests)
        return labels


def _sent(requests: Requests) -> Requests:
    return requests[~requests.has_role(Role.UNSENT)]
