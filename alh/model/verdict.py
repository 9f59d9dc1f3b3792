"""What the analysis concludes. These types are the JSON that `--json` prints: add fields, never rename."""

from enum import StrEnum

from msgspec import Struct

from alh.model.performance import Performance


class Outcome(StrEnum):
    PASS = "pass"
    REGRESSION = "regression"
    INCONCLUSIVE = "inconclusive"


class Signal(StrEnum):
    ACCEPTANCE_LENGTH = "acceptance_length"
    CACHE_HIT_RATE = "cache_hit_rate"
    TIME_TO_FIRST_TOKEN = "time_to_first_token"
    TIME_PER_OUTPUT_TOKEN = "time_per_output_token"
    ERRORS = "errors"
    STALL = "stall"
    OUTPUT = "output"
    MEMORY = "memory"
    PREEMPTIONS = "preemptions"
    KV_CACHE_USAGE = "kv_cache_usage"
    AVAILABILITY = "availability"
    SLO = "slo"

    @property
    def next_step(self) -> str:
        """What to try after a finding."""
        return _NEXT_STEPS[self]


_NEXT_STEPS = {
    Signal.ACCEPTANCE_LENGTH: "Run `alh probe --workload` with these prompts, to learn whether their cache is damaged.",
    Signal.CACHE_HIT_RATE: "Look for evictions, a change of routing or a new release. `alh probe` tests the cache.",
    Signal.TIME_TO_FIRST_TOKEN: "Look at the queue and the hit rate, then for throttling or other load on the machine.",
    Signal.TIME_PER_OUTPUT_TOKEN: "Look at the batch size, then for throttling or other load on the machine.",
    Signal.ERRORS: "Read the engine's log around the time of the alert.",
    Signal.STALL: "The engine makes no tokens, whatever /health says. Take a stack dump, then restart it.",
    Signal.OUTPUT: "Take the server out of service. Try it with speculation off, then with prefix caching off.",
    Signal.MEMORY: "Find which of the engine's processes grows, and restart it before it reaches its limit.",
    Signal.PREEMPTIONS: "Give the KV cache more memory, or let fewer sequences run at once.",
    Signal.KV_CACHE_USAGE: (
        "KV blocks are not being freed. Restart the replica before its cache fills; suspect a KV connector."
    ),
    Signal.AVAILABILITY: (
        "Check that the servers are up, and then the /metrics, request log or Prometheus that alh reads."
    ),
    Signal.SLO: "Lower the load or add capacity. `alh sweep` with the same --slo finds the highest load that meets it.",
}


class Shape(StrEnum):
    DRIFT = "drift"
    STEP = "step"
    LEVEL = "level"


class Evidence(StrEnum):
    TRAFFIC = "traffic"
    SENTINELS = "sentinels"
    STEP_ORACLE = "step_oracle"  # its figures are of the requests that missed
    BASELINE_RUN = "baseline_run"
    METRICS = "metrics"
    ENGINE = "engine"  # its process, or the KV audit
    PROBE = "probe"


class Finding(Struct, frozen=True, kw_only=True):
    """An alert. Times count from the run's first record."""

    signal: Signal
    prompt_type: str | None  # None: all traffic, or a group whose members can't yet be told apart
    shape: Shape
    alerted_at_s: float
    baseline: float | None
    current: float | None
    message: str
    evidence: Evidence = Evidence.TRAFFIC
    onset_s: float | None = None
    rate_per_hour: float | None = None
    rate_interval: tuple[float, float] | None = None  # 95%
    fresh_twin: float | None = None  # the same prompts' value under a new cache salt
    cache_damaged: bool | None = None  # whether fresh twins are well while the aged cache is not
    follows_volume: bool | None = None  # whether busier types lose more
    source: str | None = None  # the replica, for findings from its metrics
    resolved_at_s: float | None = None  # only where the policy lets alerts resolve


class CoverageState(StrEnum):
    CHECKED = "checked"
    NOT_APPLICABLE = "not_applicable"  # there is evidence that the signal does not exist here
    UNCHECKED = "unchecked"  # its evidence is missing, has stopped, or shows a loss that can't be explained


class Coverage(Struct, frozen=True, kw_only=True):
    """How far one signal was judged: on a hot type, on a replica, or with neither on the whole run."""

    signal: Signal
    prompt_type: str | None = None
    source: str | None = None
    state: CoverageState
    detail: str  # whole sentences; where it is unchecked, they say what to do
    smallest_change: float | None = None  # that would have been caught, in the unit of its minimum effect
    gates: bool = True  # whether being unchecked forbids a pass


class RequestCounts(Struct, frozen=True, kw_only=True):
    sent: int
    ok: int
    failed: int
    unsent: int = 0  # due, but dropped; not among `sent`


class TypeSummary(Struct, frozen=True, kw_only=True):
    """A prompt type's traffic, pooled over the run."""

    requests: int
    acceptance_length: float | None
    cache_hit_rate: float | None
    sentinel_baseline: float | None = None
    sentinel_current: float | None = None
    performance: Performance | None = None


class EngineSummary(Struct, frozen=True, kw_only=True):
    """An engine's counters, or the lines of its log, pooled over the run."""

    acceptance_length: float | None
    cache_hit_rate: float | None


class SentinelLevels(Struct, frozen=True):
    """The acceptance length of one type's sentinels, each figure on the same prompts."""

    baseline: float | None = None
    current: float | None = None
    fresh_twin: float | None = None  # when last sent


class Verdict(Struct, frozen=True, kw_only=True):
    verdict: Outcome
    summary: str  # one sentence: what was found, what a pass ruled out, or what was lacking
    requests: RequestCounts
    types: dict[str, TypeSummary]
    findings: list[Finding]
    notes: list[str]
    coverage: list[Coverage] = []
    sentinels: dict[str, SentinelLevels] = {}  # also of the types that have no traffic
    started_at: float | None = None  # epoch seconds: the moment that the findings' times count from
    ruled_out_loss: float | None = None  # the share of a hot type's AL whose loss would have been caught
    performance: Performance | None = None  # None where no request of the traffic was seen
    engines: dict[str, EngineSummary] = {}  # by replica and rank; a lone one is `engine`. Not in a soak.
