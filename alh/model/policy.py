"""What counts as a regression: the `policy` section of a workload file. docs/policy.md explains each key."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from alh.errors import UsageError
from alh.model.slo import parse_slos
from alh.model.verdict import Signal

Share = Annotated[float, Meta(gt=0, lt=1)]
Growth = Annotated[float, Meta(gt=0, le=100)]
Seconds = Annotated[float, Meta(ge=1, le=1e8)]
Count = Annotated[int, Meta(ge=1, le=10**9)]


class MinimumEffects(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A change smaller than this never alerts, however certain it is."""

    # Relative to the baseline.
    acceptance_length: Share = 0.02
    time_to_first_token: Growth = 0.10
    time_per_output_token: Growth = 0.10
    memory: Growth = 0.05
    # Absolute: of the cacheable tokens, the requests or the KV cache.
    cache_hit_rate: Share = 0.05
    errors: Share = 0.01
    output: Share = 0.02
    preemptions: Share = 0.05
    kv_cache_usage: Share = 0.10


class Policy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    warn_only: tuple[Signal, ...] = ()  # these signals give notes instead of alerts
    minimum_effect: MinimumEffects = MinimumEffects()
    false_alarm_rate: Annotated[float, Meta(ge=1e-9, le=0.2)] = 0.01  # of whole runs
    stall_s: Seconds = 60.0
    min_requests: Count = 300  # successful ones
    min_active_scrapes: Count = 30  # where there are only scrapes to judge
    max_unsent_share: Annotated[float, Meta(ge=0, le=1)] = 0.05  # of requests dropped or sent late
    # A pass must have ruled out a loss of this share of the acceptance length on every hot type.
    must_rule_out: Share | None = None
    # Acceptance length is followed over time on sentinels alone. Not given: so it is for real prompts.
    sentinels_only: bool | None = None
    # For a watch: alerts end on recovery and can fire again, and `false_alarm_rate` is for each day.
    resolve_alerts: bool = False
    slos: tuple[str, ...] = ()  # each as `--slo` takes it

    def __post_init__(self) -> None:
        try:
            parse_slos(self.slos)
        except UsageError as error:
            raise ValueError(str(error)) from None  # to which the reader of the file adds the place

    def with_slos(self, slos: Sequence[str]) -> "Policy":
        parse_slos(slos)
        return replace(self, slos=(*self.slos, *slos))
