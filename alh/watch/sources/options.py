"""The options that go with one source of a watch."""

import re
from dataclasses import dataclass

from alh.errors import UsageError

_LONGEST_HISTORY_S = 366 * 86400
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
