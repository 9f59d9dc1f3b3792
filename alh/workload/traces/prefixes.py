"""Which prefixes were sent before: ever, and lately enough that a finite cache must still hold them.

A prompt is a chain of keys, one for each of its blocks. A key stands for the whole prefix up to its block's end.
"""

import zlib
from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec

from alh.workload.traces.rows import Outline, RealPrompt, Row

REMEMBERED_BLOCKS = 200_000  # at least, and at most twice as many: about 40 MB
_TEXT_BLOCK_BYTES = 256
_SHARE_OF_CACHE = 0.5  # the rest is left to sentinels, twins and requests that run for long
_MOST_HELD_BLOCKS = 100_000


@dataclass(frozen=True, slots=True)
class Chain:
    keys: Sequence[int]
    ends: Sequence[int]  # of each block, in the unit of `size`
    size: int  # in tokens, or in bytes for a real prompt that has not met a server

    def length(self, blocks: int) -> int:
        return min(self.ends[blocks - 1], self.size) if blocks else 0

    def apart(self, group: int) -> "Chain":
        """Shares its keys only with chains of the same group."""
        return Chain([key ^ group for key in self.keys], self.ends, self.size)

    def scaled(self, factor: float) -> "Chain":
        return Chain(self.keys, [int(end * factor) for end in self.ends], max(1, int(self.size * factor)))


def chain_keys(block_ids: Iterable[int], start: int = 0) -> list[int]:
    """Bailian's ids hash a block by itself. Python's hash of integers is the same in every process."""
    return [start := hash((start, block_id)) for block_id in block_ids]


def chain_of(row: Row) -> Chain:
    if isinstance(row, Outline):
        keys, step = chain_keys(row.block_ids or ()), row.block_tokens
        return Chain(keys, range(step, step * len(keys) + 1, step), row.input_tokens)
    blocks = [
        part[start : start + _TEXT_BLOCK_BYTES]
        for part in _parts(row)
        for start in range(0, len(part), _TEXT_BLOCK_BYTES)
    ]
    ends = list(accumulate(map(len, blocks)))
    # These change the start of the rendered prompt, or the cache's own keys.
    setting = msgspec.json.encode(
        [bool(row.messages), *map(row.body.get, ("cache_salt", "chat_template", "chat_template_kwargs"))]
    )
    return Chain(chain_keys(map(zlib.crc32, blocks), zlib.crc32(setting)), ends, ends[-1])


def _parts(row: RealPrompt) -> list[bytes]:
    """Tools come first, since chat templates put them at or near the start."""
    parts = [msgspec.json.encode(tools)] if (tools := row.body.get("tools")) else []
    for message in row.messages:
        content = message.get("content")
        is_plain = isinstance(content, str) and len(message) == 2
        parts.append(f"{message['role']}: {content}".encode() if is_plain else _without_media(message))
    return [*parts, row.text.encode()]


def _without_media(message: object) -> bytes:
    """An image's bytes say nothing of its tokens, so a checksum stands for it."""

    def shortened(value: object) -> object:
        if isinstance(value, dict):
            if value.get("type") not in (None, "text", "function"):
                return zlib.crc32(msgspec.json.encode(value))
            return {name: shortened(item) for name, item in value.items()}
        return list(map(shortened, value)) if isinstance(value, list) else value

    return msgspec.json.encode(shortened(message))


def leading(keys: Sequence[int], *known: Container[Any]) -> int:
    """How many of the first keys are known."""
    first, last = known[0], known[-1]
    return next((n for n, key in enumerate(keys) if key not in first and key not in last), len(keys))


class SeenBlocks:
    """An unlimited cache, but for forgetting a block once `limit` to twice as many others were used after it."""

    def __init__(self, limit: int = REMEMBERED_BLOCKS) -> None:
        self.has_forgotten = False
        self._limit = limit
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, keys: Sequence[int]) -> int:
        """Returns how many of the first had been seen."""
        seen = leading(keys, self._newer, self._older)
        if len(self._newer) >= self._limit:
            self.has_forgotten |= bool(self._older)
            self._older, self._newer = self._newer, set()
        self._newer.update(keys)
        return seen


class HeldBlocks:
    """What a cache of `cache_tokens` that evicts the least recently used must still hold.

    A block counts once it has settled, since a request that left at the same time may reach the server first.
    Where a hit takes several `sends`, a block counts once the later ones have parted ways at its end, as a hybrid
    model saves its state only there.
    """

    def __init__(self, cache_tokens: int, settle: float, sends: int = 1) -> None:
        self._room = _SHARE_OF_CACHE * cache_tokens
        self._settle = settle
        self._returns = sends - 1
        # Tokens, when first sent, and how many requests have come back just so far.
        self._blocks: OrderedDict[object, tuple[int, float, int]] = OrderedDict()
        self._tokens = 0

    def held(self, chain: Chain, now: float) -> int:
        """How many of the first blocks must hit. `now` is in the unit of `settle`."""
        for count in range(leading(chain.keys, self._blocks), 0, -1):
            _, sent_at, returns = self._blocks[chain.keys[count - 1]]
            if now - sent_at >= self._settle and returns >= self._returns:
                return count
        return 0

    def add(self, chain: Chain, output_tokens: int, now: float) -> int:
        """Returns how many were held before."""
        blocks, keys = self._blocks, chain.keys
        held, known = self.held(chain, now), leading(keys, blocks)
        if known:
            tokens, sent_at, returns = blocks[keys[known - 1]]
            blocks[keys[known - 1]] = tokens, sent_at, returns + 1
        shared = chain.length(len(keys))
        blocks[object()] = chain.size - shared + output_tokens, now, 0
        self._tokens += chain.size - chain.length(known) + output_tokens
        for index in reversed(range(len(keys))):  # as in vLLM, a prompt's last blocks are evicted first
            if index < known:
                blocks.move_to_end(keys[index])
            else:
                blocks[keys[index]] = chain.length(index + 1) - chain.length(index), now, 0
        while self._tokens > self._room or len(blocks) > _MOST_HELD_BLOCKS:
            self._tokens -= blocks.popitem(last=False)[1][0]
        return held
