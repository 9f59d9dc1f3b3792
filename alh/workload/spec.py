"""The workload file: what to send, how fast, and the policy that judges it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr, replace

from alh.canary import PAIR_NAMES
from alh.errors import UsageError
from alh.files.settings import read_settings
from alh.files.shipped import shipped_folder
from alh.model.policy import Policy
from alh.workload.body_fields import ExtraBody, Sampling
from alh.workload.lengths import MAX_TOKENS, MAX_TYPES, Length, Lengths, check_length
from alh.workload.prompt_files import find_files, locate
from alh.workload.traces.rows import TraceSettings

MAX_TURNS = 1000
WARMUP_SENDS = 2  # hybrid models first hit a shared prefix on its third request
MAX_RATE = 100_000
MAX_IN_FLIGHT = 100_000

Rate = Annotated[float, Meta(ge=0, le=MAX_RATE)]
Concurrency = Annotated[int, Meta(ge=1, le=MAX_IN_FLIGHT)]
Seconds = Annotated[float, Meta(ge=0.001, le=1e8)]
Multiple = Annotated[float, Meta(ge=0.01, le=100)]
Weight = Annotated[float, Meta(gt=0, le=1e15)]


class Types(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Their shares follow `hot_share`, `zipf` or `weights`."""

    count: Annotated[int, Meta(ge=1, le=MAX_TYPES)] = 0  # not given: one for each weight, or 60
    hot: Annotated[int, Meta(ge=1)] = 0  # not given: up to 5
    hot_share: Annotated[float, Meta(gt=0, lt=1)] | None = None
    zipf: Annotated[float, Meta(ge=0, le=10)] | None = None
    weights: Annotated[tuple[Weight, ...], Meta(max_length=MAX_TYPES)] = ()
    fill_cache: Multiple | None = None  # sets `count` from the server's cache

    def __post_init__(self) -> None:
        force_setattr(self, "count", self.count or len(self.weights) or 60)
        force_setattr(self, "hot", self.hot or min(5, self.count))
        if self.hot > self.count:
            raise ValueError(f"`hot` ({self.hot}) is more than `count` ({self.count})")
        if (self.hot_share is not None) + (self.zipf is not None) + bool(self.weights) > 1:
            raise ValueError("give at most one of `hot_share`, `zipf` and `weights`")
        if self.weights and len(self.weights) != self.count:
            raise ValueError(f"there are {len(self.weights)} `weights` for {self.count} types")
        if self.weights and self.fill_cache:
            raise ValueError("`fill_cache` sets the number of types, so it cannot go with `weights`")

    @property
    def shares(self) -> list[float]:
        if self.weights or self.zipf is not None:
            weights = self.weights or [(rank + 1) ** -(self.zipf or 0) for rank in range(self.count)]
            total = sum(weights)
            return [weight / total for weight in weights]
        cold = self.count - self.hot
        hot_share = (self.hot_share or 0.5) if cold else 1.0
        weights = [1 / (rank + 2) for rank in range(self.hot)]
        total = sum(weights)
        return [hot_share * weight / total for weight in weights] + [(1 - hot_share) / (cold or 1)] * cold


class Conversations(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    turns: Length
    concurrent: Concurrency | None = None  # not given: enough that a turn has ended before the next is sent
    max_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] = MAX_TOKENS  # one ends before it outgrows this

    def __post_init__(self) -> None:
        check_length("turns", self.turns, 1, MAX_TURNS)


class Stage(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    duration_s: Seconds
    rate: Rate


class Arrivals(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An open loop (`rate`, or `stages` that repeat) or a closed one (`clients`)."""

    rate: Rate | None = None
    stages: tuple[Stage, ...] = ()
    pattern: Literal["poisson", "steady", "bursty"] = "poisson"
    burstiness: Annotated[float, Meta(ge=0.01, lt=1)] | None = None  # the shape of gamma-distributed gaps
    clients: Concurrency | None = None
    fill_cache: Multiple | None = None  # sets `clients` from the server's cache
    pause_s: Annotated[float, Meta(ge=0, le=1e8)] = 0.0
    max_in_flight: Concurrency = 1000
    timeout_s: Seconds = 300.0  # of silence, before a request counts as failed

    def __post_init__(self) -> None:
        if (self.rate is not None) + bool(self.stages) + (self.clients is not None) > 1:
            raise ValueError("give at most one of `rate`, `stages` and `clients`")
        if self.cycle and not any(stage.rate * stage.duration_s > 1e-9 for stage in self.cycle):
            raise ValueError("a rate of 0 throughout would send nothing")
        if self.clients is None and (self.pause_s or self.fill_cache):
            raise ValueError(f"`{'pause_s' if self.pause_s else 'fill_cache'}` goes with `clients`")
        if not self.cycle and self.pattern != "poisson":
            raise ValueError("`pattern` goes with `rate` or `stages`")
        if self.burstiness and self.pattern != "bursty":
            raise ValueError("`burstiness` goes with `pattern: bursty`")

    @property
    def is_paced(self) -> bool:
        """If not, a trace keeps its own times."""
        return bool(self.clients or self.cycle)

    def overridden(self, rate: float | None, clients: int | None) -> "Arrivals":
        """By --rate or --clients, if either is given."""
        if rate is None and clients is None:
            return self
        return Arrivals(
            rate=rate, clients=clients, max_in_flight=self.max_in_flight, timeout_s=self.timeout_s
        )

    @property
    def cycle(self) -> tuple[Stage, ...]:
        return self.stages if self.rate is None else (Stage(duration_s=3600, rate=self.rate),)


class Warmup(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    sends_per_type: Annotated[int, Meta(ge=0, le=100)] = WARMUP_SENDS


class Sentinels(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    hot_prompts: Annotated[int, Meta(ge=0, le=100)] = 12
    cold_prompts: Annotated[int, Meta(ge=0, le=100)] = 4
    cold_types_per_sweep: Annotated[int, Meta(ge=0)] = 5
    known_answers: Annotated[int, Meta(ge=0, le=100)] = 8


class EngineSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For an engine that alh launches."""

    draft_tokens: Annotated[int, Meta(ge=1, le=32)] = 5
    max_sequences: Concurrency | None = None
    kv_blocks: Annotated[int, Meta(ge=1, le=10**8)] | None = None  # of the embedded engine alone


class PromptFiles(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The user's own prefixes, in place of generated ones. The hot ones come first."""

    files: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_TYPES)]
    role: Literal["system", "user"] = "system"  # of the file's text, in a chat
    questions: tuple[Annotated[str, Meta(min_length=1)], ...] = ()


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    content: Literal["auto", "prose", "canary"] = "auto"
    api: Literal["chat", "completions"] = "chat"
    types: Types = Types()
    prompts: PromptFiles | None = None
    trace: TraceSettings | None = None
    tokens: Lengths = Lengths()
    conversations: Conversations | None = None
    arrivals: Arrivals = Arrivals()
    cancel_share: Annotated[float, Meta(ge=0, le=1)] = 0.02  # extra requests, for each one of the traffic
    warmup: Warmup = Warmup()
    sampling: Sampling = Sampling()
    extra_body: ExtraBody = ExtraBody()
    sentinels: Sentinels = Sentinels()
    engine: EngineSettings = EngineSettings()
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        if bool(self.prompts) + bool(self.trace) + bool(self.tokens.longest_prompt) != 1:
            raise ValueError(
                "give either `prompts`, or `trace`, or the lengths under `tokens` to generate them"
            )
        if (self.prompts or self.trace) and (self.types.fill_cache or self.arrivals.fill_cache):
            raise ValueError("`fill_cache` needs generated prompts")
        if self.trace and (self.conversations or self.types.zipf is not None or self.types.weights):
            raise ValueError("a `trace` has its own conversations and shares of types")
        if not (self.trace or self.arrivals.is_paced):
            force_setattr(self, "arrivals", replace(self.arrivals, clients=1))

    @property
    def traffic_body(self) -> dict[str, object]:
        return {**msgspec.to_builtins(self.sampling), **self.extra_body.traffic}

    @property
    def keeps_answers(self) -> bool:
        """Whether traffic still gets the answer that its prompt determines."""
        return self.sampling.is_greedy and self.extra_body.keeps_answers

    def holds_users_text(self) -> bool:
        if self.prompts or self.extra_body.holds_text:
            return True
        if not self.trace:
            return False
        from alh.workload.traces.source import holds_prompts  # slow to import

        return holds_prompts(self.trace)

    def sentinel_count(self, index: int) -> int:
        return self.sentinels.hot_prompts if index < self.types.hot else self.sentinels.cold_prompts

    def storable(self) -> dict[str, Any]:
        """As plain values, without what may be secret."""
        return dict(msgspec.to_builtins(replace(self, extra_body=self.extra_body.masked())))


def with_new_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored workload, with the settings that alh has gained since."""
    if stored.get("trace"):  # a run that has no `literal` began before any row was converted
        stored = stored | {"trace": {"literal": True} | stored["trace"]}
    return msgspec.convert(stored, Spec).storable()


def is_canary(model: str) -> bool:
    """`model` is a served name or a path. Others have the word too: `llama-canary` is a usual deployment."""
    return model in PAIR_NAMES or Path(model).parts[-2:] in {(name, "target") for name in PAIR_NAMES}


def default_workload(model: str | None) -> str:
    """With no model, alh launches the canary."""
    return "canary" if model is None or is_canary(model) else "skewed-30k"


def load_spec(name_or_file: str, *, literal_trace: bool = False) -> Spec:
    """A shipped workload by its name, a YAML file, or a trace."""
    shipped = {path.stem: path for path in sorted(shipped_folder("workloads").glob("*.yaml"))}
    path = shipped.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise UsageError(f"{name_or_file!r} is neither a file nor a shipped workload ({', '.join(shipped)})")
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} is not a plain file; a workload is read more than once, so save it first")
    # The readers of traces take a third of a second to import, which other workloads are spared.
    try:
        spec, folder = read_settings(path, Spec), path.parent
    except UsageError:
        from alh.workload.traces.source import is_trace

        if not is_trace(path):
            raise
        spec, folder = Spec(trace=TraceSettings(path=str(path))), Path()
    if spec.trace:
        from alh.workload.traces.source import check_trace

        trace = replace(spec.trace, path=str(locate(folder, spec.trace.path)))
        check_trace(trace := replace(trace, literal=trace.literal or literal_trace))
        return replace(spec, trace=trace)
    if not spec.prompts:
        return spec
    files = find_files(path, spec.prompts.files)
    if (weights := spec.types.weights) and len(weights) != len(files):
        raise UsageError(f"{path}: there are {len(weights)} `types.weights` for {len(files)} prompt files")
    types = replace(spec.types, count=len(files), hot=min(spec.types.hot, len(files)))
    return replace(spec, prompts=replace(spec.prompts, files=files), types=types)
