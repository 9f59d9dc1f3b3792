"""What a soak is asked to do, checked before anything starts."""

import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from alh.errors import UsageError
from alh.launch.target import Target
from alh.outlets.options import OutletOptions
from alh.workload.spec import MAX_IN_FLIGHT, MAX_RATE, Spec, default_workload, load_spec

_LONGEST_S = 366 * 86400


def new_run_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


@dataclass(frozen=True, kw_only=True)
class SoakOptions:
    target: Target = field(default_factory=Target)
    duration_s: float
    workload: str | None = None
    rate: float | None = None
    clients: int | None = None
    seed: int = 0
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
        if self.baseline and not self.baseline.exists():
            raise UsageError(f"the baseline {self.baseline} does not exist")

    def spec(self, model: str | None) -> Spec:
        spec = load_spec(self.workload or default_workload(model))
        if self.rate is None and self.clients is None:
            return spec
        arrivals = replace(spec.arrivals, rate=self.rate, clients=self.clients, stages=(), pause_s=0.0)
        return replace(spec, arrivals=arrivals)
