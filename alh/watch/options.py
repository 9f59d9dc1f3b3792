"""What a watch is asked to do, checked before anything starts."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.run.folder import new_run_folder
from alh.server.access import Access

_LONGEST_HISTORY_S = 366 * 86400
_LABEL = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")
MAX_REPLICAS = 1000
_INTERVALS_S = (0.05, 3600)


@dataclass(frozen=True, kw_only=True)
class PrometheusOptions:
    url: str
    since_s: float = 0.0
    match: tuple[tuple[str, str], ...] = ()  # labels, and the values that they must have
    replica_labels: tuple[str, ...] = ("instance",)

    def __post_init__(self) -> None:
        if self.since_s > _LONGEST_HISTORY_S:
            raise UsageError("--since must be at most a year")
        for name in (*dict(self.match), *self.replica_labels):
            if not _LABEL.fullmatch(name):
                raise UsageError(f"{name!r} is not the name of a Prometheus label")


@dataclass(frozen=True, kw_only=True)
class SentinelOptions:
    workload: str
    model: str | None = None
    seed: int = 0
    tokens_per_hour: int = 500_000  # on each replica
    heal: bool = False
    heal_cooldown_s: float = 1800.0

    def __post_init__(self) -> None:
        if self.tokens_per_hour <= 0:
            raise UsageError("--sentinel-budget must be above 0")


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    urls: tuple[str, ...] = ()
    access: Access = field(default_factory=Access)  # to the replicas, or to Prometheus
    log: Path | None = None
    prometheus: PrometheusOptions | None = None
    sentinels: SentinelOptions | None = None
    interval_s: float = 15.0
    duration_s: float | None = None  # None: until it is stopped
    policy: str | None = None
    out: Path = field(default_factory=new_run_folder)
    outlets: OutletOptions = field(default_factory=OutletOptions)

    def __post_init__(self) -> None:
        if sum(map(bool, (self.urls, self.log, self.prometheus))) != 1:
            raise UsageError("give exactly one of --url (which can be repeated), --log and --prometheus")
        if len(self.urls) > MAX_REPLICAS:
            raise UsageError(f"{len(self.urls):,} URLs are past the limit of {MAX_REPLICAS:,}")
        if self.log and self.access != Access():
            raise UsageError("--header, --header-env and --ca-bundle go with --url or --prometheus")
        if self.sentinels and not self.urls:
            raise UsageError("--workload goes with --url, which says where to send the sentinels")
        if not _INTERVALS_S[0] <= self.interval_s <= _INTERVALS_S[1]:
            raise UsageError("--interval must be from 50ms to 1h")

    @property
    def source(self) -> str:
        return "--url" if self.urls else "--log" if self.log else "--prometheus"
