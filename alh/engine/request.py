"""A request as the engine tracks it, and what passes between the scheduler and the runner in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0
    top_logprobs: int | None = None  # how many of the likeliest tokens to report; None reports no logprobs


@dataclass(frozen=True)
class Logprobs:
    """Of one output token, under the model's own distribution: before temperature and truncation, as in vLLM."""

    own: float
    top: list[tuple[int, float]]  # the likeliest tokens, in order


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output so far
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: str | None = None

    prompt_tokens: int = field(init=False)
    computed_tokens: int = 0  # how many of `tokens` the cache holds
    drafts: list[int] = field(default_factory=list)  # guesses at what follows `tokens`
    finish_reason: str | None = None

    cached_tokens: int | None = None  # the prefix-cache hit at its first admission
    drafted_per_step: list[int] = field(default_factory=list)
    accepted_per_step: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]


@dataclass(frozen=True)
class Chunk:
    """One request's share of a step. The runner reads nothing else about it."""

    request: Request
    start: int  # the position of the first token
    tokens: list[int]  # known tokens, then `num_drafts` drafts to verify
    num_drafts: int
    next_token: int | None  # known in mid-prefill; None where this step samples it
    block_tables: list[list[int]]  # one for each KV group
    proposes: bool  # whether the context has room for new drafts

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class ChunkResult:
    sampled: list[int]  # the accepted drafts and one token more; empty in mid-prefill
    drafts: list[int]
    logprobs: Sequence[Logprobs] = ()  # of `sampled`, where the request asks


@dataclass(frozen=True)
class Progress:
    """What a step added to a request's output."""

    request: Request
    tokens: list[int]
    finish_reason: str | None
    logprobs: Sequence[Logprobs] = ()


@dataclass
class Totals:
    """Counts since start-up, which `/metrics` shows."""

    accepted_by_position: list[int]
    verify_steps: int = 0
    draft_tokens: int = 0
    queried_tokens: int = 0
    hit_tokens: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
