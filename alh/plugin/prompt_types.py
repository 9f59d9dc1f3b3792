"""Names a request's prompt type, from its id or else from its prefix, in bounded memory.

vLLM's block hashes are chained: equal hashes at one depth mean equal prompts up to there.
"""

import hashlib
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress

OTHER = "other"
MAX_NAMED_TYPES = 750  # with the rest, under the 1,000 types that a log may have
MAX_PREFIX_TYPES = 200
FORKS_FOR_A_TYPE = 4

_MAX_CANDIDATES = 10_000
_GENERATION_BLOCKS = 250_000

# vLLM puts a prefix and a suffix around the X-Request-Id.
_HARNESS_ID = re.compile(r"alh\.(?P<role>[a-z]+)\.(?P<name>(?:[0-9a-f]{2}){0,1024})\.")
_GATEWAY_ID = re.compile(r"alh-type\.(?P<name>[\w:/-]{1,64})\.", re.ASCII)


def is_traffic(request_id: str) -> bool:
    """False for the harness's warm-up, sentinels and probes."""
    match = _HARNESS_ID.search(request_id)
    return match is None or match["role"] == "traffic"


def named_type(request_id: str) -> str | None:
    if match := _HARNESS_ID.search(request_id):
        with suppress(UnicodeDecodeError):
            return bytes.fromhex(match["name"]).decode() or None
    match = _GATEWAY_ID.search(request_id)
    return match["name"] if match else None


class SeenPrefixes:
    """Which blocks went by before: at least the latest `generation_blocks` distinct ones, at most twice that."""

    def __init__(self, generation_blocks: int = _GENERATION_BLOCKS) -> None:
        self._generation_blocks = generation_blocks
        self._recent: set[Hashable] = set()
        self._older: set[Hashable] = set()

    def add(self, hashes: Sequence[Hashable]) -> int:
        """Remember a chain of hashes, and return how many of its leading blocks were known."""
        # A generation holds whole chains from their start, so bisection finds where this one leaves it.
        recent = bisect_left(hashes, True, key=lambda block: block not in self._recent)
        known = bisect_left(hashes, True, lo=recent, key=lambda block: block not in self._older)
        self._recent.update(hashes[recent:])
        if len(self._recent) > self._generation_blocks:
            self._older, self._recent = self._recent, set()
        return known


class PromptTypes:
    """A prefix becomes a type once several prompts have forked at its end.

    So a system prompt or a shared document becomes one, and a conversation's turns, which each fork at a new
    place, do not. A request belongs to the longest such prefix that it starts with.
    """

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._named: set[str] = set()
        self._forks: Counter[Hashable] = Counter()
        self._by_last_block: dict[Hashable, str] = {}
        self._depths: list[int] = []  # of those blocks, deepest first

    def by_name(self, name: str) -> str:
        if len(self._named) < MAX_NAMED_TYPES:
            self._named.add(name)
        return name if name in self._named else OTHER

    def by_prefix(self, hashes: Sequence[Hashable], shared_blocks: int, tokens: Sequence[int]) -> str:
        if shared_blocks == 0:
            return OTHER
        fork = hashes[shared_blocks - 1]
        if fork not in self._by_last_block and len(self._by_last_block) < MAX_PREFIX_TYPES:
            if len(self._forks) >= _MAX_CANDIDATES:
                self._forks.clear()
            self._forks[fork] += 1
            if self._forks[fork] >= FORKS_FOR_A_TYPE:
                self._by_last_block[fork] = _prefix_name(tokens[: shared_blocks * self._block_tokens])
                self._depths = sorted({*self._depths, shared_blocks}, reverse=True)
        for depth in self._depths:
            if depth <= shared_blocks and (name := self._by_last_block.get(hashes[depth - 1])):
                return name
        return OTHER


def _prefix_name(tokens: Sequence[int]) -> str:
    """From the tokens, since vLLM's own hashes change with each restart."""
    return f"prefix-{len(tokens)}-{hashlib.sha256(repr(list(tokens)).encode()).hexdigest()[:8]}"
