"""The frozen record types that every part of alh speaks.

Times are epoch seconds. `None` always means unknown, never zero. A record's `observed_at` is the moment at
which alh could know it; a run is its records in that order.
"""

from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType

from msgspec import Struct
from msgspec.json import decode, encode

ALL_TRAFFIC = "all"  # the prompt type of requests whose log names none
MIXED_TRAFFIC = "(mixed)"  # real prompts of no one kind, whose acceptance length moves with their mix
REFUSED = "prompt refused"  # starts the error of a user's own prompt that the server would not take
WATCHED = "watch"  # among a run's stored settings, the source that a watch follows; a soak has no such key


class Role(StrEnum):
    """Why a request was sent. Only `TRAFFIC` counts as the workload's."""

    TRAFFIC = "traffic"
    WARMUP = "warmup"
    SENTINEL = "sentinel"
    TWIN = "twin"
    PROBE = "probe"
    KNOWN_ANSWER = "known"
    RECHECK = "recheck"  # a request that missed the step oracle, asked again
    CANCELLED = "cancelled"  # alh hung up on it, as clients do
    UNSENT = "unsent"  # traffic that was due and never left: only its times and `prompt_id` are known


class Way(StrEnum):
    """How a known-answer prompt was asked. Every other way is compared with `COLD`."""

    COLD = "cold"  # alone, and new to the server
    CACHED = "cached"  # alone again
    BATCHED = "batched"  # together with the others
    BESIDE_SAMPLED = "beside_sampled"
    AFTER_CANCEL = "after_cancel"  # alone, once requests with its prefix have been cancelled
    LATER = "later"  # among whatever else the server is doing


class RequestRecord(Struct, frozen=True, kw_only=True):
    """One request, whether it succeeded or not."""

    timestamp: float  # when it was sent
    due_at: float | None = None  # when the plan wanted it sent
    role: Role = Role.TRAFFIC
    prompt_type: str = ALL_TRAFFIC
    # Traffic: its place in the seeded plan. Sentinels and twins: which of the type's fixed prompts.
    prompt_id: int | None = None
    # Sentinels and twins: the round that it belongs to. Round 0 is the baseline, sent before any traffic.
    sweep: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    cacheable_tokens: int | None = None  # what an unlimited cache would have hit
    expected_hit_tokens: int | None = None  # of those, what this server's cache must still hold, if known
    output_tokens: int | None = None
    spec_steps: int | None = None
    accepted_tokens: int | None = None
    counts_estimated: bool = False  # the two above come from stream chunks, not from the server
    acceptance_histogram: tuple[int, ...] | None = None  # entry i: steps that accepted i draft tokens
    ttft_s: float | None = None
    latency_s: float | None = None  # to the last token, or to the failure
    engine_started_at: float | None = None
    text_crc: int | None = None  # CRC-32 of the output, which itself is never stored
    answer_correct: bool | None = None  # where the prompt determines the answer
    error: str | None = None
    is_degenerate: bool | None = None  # blank, or it ends in a short loop; None if it is too short to tell
    repeated_crc: int | None = None  # of the token, where the whole output is one token repeated, or blank
    token_trace: str | None = None  # a packed `TokenTrace`, for a request that was given logprobs
    way: str | None = None  # of a known answer or a recheck: a `Way`
    quotes_another: bool | None = None  # a wrong known answer holds the text of another request
    chunk_gaps: str | None = None  # between the chunks that brought tokens, as `pack_gaps` gives them
    allowed_steps: int | None = None  # by a canary's right answer, where each step had a full draft
    recited_records: str | None = None  # hashes of the canary records in an answer that took more

    @property
    def misses_steps(self) -> bool:
        return self.allowed_steps is not None and (self.spec_steps or 0) > self.allowed_steps

    @property
    def observed_at(self) -> float:
        return self.timestamp + (self.latency_s or 0.0)


class Scrape(Struct, frozen=True, kw_only=True):
    """One reading of one engine's `/metrics`. Counters are cumulative, as the server gave them."""

    observed_at: float
    source: str = ""  # the replica, where there are several
    engine: str = ""  # vLLM's `engine` label
    error: str | None = None  # why the scrape failed
    spec_steps: float | None = None
    draft_tokens: float | None = None
    accepted_tokens: float | None = None
    cache_queried_tokens: float | None = None
    cache_hit_tokens: float | None = None
    external_hit_tokens: float | None = None  # that missed the cache above, and came from another tier
    prompt_tokens: float | None = None
    output_tokens: float | None = None
    finished_requests: float | None = None
    failed_requests: float | None = None  # of those, the ones that the engine ended with an error
    # Answers on the inference routes. A replica with several engines has them on its first.
    http_responses: float | None = None
    http_server_errors: float | None = None  # of those, the 5xx
    preemptions: float | None = None
    ttft_sum_s: float | None = None
    ttft_count: float | None = None
    tpot_sum_s: float | None = None
    tpot_count: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_cache_usage: float | None = None  # 0 to 1
    memory_bytes: float | None = None  # of the process that serves `/metrics`
    pod_memory_bytes: float | None = None  # the working set of all its pod's containers
    engine_started_at: float | None = None


class Pulse(Struct, frozen=True, kw_only=True):
    """The harness's own view, taken every second while it sends load."""

    observed_at: float
    in_flight: int
    silent_s: float  # how long requests have been waiting with no token for any of them
    silent_source: str = ""  # the replica that `silent_s` is of, where there are several
    engine_memory_bytes: int | None = None  # of a launched engine's whole process tree


class EventKind(StrEnum):
    TRAFFIC_STARTED = "traffic_started"
    TRAFFIC_ENDED = "traffic_ended"
    INTERRUPTED = "interrupted"
    RESUMED = "resumed"  # after an interruption or a kill
    FINISHED = "finished"  # a soak's last record
    INCOMPLETE = "incomplete"  # never stored: `analyze` adds it for an unfinished run or a missing shard
    HUNG = "hung"  # the traffic's time is up, and the requests in flight get no token
    ENGINE_RESTARTED = "engine_restarted"  # by alh, so its cache is cold
    ENGINE_EXITED = "engine_exited"  # by itself, in the middle of the run
    CACHE_RESET = "cache_reset"
    COUNTS_UNUSABLE = "counts_unusable"  # estimated counts disagree with the server's counters
    PREFIX_HITS_FAILED = "prefix_hits_failed"  # the check before the traffic
    KV_DAMAGED = "kv_damaged"  # the KV audit saw cached blocks change
    LOG_UNREADABLE = "log_unreadable"  # too many lines of a followed log were left out to pass it
    LOG_READABLE = "log_readable"  # and no longer are
    SOURCE_QUIET = "source_quiet"  # a watch's log or Prometheus gives nothing, and may only be idle
    SOURCE_DRY = "source_dry"  # it has given nothing for too long to be idle
    SOURCE_BACK = "source_back"  # ends either
    FRONT = "front"  # a router or a gateway hides the engines' metrics; with no message, it no longer does
    COUNTS_HIDDEN = "counts_hidden"  # the server may speculate, and nothing shows its steps
    HITS_HIDDEN = "hits_hidden"  # what it reports of its cache is missing, or is not hits
    COUNTS_ADVICE = "counts_advice"  # how this engine is made to give exact counts
    DOUBT = "doubt"  # a log has evidence on `signal` that cannot be judged; with no message, it no longer has
    NOTICE = "notice"  # anything else that the reader should know; it becomes a note


# What charts and dashboards mark, and the words for one that has no message.
COLD_CACHE_EVENTS: Mapping[EventKind, str] = MappingProxyType(
    {
        EventKind.CACHE_RESET: "The prefix cache was reset.",
        EventKind.ENGINE_EXITED: "The engine exited.",
        EventKind.ENGINE_RESTARTED: "The engine restarted.",
    }
)


class Event(Struct, frozen=True, kw_only=True):
    observed_at: float
    kind: EventKind
    message: str = ""
    signal: str = ""  # of a doubt


Record = RequestRecord | Scrape | Pulse | Event


class Shard(Struct, frozen=True):
    """One of `count` slices of a plan. The default is the whole of it."""

    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class RunInfo(Struct, frozen=True, kw_only=True):
    """What a run was, stored beside its records. It holds no secret."""

    alh_version: str
    started_at: float
    duration_s: float  # of traffic, as planned
    seed: int
    workload_name: str
    workload: dict[str, object]  # every setting as it ran, the policy included
    # Equal between two runs exactly when equal `prompt_id`s mean equal prompts.
    prompts_digest: str
    # The same without the seed: equal when a type's name means the same kind of prompt.
    workload_digest: str
    url: str
    model: str
    server_version: str | None = None
    engine_command: tuple[str, ...] = ()  # empty for a server that was already up
    patches: tuple[str, ...] = ()  # confirmed active by the engine
    cache_config: dict[str, str] = {}  # the labels of `vllm:cache_config_info`
    # None for a watch, and for a soak from before they had shards and ended with `FINISHED`.
    shard: Shard | None = None

    @property
    def is_soak(self) -> bool:
        return WATCHED not in self.workload

    def differs_from(self, other: "RunInfo") -> str | None:
        """Why the two are not parts of one plan, in words; None if they are."""
        for name in ("model", "seed", "duration_s"):
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                return f"the {name.removesuffix('_s')} is {theirs!r}, not {ours!r}"
        if changed := changed_settings(self.workload, other.workload):
            return f"the workload differs in {changed}"
        if self.prompts_digest != other.prompts_digest:
            return (
                "the prompts differ, so a trace or prompt file changed, or the model's tokenizer or context"
            )
        return None


def changed_settings(before: Mapping[str, object], now: Mapping[str, object]) -> str:
    """The sections in which two workloads differ, in words."""
    old, new = decode(encode((before, now)))  # a stored tuple comes back as a list
    return ", ".join(f"`{name}`" for name, section in old.items() if section != new.get(name, section))
