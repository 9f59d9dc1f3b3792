"""SGLang, which gives a request's counts only when it is asked."""

from collections.abc import Mapping
from typing import ClassVar

import msgspec

from alh.server.chunks import ChunkPart, Count
from alh.server.dialects.dialect import Dialect, ReportedCounts


class _Details(ChunkPart):
    spec_verify_ct: Count | None = None
    spec_num_correct_drafts: Count | None = None
    spec_correct_drafts_histogram: tuple[Count, ...] | None = None


class _Extension(ChunkPart):
    spec_tokens_details: _Details | list[_Details] | None = None


class _SglangChunk(ChunkPart):
    sglext: _Extension | None = None


class Sglang(Dialect):
    owner = metric_prefix = "sglang"
    metrics: ClassVar = {
        "spec_steps": ("spec_verify_calls_total",),
        "accepted_tokens": ("=accepted",),
        "cache_queried_tokens": ("prompt_tokens_total",),
        "cache_hit_tokens": ("cached_tokens_total",),
        "prompt_tokens": ("prompt_tokens_total",),
        # Its token counter waits for the end of a request, and a long answer is no stall. The histogram does not wait.
        "output_tokens": ("inter_token_latency_seconds_count", "generation_tokens_total"),
        "finished_requests": ("num_requests_total",),
        "preemptions": ("num_retracted_requests_total",),
        "ttft_sum_s": ("time_to_first_token_seconds_sum",),
        "ttft_count": ("time_to_first_token_seconds_count",),
        "tpot_sum_s": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
        "tpot_count": ("inter_token_latency_seconds_count", "time_per_output_token_seconds_count"),
        "running": ("num_running_reqs",),
        "waiting": ("num_queue_reqs",),
        "kv_cache_usage": ("token_usage",),
    }
    rank_label = "dp_rank"
    counts_by_rank = False  # only its schedulers' gauges have that label
    cache_size_metric = "max_total_num_tokens"
    counts_request: ClassVar = {"return_spec_tokens_details": True}
    counts_marker = b'"sglext"'

    metrics_advice = "start SGLang with --enable-metrics"
    reset_advice = "a router may not pass on SGLang's /flush_cache"
    cached_tokens_advice = "start SGLang with --enable-cache-report"
    counts_advice = "use a release of SGLang that takes `return_spec_tokens_details`"
    sequences_flag = "--max-running-requests"

    def reset_route(self, has_external_tier: bool, requeues: bool = True) -> str | None:
        return "/flush_cache?timeout=30"  # it requeues nothing, and waits so long for an idle moment

    def reset_is_refused(self, status: int, body: bytes) -> bool:
        return status == 400

    def derive(self, totals: Mapping[str, float]) -> Mapping[str, float]:
        derived = {}
        if {"spec_verify_calls_total", "generation_tokens_total"} <= totals.keys():
            # It counts no accepted drafts. Its own acceptance length is output tokens over verify calls.
            derived["=accepted"] = totals["generation_tokens_total"] - totals["spec_verify_calls_total"]
        if "prompt_tokens_total" in totals and "cached_tokens_total" not in totals:
            derived["cached_tokens_total"] = 0.0  # it has no series until the first hit
        return derived

    def read_counts(self, event: bytes, reported: ReportedCounts) -> None:
        extension = msgspec.json.decode(event, type=_SglangChunk).sglext
        if extension and (details := extension.spec_tokens_details):
            own = details[0] if isinstance(details, list) else details
            reported.add_counts(
                own.spec_verify_ct, own.spec_num_correct_drafts, own.spec_correct_drafts_histogram
            )
