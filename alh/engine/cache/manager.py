"""Gives each running request its block tables, and feeds the prefix cache.

A block is published only after the step that filled it, and only with verified tokens.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from alh.engine.cache.coordinator import Coordinator, Hit
from alh.engine.cache.groups import DRAFT_GROUP, Group, blocks_for
from alh.engine.cache.pool import NULL_BLOCK, BlockPool
from alh.engine.cache.retention import Boundaries, Retention
from alh.engine.options import Limits
from alh.engine.request import Request


@dataclass
class Lease:
    """What a request holds from admission until it ends or is preempted."""

    block_tables: list[list[int]]
    kept: Boundaries
    hit_tokens: int
    published_blocks: int
    started: bool = False  # whether it holds its blocks yet


class CacheManager:
    def __init__(
        self,
        limits: Limits,
        groups: Sequence[Group],
        coordinator: type[Coordinator] = Coordinator,
        retention: type[Retention] = Retention,
    ) -> None:
        eagle = limits.draft_tokens > 0
        self.pool = BlockPool(limits.kv_blocks)
        self._limits = limits
        self._groups = groups
        self._coordinator = coordinator(self.pool, groups, limits.block_size, eagle)
        self._retention = retention(limits.retention_interval, limits.block_size, eagle)
        self._checkpoints = limits.enable_prefix_caching and any(group.recurrent for group in groups)
        self._hashes: WeakKeyDictionary[Request, list[bytes]] = WeakKeyDictionary()

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.capacity

    def look_up(self, request: Request) -> Lease:
        """A lease on the request's cached prefix. It holds nothing until `allocate` succeeds."""
        size = self._limits.block_size
        if self._limits.enable_prefix_caching:
            hit = self._coordinator.find_hit(self._hash_blocks(request, (len(request.tokens) - 1) // size))
        else:
            hit = Hit(0, [[] for _ in self._groups], 0)
        kept = self._retention.boundaries(request.prompt_tokens, hit.junction)
        return Lease(hit.block_tables, kept, hit.blocks * size, hit.blocks)

    def has_room_for(self, request: Request, lease: Lease) -> bool:
        """Whether the whole prefill and a verify step fit now. With less it would only preempt itself."""
        limits = self._limits
        context = min(len(request.tokens) + 2 * limits.draft_tokens, limits.max_model_len)
        sizes = context, limits.max_num_batched_tokens, limits.draft_tokens, limits.block_size
        shared = sum(self.pool.holders[block] > 0 for table in lease.block_tables for block in table)
        return sum(group.most_blocks(*sizes) for group in self._groups) - shared <= self.pool.num_free

    def chunk_end(self, lease: Lease, start: int, end: int) -> int:
        """Stop a prefill chunk early where a recurrent state has to be checkpointed."""
        size = self._limits.block_size
        boundary = lease.kept.first_after(start // size) if self._checkpoints else None
        return end if boundary is None else min(end, boundary * size)

    def allocate(self, lease: Lease, known_end: int, num_drafts: int, lookahead: int) -> bool:
        """Make room for a step, or change nothing and return False.

        The step computes known tokens up to `known_end` and verifies `num_drafts` more. The drafter
        then writes into `lookahead` slots past those.
        """
        size = self._limits.block_size
        spans = []
        for index, (group, table) in enumerate(zip(self._groups, lease.block_tables, strict=True)):
            end = known_end + num_drafts + (lookahead if index == DRAFT_GROUP else 0)
            first = max(len(table), (known_end - 1) // size if group.recurrent else 0)
            spans.append(range(first, blocks_for(end, size)))
        hit = [] if lease.started else [block for table in lease.block_tables for block in table]
        revived = sum(block != NULL_BLOCK and not self.pool.holders[block] for block in hit)
        if revived + sum(map(len, spans)) > self.pool.num_free:
            return False
        self.pool.hold(hit)
        lease.started = True
        for table, span in zip(lease.block_tables, spans, strict=True):
            table += [NULL_BLOCK] * (span.start - len(table)) + [self.pool.take() for _ in span]
        return True

    def commit(self, request: Request, lease: Lease) -> None:
        """After a step: publish the blocks that it filled, and let go of those it has left behind."""
        if self._limits.enable_prefix_caching:
            self._publish(request, lease)
        for group, table in zip(self._groups, lease.block_tables, strict=True):
            behind = group.first_block_needed(request.computed_tokens, self._limits.block_size)
            self.pool.release(table[:behind])
            table[:behind] = [NULL_BLOCK] * behind

    def release(self, lease: Lease) -> None:
        for table in lease.block_tables:
            self.pool.release(table)

    def reset(self) -> bool:
        """Empty the prefix cache. Like vLLM, refuses while any request holds blocks."""
        idle = self.pool.num_free == self.pool.capacity
        if idle:
            self.pool.forget_all()
        return idle

    def _publish(self, request: Request, lease: Lease) -> None:
        size = self._limits.block_size
        full_blocks = request.computed_tokens // size
        if full_blocks == lease.published_blocks:
            return
        hashes = self._hash_blocks(request, full_blocks)
        for index in reversed(range(lease.published_blocks, full_blocks)):
            boundary = lease.kept.first_after(index)
            for number, (group, table) in enumerate(zip(self._groups, lease.block_tables, strict=True)):
                wanted = group.lookback is None or (
                    boundary is not None and group.first_block_needed(boundary * size, size) <= index
                )
                if wanted and table[index] != NULL_BLOCK:
                    self.pool.publish(table[index], (number, hashes[index]))
        lease.published_blocks = full_blocks

    def _hash_blocks(self, request: Request, blocks: int) -> list[bytes]:
        """Each hash covers the salt and every token up to its block's end."""
        size = self._limits.block_size
        hashes = self._hashes.setdefault(request, [])
        for index in range(len(hashes), blocks):
            parent = hashes[-1] if hashes else hashlib.blake2s((request.cache_salt or "").encode()).digest()
            tokens = array("i", request.tokens[index * size : (index + 1) * size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[:blocks]
