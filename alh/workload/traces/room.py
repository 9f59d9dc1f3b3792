"""What a trace has to fit: the server's tokenizer, context and cache."""

from collections.abc import Callable
from dataclasses import dataclass

from alh.workload.prompt import Prompt
from alh.workload.traces.prefixes import Chain


@dataclass(frozen=True)
class Room:
    tokens_per_word: float = 1.0
    context_tokens: int | None = None
    cache_tokens: int | None = None
    block_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class FittedRow:
    """A row that has been fitted, and whose text need not be written yet."""

    chain: Chain  # in the server's tokens
    max_tokens: int
    write: Callable[[], Prompt]
