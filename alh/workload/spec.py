"""The workload file: what to send, how fast, and the policy that judges it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from alh.analysis.policy import Policy
from alh.canary import PAIR_NAMES
from alh.errors import UsageError
from alh.settings_file import read_settings
from alh.shipped import shipped_folder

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

    shared: Tokens = 0
    hot_type: TokenRange = (0, 0)
    cold_type: TokenRange = (0, 0)
    fresh: TokenRange = (0, 0)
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


class PromptFiles(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The user's own prefixes, in place of generated ones. The hot ones come first."""

    files: Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_TYPES)]
    role: Literal["system", "user"] = "system"  # of the file's text, in a chat
    questions: tuple[Annotated[str, Meta(min_length=1)], ...] = ()


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    content: Literal["prose", "canary"] = "prose"
    api: Literal["chat", "completions"] = "chat"
    types: Types = Types()
    prompts: PromptFiles | None = None
    tokens: Lengths = Lengths()
    arrivals: Arrivals = Arrivals(clients=1)
    sentinels: Sentinels = Sentinels()
    engine: EngineSettings = EngineSettings()
    policy: Policy = field(default_factory=Policy)

    def __post_init__(self) -> None:
        if bool(self.prompts) == bool(self.tokens.longest_prompt):
            raise ValueError("give either `prompts`, or the lengths under `tokens` to generate them")


def is_canary(model: str) -> bool:
    """`model` is a served name or a path. Others have the word too: `llama-canary` is a usual deployment."""
    return model in PAIR_NAMES or Path(model).parts[-2:] in {(name, "target") for name in PAIR_NAMES}


def default_workload(model: str | None) -> str:
    """With no model, alh launches the canary."""
    return "canary" if model is None or is_canary(model) else "skewed-30k"


def load_spec(name_or_file: str) -> Spec:
    """A shipped workload by its name, or a YAML file."""
    shipped = {path.stem: path for path in sorted(shipped_folder("workloads").glob("*.yaml"))}
    path = shipped.get(name_or_file, Path(name_or_file))
    if not path.exists():
        raise UsageError(f"{name_or_file!r} is neither a file nor a shipped workload ({', '.join(shipped)})")
    spec = read_settings(path, Spec)
    if not spec.prompts:
        return spec
    files = _find_files(path, spec.prompts.files)
    types = replace(spec.types, count=len(files), hot=min(spec.types.hot, len(files)))
    return replace(spec, prompts=replace(spec.prompts, files=files), types=types)


def _find_files(workload: Path, names: Sequence[str]) -> tuple[str, ...]:
    """Names count from the workload file's folder. A folder stands for its visible files."""
    files: dict[str, Path] = {}
    for name in names:
        path = workload.parent / Path(name).expanduser()
        found = sorted(p for p in path.glob("[!.]*") if p.is_file()) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{workload}: the folder {path} has no prompt files")
        for file in found:
            if files.setdefault(file.stem, file) != file:
                raise UsageError(
                    f"{workload}: {files[file.stem]} and {file} would both be type `{file.stem}`"
                )
    if len(files) > MAX_TYPES:
        raise UsageError(f"{workload} names {len(files):,} prompt files; the limit is {MAX_TYPES:,}")
    return tuple(map(str, files.values()))
