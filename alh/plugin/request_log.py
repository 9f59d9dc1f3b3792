"""Writes a row for each request that the scheduler finishes, with exact speculation counts and no text."""

import time
from dataclasses import dataclass
from typing import Any

from .hooks import SCHEDULER, Fuse, Hook
from .log_file import LogFile
from .prompt_types import OTHER, PromptTypes, SeenPrefixes, is_traffic, named_type


def prepare() -> None:
    Hook(SCHEDULER, "update_from_output", "scheduler_output", "model_runner_output")
    Hook(SCHEDULER, "_free_request", "request")


def attach(scheduler: Any, file: LogFile, engine_started_at: float, fuse: Fuse) -> None:
    log = RequestLog(scheduler, file, engine_started_at)
    # Before, because the scheduler cuts the last step's tokens down to `max_tokens` in place.
    fuse.before(scheduler, "update_from_output", log.count_step)
    fuse.before(scheduler, "_free_request", log.finish)


@dataclass(slots=True)
class _Tally:
    prompt_type: str | None  # None: not traffic, so not logged
    cached_tokens: int | None = None
    cacheable_tokens: int | None = None
    first_token_at: float | None = None
    spec_steps: int = 0
    accepted_tokens: int = 0


class RequestLog:
    def __init__(self, scheduler: Any, file: LogFile, engine_started_at: float) -> None:
        self._requests = scheduler.requests
        self._speculating = scheduler.vllm_config.speculative_config is not None
        pool = scheduler.kv_cache_manager.block_pool
        self._block_tokens: int = getattr(pool, "hash_block_size", scheduler.cache_config.block_size)
        self._file, self._engine_started_at = file, engine_started_at
        self._seen = SeenPrefixes()
        self._types = PromptTypes(self._block_tokens)
        self._tallies: dict[str, _Tally] = {}

    def count_step(self, scheduler_output: Any, model_runner_output: Any) -> None:
        tallies, drafted = self._tallies, scheduler_output.scheduled_spec_decode_tokens
        for new in scheduler_output.scheduled_new_reqs:
            request = self._requests.get(new.req_id)
            # Some model runners list a request as new again after a preemption.
            if request is not None and not request.is_finished() and new.req_id not in tallies:
                tallies[new.req_id] = self._begin(request, new.num_computed_tokens)
        now = time.time()
        for request_id, sampled in zip(
            model_runner_output.req_ids, model_runner_output.sampled_token_ids or (), strict=False
        ):
            if (count := len(sampled)) and (tally := tallies.get(request_id)):
                if request_id in drafted:
                    tally.spec_steps += 1
                    tally.accepted_tokens += count - 1
                if tally.first_token_at is None:
                    tally.first_token_at = now

    def finish(self, request: Any, *_: Any, **__: Any) -> None:
        tally = self._tallies.pop(request.request_id, None)
        if tally is None:  # it never ran
            tally = _Tally(self._type_of(request, 0))
        elif request.num_computed_tokens >= request.num_prompt_tokens:
            # A later turn of the conversation can hit the output too.
            self._seen.add(request.block_hashes[: (request.num_tokens - 1) // self._block_tokens])
        if tally.prompt_type is None:
            return
        sent_at, first_token_at = request.arrival_time, tally.first_token_at
        # An abort is no error: it is also how a request ends at a stop string.
        failed = request.status.name == "FINISHED_ERROR"
        self._file.write(
            {
                "timestamp": round(sent_at, 4),
                "prompt_type": tally.prompt_type,
                "prompt_tokens": request.num_prompt_tokens,
                "cached_tokens": tally.cached_tokens,
                "cacheable_tokens": tally.cacheable_tokens,
                "output_tokens": request.num_output_tokens,
                "spec_steps": tally.spec_steps if self._speculating else None,
                "accepted_tokens": tally.accepted_tokens if self._speculating else None,
                "ttft_s": None if first_token_at is None else _elapsed_s(sent_at, first_token_at),
                "latency_s": _elapsed_s(sent_at, time.time()),
                "engine_started_at": self._engine_started_at,
                "error": "the engine failed the request" if failed else None,
            }
        )

    def _begin(self, request: Any, cached_tokens: int) -> _Tally:
        # The last token is always computed, so a block that ends with it can't be a hit.
        reusable_blocks = (request.num_prompt_tokens - 1) // self._block_tokens
        shared_blocks = min(self._seen.add(request.block_hashes), reusable_blocks)
        transfer = getattr(request, "kv_transfer_params", None) or {}
        if "do_remote_prefill" in transfer and not transfer.get("do_remote_decode"):
            # A decode node is sent the whole prompt's KV. Only the prefill node knows what hit, and may say.
            hit = transfer.get("remote_prefill_cached_tokens")
            return _Tally(self._type_of(request, shared_blocks), hit if isinstance(hit, int) else None)
        cacheable_tokens = None
        if request.block_hashes and not getattr(request, "skip_reading_prefix_cache", False):
            cacheable_tokens = max(shared_blocks * self._block_tokens, cached_tokens)
        return _Tally(self._type_of(request, shared_blocks), cached_tokens, cacheable_tokens)

    def _type_of(self, request: Any, shared_blocks: int) -> str | None:
        if not is_traffic(request.request_id):
            return None
        if name := named_type(request.request_id):
            return self._types.by_name(name)
        if request.prompt_token_ids is None:  # embeddings
            return OTHER
        return self._types.by_prefix(request.block_hashes, shared_blocks, request.prompt_token_ids)


def _elapsed_s(start: float, end: float) -> float:
    """Never negative, though the two clocks may be on different machines."""
    return round(max(end - start, 0.0), 4)
