"""llama.cpp's server, whose `timings` hold counts whenever there was a draft."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from alh.server.chunks import MAX_COUNT, ChunkPart, Count
from alh.server.dialects.dialect import Dialect, ReportedCounts


class _Timings(ChunkPart):
    cache_n: int | None = None  # -1 until it is known
    predicted_n: int | None = None
    draft_n: Count | None = None
    draft_n_accepted: Count | None = None


class _LlamaCppChunk(ChunkPart):
    timings: _Timings | None = None


class LlamaCpp(Dialect):
    owner = metric_prefix = "llamacpp"
    # It promises keep-alive and then hangs up after a stream, which the next request would race.
    keeps_connections = False
    metrics: ClassVar = {
        "spec_steps": ("spec_decode_num_drafts_total",),
        "draft_tokens": ("spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
        "cache_queried_tokens": ("=queried",),
        "cache_hit_tokens": ("prompt_tokens_cached_total",),
        "prompt_tokens": ("=queried", "prompt_tokens_total"),
        # Decode calls stand in for tokens, whose counter waits for the end of a request: a long answer is no stall.
        "output_tokens": ("n_decode_total", "tokens_predicted_total"),
        "tpot_sum_s": ("tokens_predicted_seconds_total",),
        "tpot_count": ("tokens_predicted_total",),
        "running": ("requests_processing",),
        "waiting": ("requests_deferred",),
    }
    counts_marker = b'"timings"'

    metrics_advice = "start llama-server with --metrics"
    cached_tokens_advice = "use a build of llama.cpp whose `timings` have `cache_n`"
    counts_advice = "use a build of llama.cpp whose `timings` have `draft_n`"
    reset_advice = "llama.cpp has no route for it, so restart it"
    sequences_flag = "--parallel"

    def reset_route(self, has_external_tier: bool, requeues: bool = True) -> str | None:
        return None

    def context_tokens(self, card: Mapping[str, Any]) -> int | None:
        match card:
            case {"meta": {"n_ctx": int(slot_tokens)}} if slot_tokens > 0:
                return slot_tokens
        return None

    def derive(self, totals: Mapping[str, float]) -> Mapping[str, float]:
        if not {"prompt_tokens_cached_total", "prompt_tokens_total"} <= totals.keys():
            return {}
        # Its prompt counter leaves out what was cached.
        return {"=queried": totals["prompt_tokens_total"] + totals["prompt_tokens_cached_total"]}

    def read_counts(self, event: bytes, reported: ReportedCounts) -> None:
        if not (timings := msgspec.json.decode(event, type=_LlamaCppChunk).timings):
            return
        reported.counts_drafts = True
        if (
            reported.cached_tokens is None
            and timings.cache_n is not None
            and 0 <= timings.cache_n <= MAX_COUNT
        ):
            reported.cached_tokens = timings.cache_n
        tokens, accepted = timings.predicted_n or 0, timings.draft_n_accepted
        if timings.draft_n and accepted is not None and accepted < tokens <= MAX_COUNT:
            # It counts no steps, but each token that was not an accepted draft took one.
            reported.add_counts(tokens - accepted, accepted, None)
