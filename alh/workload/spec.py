"""The workload file: what to send, how fast, and the policy that judges it."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from alh.analysis.policy import Policy
from alh.canary import MODEL_NAME
from alh.errors import UsageError
from alh.settings_file import read_settings

MAX_TYPES = 1000
MAX_TOKENS = 2_000_000
MAX_RATE = 100_000
MAX_IN_FLIGHT = 100_000

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
TokenRange = tuple[Tokens, Tokens]
Rate = Annotated[float, Meta(ge=0, le=MAX_RATE)]
Concurrency = Annotated[int, Meta(ge=1, le=MAX_IN_FLIGHT)]
Seconds = Annotated[float, Meta(ge=0.001, le=1e8)]


class Types(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=MAX_TYPES)] = 60
    hot: Annotated[int, Meta(ge=1)] = 5
    hot_share: Annotated[float, Meta(gt=0, lt=1)] = 0.5

    def __post_init__(self) -> None:
        if self.hot > self.count:
            raise ValueError(f"`hot` ({self.hot}) is more than `count` ({self.count})")


class Lengths(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """In the server's tokens. A prompt is the shared part, its type's part, a fresh part and a question."""

    shared: Tokens
    hot_type: TokenRange
    cold_type: TokenRange
    fresh: TokenRange
    output: Annotated[int, Meta(ge=1, le=100_000)] = 40

    def __post_init__(self) -> None:
        for name in ("hot_type", "cold_type", "fresh"):
            low, high = getattr(self, name)
            if low > high:
                raise ValueError(f"`{name}` must be [shortest, longest], not [{low}, {high}]")

    @property
    def longest_prompt(self) -> int:
        return self.shared + max(self.hot_type[1], self.cold_type[1]) + self.fresh[1]

    def scaled(self, factor: float) -> "Lengths":
        def scale(span: TokenRange) -> TokenRange:
            return int(span[0] * factor), int(span[1] * factor)

        return Lengths(
            shared=int(self.shared * factor),
            hot_type=scale(self.hot_type),
            cold_type=scale(self.cold_type),
            fresh=scale(self.fresh),
            output=self.output,
        )


class Stage(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    duration_s: Seconds
    rate: Rate


class Arrivals(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An open loop (`rate`, or `stages` that repeat) or a closed one (`clients`)."""

    rate: Rate | None = None
    stages: tuple[Stage, ...] = ()
    clients: Concurrency | None = None
    pause_s: Annotated[float, Meta(ge=0, le=1e8)] = 0.0
    max_in_flight: Concurrency = 1000
    timeout_s: Seconds = 300.0  # of silence, before a request counts as failed

    def __post_init__(self) -> None:
        if (self.rate is not None) + bool(self.stages) + (self.clients is not None) != 1:
            raise ValueError("give exactly one of `rate`, `stages` and `clients`")
        if self.clients is None and not any(stage.rate for stage in self.cycle):
            raise ValueError("a rate of 0 throughout would send nothing")
        if self.clients is None and self.pause_s:
            raise ValueError("`pause_s` goes with `clients`")

    @property
    def cycle(self) -> tuple[Stage, ...]:
        return self.stages if self.rate is None else (Stage(duration_s=3600, rate=self.rate),)


class Sentinels(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    hot_prompts: Annotated[int, Meta(ge=0, le=100)] = 12
    cold_prompts: Annotated[int, Meta(ge=0, le=100)] = 4
    cold_types_per_sweep: Annotated[int, Meta(ge=0)] = 5


class EngineSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For an engine that alh launches."""

    draft_tokens: Annotated[int, Meta(ge=1, le=32)] = 5
    max_sequences: Concurrency | None = None


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    content: Literal["prose", "canary"] = "prose"
    api: Literal["chat", "completions"] = "chat"
    types: Types = Types()
    tokens: Lengths
    arrivals: Arrivals
    sentinels: Sentinels = Sentinels()
    engine: EngineSettings = EngineSettings()
    policy: Policy = field(default_factory=Policy)


def default_workload(model: str | None) -> str:
    """`model` is a served name or a path. With none, alh launches the canary."""
    return "canary" if model is None or MODEL_NAME in model.lower() else "skewed-30k"


def load_spec(name_or_file: str) -> Spec:
    """A shipped workload by its name, or a YAML file."""
    shipped = {path.stem: path for path in sorted(_shipped_folder().glob("*.yaml"))}
    path = shipped.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise UsageError(f"{name_or_file!r} is neither a file nor a shipped workload ({', '.join(shipped)})")
    return read_settings(path, Spec)


def _shipped_folder() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "workloads"
    return in_wheel if in_wheel.is_dir() else package.parent / "workloads"
