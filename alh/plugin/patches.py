"""The four fixes. Each function wraps vLLM's classes in this process, or raises `MissingHookError`.

`releases.py` says which releases each is for, and docs/plugin.md describes the bugs.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from .hooks import KV_CACHE_MANAGER, SCHEDULER, Hook, logger
from .releases import EAGLE_RETENTION, HYBRID_EAGLE, LOOKAHEAD, PREEMPT_DRAFTS, Bug

Method = Callable[..., Any]


def reserve_lookahead() -> None:
    """The drafter runs in a request's first step too, so it needs its slots in that step."""
    scheduler_init = Hook(SCHEDULER, "__init__")
    allocate = Hook(KV_CACHE_MANAGER, "allocate_slots", "num_lookahead_tokens", "delay_cache_blocks")

    def tell_manager(scheduler: Any, _: None) -> None:
        scheduler.kv_cache_manager.alh_lookahead_tokens = scheduler.num_lookahead_tokens

    def allocate_with_lookahead(original: Method, manager: Any, *args: Any, **options: Any) -> Any:
        # An asynchronous KV load runs no drafter, and its blocks must match the sender's one for one.
        if "num_lookahead_tokens" in options and not options.get("delay_cache_blocks"):
            needed = getattr(manager, "alh_lookahead_tokens", 0)
            options["num_lookahead_tokens"] = max(options["num_lookahead_tokens"], needed)
        return original(manager, *args, **options)

    scheduler_init.after(tell_manager)
    allocate.around(allocate_with_lookahead)


def drop_one_block_for_all_groups() -> None:
    """EAGLE gives up the last block of a hit once, not once in each group and each pass over the groups."""

    def look_up(original: Method, coordinator: Any, block_hashes: Any, max_cache_hit_length: int) -> Any:
        if not coordinator.use_eagle:
            return original(coordinator, block_hashes, max_cache_hit_length)
        plain = copy.copy(coordinator)
        plain.use_eagle = False
        # Only the first group (full attention, if there is any) says how far the tokens match. A Mamba
        # group keeps its state a block short of that already, and would lose it to a second drop.
        plain.attention_groups = coordinator.attention_groups[:1]
        _, matched_tokens = original(plain, block_hashes, max_cache_hit_length)
        block_size = plain.attention_groups[0][0].block_size
        plain.attention_groups = coordinator.attention_groups
        return original(plain, block_hashes, max(matched_tokens - block_size, 0))

    hybrid = "vllm.v1.core.kv_cache_coordinator.HybridKVCacheCoordinator"
    Hook(hybrid, "verify_and_split_kv_cache_groups")  # it sets `attention_groups`
    Hook(hybrid, "find_longest_cache_hit", "block_hashes", "max_cache_hit_length").around(look_up)


def keep_drafts_current() -> None:
    """A preempted request loses its drafts, and one that rejoins the batch gets those scheduled for it."""
    preempt = Hook(SCHEDULER, "_preempt_request", "request")
    update_states = Hook(
        "vllm.v1.worker.gpu_model_runner.GPUModelRunner", "_update_states", "scheduler_output"
    )

    def preempt_without_drafts(
        original: Method, scheduler: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        request.spec_token_ids = []
        return original(scheduler, request, *args, **kwargs)

    def update_with_drafts(original: Method, runner: Any, scheduler_output: Any) -> Any:
        result = original(runner, scheduler_output)
        batch = runner.input_batch
        for request_id, drafts in scheduler_output.scheduled_spec_decode_tokens.items():
            row = batch.req_id_to_index[request_id]
            if batch.spec_token_ids[row]:
                continue  # it stayed in the batch, and vLLM copied them
            start = batch.num_tokens_no_spec[row]
            # Async scheduling's placeholder, -1, is never filled in for this row, and is no valid token.
            batch.token_ids_cpu[row, start : start + len(drafts)] = [max(token, 0) for token in drafts]
            batch.num_tokens[row] = start + len(drafts)
            batch.spec_token_ids[row].extend(drafts)
            if runner.use_async_scheduling:
                runner.requests[request_id].prev_num_draft_len = len(drafts)
        return result

    preempt.around(preempt_without_drafts)
    update_states.around(update_with_drafts)


def retain_densely() -> None:
    """Retention 0 keeps one state, a block past the one that EAGLE asks for. Dense retention keeps both."""

    def switch_to_dense(coordinator: Any, _: None) -> None:
        if coordinator.eagle_group_ids and coordinator.retention_interval == 0:
            coordinator.retention_interval = None
            logger.info("alh: prefix-cache retention is dense instead of 0, since EAGLE is on")

    Hook(
        "vllm.v1.core.single_type_kv_cache_manager.SingleTypeKVCacheManager",
        "cache_blocks",
        "retention_interval",
    )
    Hook("vllm.v1.core.kv_cache_coordinator.KVCacheCoordinator", "__init__", "use_eagle").after(
        switch_to_dense
    )


FIXES: Mapping[Bug, Callable[[], None]] = {
    LOOKAHEAD: reserve_lookahead,
    HYBRID_EAGLE: drop_one_block_for_all_groups,
    PREEMPT_DRAFTS: keep_drafts_current,
    EAGLE_RETENTION: retain_densely,
}
