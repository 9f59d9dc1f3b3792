"""What a watch is asked to do, checked before anything starts, and the source that this calls for.

Only this module knows every source, so a new one needs no more than its own module and a flag.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.run.folder import new_run_folder
from alh.server.access import Access
from alh.watch.sources.options import PrometheusOptions, ProxyOptions, SentinelOptions

if TYPE_CHECKING:
    from alh.watch.sources.source import Pace, WatchSource
    from alh.workload.spec import Spec

MAX_REPLICAS = 1000
_INTERVALS_S = (0.05, 3600)


@dataclass(frozen=True, kw_only=True)
class WatchOptions:
    urls: tuple[str, ...] = ()
    access: Access = field(default_factory=Access)  # to the replicas, or to Prometheus
    log: Path | None = None
    columns: tuple[str, ...] = ()  # of the log, each as `--column` takes it
    prometheus: PrometheusOptions | None = None
    proxy: ProxyOptions | None = None  # in front of the one URL
    sentinels: SentinelOptions | None = None
    interval_s: float = 15.0
    duration_s: float | None = None  # None: until it is stopped
    policy: str | None = None
    out: Path = field(default_factory=new_run_folder)
    outlets: OutletOptions = field(default_factory=OutletOptions)

    def __post_init__(self) -> None:
        if sum(map(bool, self._sources.values())) != 1:
            *others, last = self._sources
            raise UsageError(f"give exactly one of {', '.join(others)} and {last}")
        if len(self.urls) > MAX_REPLICAS:
            raise UsageError(f"{len(self.urls):,} URLs are past the limit of {MAX_REPLICAS:,}")
        if self.access.allowed_workers and not self.urls:
            raise UsageError("--allow-workers goes with --url")
        if self.log and self.access != Access():
            raise UsageError("--header, --header-env and --ca-bundle go with --url or --prometheus")
        if self.proxy and len(self.urls) != 1:
            raise UsageError("--proxy goes with one --url, the server that it is in front of")
        if self.sentinels and self.sentinels.hot_prefixes and not self.proxy:
            raise UsageError("--hot-prefixes goes with --proxy")
        if self.sentinels and not self.urls:
            raise UsageError("--workload goes with --url, which says where to send the sentinels")
        if not _INTERVALS_S[0] <= self.interval_s <= _INTERVALS_S[1]:
            raise UsageError("--interval must be from 50ms to 1h")

    @property
    def _sources(self) -> dict[str, object]:
        return {"--url": self.urls, "--log": self.log, "--prometheus": self.prometheus}

    @property
    def source(self) -> str:
        """The flag that chose it. A folder stores this, and serves no other kind."""
        if self.proxy:
            return "--proxy"
        return next(flag for flag, given in self._sources.items() if given)

    def open_source(self, pace: "Pace", spec: "Spec | None") -> "WatchSource":
        """`spec` is the sentinels' workload. Only the source in use is imported, since some are slow to load."""
        if self.proxy:
            from alh.watch.proxy.source import ProxySource

            return ProxySource(self.urls[0], self.proxy, self.access, self.sentinels, spec, pace)
        if self.log:
            from alh.watch.sources.log import LogSource

            return LogSource(self.log, pace, self.columns)
        if self.prometheus:
            from alh.watch.sources.prometheus import PrometheusSource

            return PrometheusSource(self.prometheus, self.access, pace)
        from alh.watch.sources.fleet import FleetSource

        return FleetSource(self.urls, self.access, self.sentinels, spec, pace)
