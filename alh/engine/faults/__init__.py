"""Real bugs of vLLM, a file each. A fault replaces one of the engine's parts with a subclass.

Nothing outside this package knows whether one is on.
"""

from dataclasses import dataclass, replace

from alh.engine.cache.coordinator import Coordinator
from alh.engine.cache.manager import CacheManager
from alh.engine.cache.retention import Retention
from alh.engine.drafter import Drafter, DraftTables
from alh.engine.faults.eagle_drop_spiral import SpirallingCoordinator
from alh.engine.faults.fp64_sampler import LEAST_VOCABULARY, Fp64Sampler
from alh.engine.faults.nan_draft import NanDrafter
from alh.engine.faults.sparse_retention import SparseRetention
from alh.engine.faults.stale_drafts import DraftKeepingScheduler
from alh.engine.faults.stale_lookahead import NoFirstLookahead, PersistentTables
from alh.engine.options import Fault, Limits
from alh.engine.sampling.sampler import Sampler
from alh.engine.scheduler import Scheduler
from alh.errors import UsageError


@dataclass(frozen=True)
class Parts:
    scheduler: type[Scheduler] = Scheduler
    cache_manager: type[CacheManager] = CacheManager
    coordinator: type[Coordinator] = Coordinator
    retention: type[Retention] = Retention
    sampler: type[Sampler] = Sampler
    drafter: type[Drafter] = Drafter
    draft_tables: type[DraftTables] = DraftTables


def choose_parts(faults: frozenset[Fault], limits: Limits, hybrid: bool, vocabulary: int) -> Parts:
    parts = Parts()
    for fault in sorted(faults):
        # A fault that cannot act would pass for one that alh missed.
        if need := _unmet_need(fault, limits, hybrid, vocabulary):
            raise UsageError(f"--fault {fault} would do nothing: it needs {need}")
        match fault:
            case Fault.STALE_LOOKAHEAD:
                parts = replace(parts, cache_manager=NoFirstLookahead, draft_tables=PersistentTables)
            case Fault.EAGLE_DROP_SPIRAL:
                parts = replace(parts, coordinator=SpirallingCoordinator)
            case Fault.SPARSE_RETENTION:
                parts = replace(parts, retention=SparseRetention)
            case Fault.STALE_DRAFTS:
                parts = replace(parts, scheduler=DraftKeepingScheduler)
            case Fault.NAN_DRAFT:
                parts = replace(parts, drafter=NanDrafter)
            case Fault.FP64_SAMPLER:
                parts = replace(parts, sampler=Fp64Sampler)
    return parts


def _unmet_need(fault: Fault, limits: Limits, hybrid: bool, vocabulary: int) -> str | None:
    if fault is Fault.FP64_SAMPLER:
        return f"a vocabulary of {LEAST_VOCABULARY:,} or more" if vocabulary < LEAST_VOCABULARY else None
    if not limits.draft_tokens:
        return "a draft model and --draft-tokens above 0"
    if fault is Fault.STALE_LOOKAHEAD and limits.draft_tokens < 2:
        return "--draft-tokens of 2 or more"
    if fault in (Fault.EAGLE_DROP_SPIRAL, Fault.SPARSE_RETENTION) and not hybrid:
        return "a model with sliding-window or recurrent layers, such as canary-window"
    if fault is Fault.SPARSE_RETENTION and limits.retention_interval in (None, limits.block_size):
        return "a --prefix-cache-retention-interval that is not dense"
    return None
