"""The KV audit's half in the engine core: chooses cached blocks, and reports those whose content changes.

A block is watched only once a request has hit it in the cache and run to a token of its own. By then its KV
is written, and the drafter, which rewrites the slots at a sequence's end in every step, has moved past it.
Watching ends when the pool hands the block out again.
"""

import random
import time
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .checksums import RPC_NAME, Checksums, worker_checksums
from .hooks import ENGINE_CORE, KV_CACHE_MANAGER, SCHEDULER, WORKER, Fuse, Hook, find_class, logger
from .reports import AuditTotals, LayerDamage

INTERVAL_S = 1.0
TOKENS_PER_CHECK = 4096
BLOCKS_PER_REQUEST = 16
MAX_WATCHED_BLOCKS = 4096

# Exactly these: recurrent states, ring buffers and host-side pools are rewritten by design.
_WRITE_ONCE_MANAGERS = (
    "FullAttentionManager",
    "SlidingWindowManager",
    "DFlashSlidingWindowManager",
    "ChunkedLocalAttentionManager",
)


def prepare() -> None:
    Hook(ENGINE_CORE, "post_step")
    Hook(SCHEDULER, "_free_request", "request")
    Hook(KV_CACHE_MANAGER, "get_computed_blocks", "request")
    Hook("vllm.v1.core.block_pool.BlockPool", "get_new_blocks")
    setattr(find_class(WORKER), RPC_NAME, worker_checksums)


def attach(core: Any, scheduler: Any, totals: AuditTotals, publish: Callable[[], None], fuse: Fuse) -> None:
    manager = scheduler.kv_cache_manager
    audit = Audit(manager.coordinator.single_type_managers, core.model_executor, totals)
    due_at = 0.0

    def check_when_due(*_: Any, **__: Any) -> None:
        nonlocal due_at
        if time.monotonic() >= due_at and audit.check():
            publish()
            due_at = time.monotonic() + INTERVAL_S

    fuse.after(manager, "get_computed_blocks", audit.note_hit)
    fuse.after(manager.block_pool, "get_new_blocks", audit.forget)
    fuse.before(scheduler, "_free_request", audit.sample)
    fuse.after(core, "post_step", check_when_due)


@dataclass(slots=True)
class _Watched:
    block: Any
    block_hash: Any
    group: int
    block_tokens: int
    checksums: "array[int] | None" = None  # for each worker and each of its layers
    damaged_layers: frozenset[str] = frozenset()


class Audit:
    def __init__(self, group_managers: Any, executor: Any, totals: AuditTotals) -> None:
        self._managers = {
            group: manager
            for group, manager in enumerate(group_managers)
            if type(manager).__name__ in _WRITE_ONCE_MANAGERS
            and not getattr(getattr(manager, "kv_cache_spec", None), "prefix_replay_tokens", 0)
        }
        others = (manager for group, manager in enumerate(group_managers) if group not in self._managers)
        totals.unwatched = sorted({type(manager).__name__ for manager in others})
        self._executor, self._totals = executor, totals
        self._random = random.Random(0)
        self._hit_tokens: dict[str, int] = {}
        self._watched: OrderedDict[int, _Watched] = OrderedDict()  # least recently reused first
        self._fresh: dict[int, None] = {}  # blocks that await their first checksum
        self._round: list[int] = []  # blocks that this round has yet to compare, most recently reused last

    def note_hit(self, hit: tuple[Any, ...], request: Any, *_: Any, **__: Any) -> None:
        self._hit_tokens[request.request_id] = hit[1]

    def forget(self, blocks: list[Any], *_: Any, **__: Any) -> None:
        for block in blocks:
            self._drop(block.block_id)

    def sample(self, request: Any, *_: Any, **__: Any) -> None:
        """Start watching some of the blocks that a finishing request took from the cache."""
        hit_tokens = self._hit_tokens.pop(request.request_id, 0)
        if not request.num_output_tokens:
            return
        for group, manager in self._managers.items():
            reused = manager.req_to_blocks.get(request.request_id, [])[: hit_tokens // manager.block_size]
            # A window's blocks are at the end, after placeholders for those that slid out.
            if reused and reused[0].block_hash is None:
                reused = [block for block in reused if block.block_hash is not None]
            for block in self._random.sample(reused, min(len(reused), BLOCKS_PER_REQUEST)):
                if block.block_id in self._watched:
                    self._watched.move_to_end(block.block_id)
                elif block.block_hash is not None:
                    self._watched[block.block_id] = _Watched(
                        block, block.block_hash, group, manager.block_size
                    )
                    self._fresh[block.block_id] = None
        while len(self._watched) > MAX_WATCHED_BLOCKS:
            self._drop(next(iter(self._watched)))

    def check(self) -> bool:
        """Checksum the next blocks on every worker. False if there were none."""
        by_group: dict[int, list[_Watched]] = defaultdict(list)
        for watched in self._next_blocks():
            by_group[watched.group].append(watched)
        if not by_group:
            return False
        block_ids = {group: [each.block.block_id for each in blocks] for group, blocks in by_group.items()}
        replies: list[Checksums | str] = self._executor.collective_rpc(RPC_NAME, args=(block_ids,))
        for group, blocks in by_group.items():
            layers, columns = [], []
            for rank, reply in enumerate(replies):
                if isinstance(reply, str):
                    raise RuntimeError(f"worker {rank} could not read its KV cache: {reply}")
                for name, (is_draft, sums) in reply[group].items():
                    layers.append((rank, name, is_draft))
                    columns.append(sums)
            for watched, checksums in zip(blocks, zip(*columns, strict=True), strict=False):
                self._compare(watched, array("q", checksums), layers)
        return True

    def _next_blocks(self) -> list[_Watched]:
        """New blocks get half of a check, so that comparing goes on however fast they come."""
        chosen: dict[int, _Watched] = {}
        tokens = 0
        self._round = self._round or [block_id for block_id in self._watched if block_id not in self._fresh]
        while tokens < TOKENS_PER_CHECK and (self._fresh or self._round):
            if self._fresh and (not self._round or self._random.random() < 0.5):
                block_id, _ = self._fresh.popitem()
            else:
                block_id = self._round.pop()
            watched = self._watched.get(block_id)
            if watched is None or watched.block.block_hash != watched.block_hash:  # evicted, or a cache reset
                self._drop(block_id)
                continue
            chosen[block_id] = watched
            tokens += watched.block_tokens
        return list(chosen.values())

    def _compare(
        self, watched: _Watched, checksums: "array[int]", layers: list[tuple[int, str, bool]]
    ) -> None:
        before, watched.checksums = watched.checksums, checksums
        if before is None:
            self._totals.watched_blocks += 1
            return
        self._totals.comparisons += 1
        if before == checksums:
            return
        self._totals.damaged_blocks += not watched.damaged_layers
        for old, new, (rank, name, is_draft) in zip(before, checksums, layers, strict=True):
            if old == new:
                continue
            damage = self._totals.layers.setdefault(name, LayerDamage(is_draft))
            damage.ranks = sorted({*damage.ranks, rank})
            if name not in watched.damaged_layers:
                watched.damaged_layers |= {name}
                damage.blocks += 1
                if damage.blocks.bit_count() == 1:  # at 1, 2, 4, ...: a bad day must not flood the log
                    kind = "draft" if is_draft else "target"
                    logger.warning(
                        "alh: %d cached blocks were overwritten in %s layer %s", damage.blocks, kind, name
                    )

    def _drop(self, block_id: int) -> None:
        self._watched.pop(block_id, None)
        self._fresh.pop(block_id, None)
