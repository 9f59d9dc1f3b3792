"""TensorRT-LLM, which puts a request's counts in the choice."""

from collections.abc import Mapping
from typing import ClassVar

import msgspec

from alh.server.chunks import ChunkPart, Count
from alh.server.dialects.dialect import Dialect, ReportedCounts


class _Speculation(ChunkPart):
    num_spec_steps: Count | None = None
    total_accepted_draft_tokens: Count | None = None
    acceptance_histogram: tuple[Count, ...] | None = None


class _Choice(ChunkPart):
    speculative_decoding: _Speculation | None = None
    avg_decoded_tokens_per_iter: float | None = None


class _TensorRtChunk(ChunkPart):
    choices: list[_Choice] | None = None


class TensorRtLlm(Dialect):
    owner = "tensorrt_llm"
    # Its /metrics is a queue of statistics, which a reader takes from everyone else.
    metrics_route = "/prometheus/metrics"
    metric_prefix = "trtllm"
    # Its queue is not read: these counters wait for the end of a request, so a long answer would pass for a stall.
    metrics: ClassVar = {
        "spec_steps": ("=first_drafts",),
        "draft_tokens": ("spec_decode_drafted_tokens_total",),
        "accepted_tokens": ("spec_decode_accepted_tokens_total",),
        "cache_queried_tokens": ("prompt_tokens_total",),
        "cache_hit_tokens": ("prompt_cached_tokens_total",),
        "prompt_tokens": ("prompt_tokens_total",),
        "output_tokens": ("generation_tokens_total",),
        "finished_requests": ("request_success_total",),
        "ttft_sum_s": ("time_to_first_token_seconds_sum",),
        "ttft_count": ("time_to_first_token_seconds_count",),
        "tpot_sum_s": ("time_per_output_token_seconds_sum",),
        "tpot_count": ("time_per_output_token_seconds_count",),
        "kv_cache_usage": ("kv_cache_utilization",),
    }
    counts_marker = b"_decod"  # in the names of both its fields

    metrics_advice = "set `return_perf_metrics: true` in TensorRT-LLM's options"
    cached_tokens_advice = "use a release of TensorRT-LLM that gives `prompt_tokens_details`"
    counts_advice = "set `per_request_spec_decode_stats` in TensorRT-LLM's options"
    reset_advice = "this release of TensorRT-LLM has no such route, so restart it"
    sequences_flag = "--max_batch_size"

    def tally(self, metric: str, labels: Mapping[str, str], value: float) -> Mapping[str, float]:
        is_first = metric == "spec_decode_drafted_tokens_total" and labels.get("token_position") == "0"
        return {"=first_drafts": value} if is_first else {}  # every verify step has one

    def read_counts(self, event: bytes, reported: ReportedCounts) -> None:
        if not (choices := msgspec.json.decode(event, type=_TensorRtChunk).choices):
            return
        if average := choices[0].avg_decoded_tokens_per_iter:
            reported.tokens_per_step, reported.counts_drafts = average, True
        if own := choices[0].speculative_decoding:
            reported.add_counts(own.num_spec_steps, own.total_accepted_draft_tokens, own.acceptance_histogram)
