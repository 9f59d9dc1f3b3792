"""What a soak is asked to do, checked before anything starts."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.launch.target import Target
from alh.model.records import Shard
from alh.model.slo import parse_slos
from alh.run.folder import new_run_folder
from alh.workload.spec import MAX_IN_FLIGHT, MAX_RATE, Spec, default_workload, load_spec

_LONGEST_S = 366 * 86400
MAX_SHARDS = 256
MAX_RESTARTS = 1000


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
        raise UsageError(
            f"--shard takes I/N, where I counts from 0 and N is at most {MAX_SHARDS}: "
            f"four shards are 0/4 to 3/4. {text!r} is not one"
        )
    return Shard(int(match[1]), int(match[2]))


@dataclass(frozen=True, kw_only=True)
class SoakOptions:
    target: Target = field(default_factory=Target)
    duration_s: float
    workload: str | None = None
    literal_trace: bool = False  # a resumed run reads its trace as it did when it began
    rate: float | None = None
    clients: int | None = None
    seed: int = 0
    shard: Shard = field(default_factory=Shard)
    wait_for: Path | None = None  # the folder of shard 0
    max_restarts: int = 0
    slos: tuple[str, ...] = ()  # besides the policy's
    baseline: Path | None = None
    out: Path = field(default_factory=new_run_folder)
    outlets: OutletOptions = field(default_factory=OutletOptions)

    def __post_init__(self) -> None:
        if not 0 < self.duration_s <= _LONGEST_S:
            raise UsageError("the duration must be above 0 and at most a year")
        for option, value, limit in (
            ("--rate", self.rate, MAX_RATE),
            ("--clients", self.clients, MAX_IN_FLIGHT),
        ):
            if value is not None and not 0 < value <= limit:
                raise UsageError(f"{option} must be above 0 and at most {limit:,}")
        if self.rate is not None and self.clients is not None:
            raise UsageError("give --rate for an open loop or --clients for a closed one, not both")
        if not 0 <= self.max_restarts <= MAX_RESTARTS:
            raise UsageError(f"--max-restarts must be from 0 to {MAX_RESTARTS:,}")
        parse_slos(self.slos)

    def check_target(self) -> None:
        """Not on construction, since the options that are given beside `--resume` need name no server."""
        if self.max_restarts and not self.target.launches:
            raise UsageError("--max-restarts is for an engine that alh launches, not for --url")
        if self.shard.count > 1 and self.target.launches:
            raise UsageError(
                "--shard needs --url: shards share one server, and each would launch its own. "
                "Start the server first, for instance with `alh serve`"
            )

    def spec(self, model: str | None) -> Spec:
        spec = load_spec(self.workload or default_workload(model), literal_trace=self.literal_trace)
        arrivals = spec.arrivals.overridden(self.rate, self.clients)
        return replace(spec, arrivals=arrivals, policy=spec.policy.with_slos(self.slos))
