"""Finds the longest prefix that every KV group can resume from."""

from collections.abc import Sequence
from dataclasses import dataclass

from alh.engine.cache.groups import DRAFT_GROUP, Group
from alh.engine.cache.pool import NULL_BLOCK, BlockPool


@dataclass(frozen=True)
class Hit:
    blocks: int
    block_tables: list[list[int]]
    # How far full attention alone would have reached. Beyond `blocks`, this is where prompts share a
    # prefix that some other group has not kept.
    junction: int


class Coordinator:
    def __init__(self, pool: BlockPool, groups: Sequence[Group], block_size: int, eagle: bool) -> None:
        self._pool = pool
        self._groups = groups
        self._block_size = block_size
        self._eagle = eagle

    def find_hit(self, hashes: Sequence[bytes]) -> Hit:
        junction = self._longest(DRAFT_GROUP, hashes, len(hashes))
        if self._eagle:
            # The draft's KV at a position depends on the next token, which for the last block's last
            # slot was not compared.
            junction = max(0, junction - 1)
        blocks = self._longest_common(hashes, junction)
        tables = [self._table(group, hashes, blocks) for group in range(len(self._groups))]
        return Hit(blocks, tables, junction)

    def _longest_common(self, hashes: Sequence[bytes], limit: int) -> int:
        # A window that is whole at one length need not be at a shorter one, so ask until all agree.
        while True:
            agreed = limit
            for group in range(len(self._groups)):
                limit = self._longest(group, hashes, limit)
            if limit == agreed:
                return limit

    def _longest(self, group: int, hashes: Sequence[bytes], limit: int) -> int:
        """The most blocks, up to `limit`, after which this group has all that it needs to go on."""
        longest = run_start = 0
        for index in range(limit):
            if self._pool.find((group, hashes[index])) is None:
                if self._groups[group].lookback is None:
                    break
                run_start = index + 1
            elif run_start <= self._first_needed(group, index + 1):
                longest = index + 1
        return longest

    def _table(self, group: int, hashes: Sequence[bytes], blocks: int) -> list[int]:
        first = self._first_needed(group, blocks)
        found = (self._pool.find((group, block_hash)) or NULL_BLOCK for block_hash in hashes[first:blocks])
        return [NULL_BLOCK] * first + list(found)

    def _first_needed(self, group: int, blocks: int) -> int:
        return self._groups[group].first_block_needed(blocks * self._block_size, self._block_size)
