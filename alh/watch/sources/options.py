"""The options that go with one source of a watch."""

import re
from dataclasses import dataclass

from alh.alerts.options import Address
from alh.errors import UsageError

_LONGEST_HISTORY_S = 366 * 86400
_MOST_HOT_PREFIXES = 50
_LABEL = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")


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
class ProxyOptions:
    listen: Address
    drain_s: float = 600.0  # for the requests in flight at the end


@dataclass(frozen=True, kw_only=True)
class SentinelOptions:
    workload: str = ""
    hot_prefixes: int = 0  # of a proxy's traffic, in place of a workload's
    model: str | None = None
    seed: int = 0
    tokens_per_hour: int = 500_000  # on each replica
    heal: bool = False
    heal_cooldown_s: float = 1800.0

    def __post_init__(self) -> None:
        if self.workload and self.hot_prefixes:
            raise UsageError("give --workload or --hot-prefixes, not both")
        if not (self.workload or 1 <= self.hot_prefixes <= _MOST_HOT_PREFIXES):
            raise UsageError(f"--hot-prefixes must be from 1 to {_MOST_HOT_PREFIXES}")
        if self.tokens_per_hour <= 0:
            raise UsageError("--sentinel-budget must be above 0")
