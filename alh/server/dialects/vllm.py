"""vLLM, and the embedded engine, which speaks as it does. Its routes and flags are the defaults of `Dialect`."""

from collections.abc import Mapping
from typing import ClassVar

import msgspec

from alh.server.chunks import ChunkPart, Count
from alh.server.dialects.dialect import Dialect, ReportedCounts


class _Speculation(ChunkPart):
    num_spec_steps: Count
    num_accepted_draft_tokens: Count
    num_draft_tokens: Count | None = None
    acceptance_histogram: tuple[Count, ...] | None = None
    per_step_accepted: tuple[Count, ...] | None = None  # where the flag says `detailed`


class _Metrics(ChunkPart):
    speculative_decoding: _Speculation | None = None


class _VllmChunk(ChunkPart):
    metrics: _Metrics | None = None


class Vllm(Dialect):
    owner = metric_prefix = "vllm"
    metrics: ClassVar = {
        "spec_steps": ("spec_decode_num_drafts_total",),
        "draft_tokens": ("spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
        "cache_queried_tokens": ("prefix_cache_queries_total", "gpu_prefix_cache_queries_total"),
        "cache_hit_tokens": ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total"),
        "external_hit_tokens": ("external_prefix_cache_hits_total",),
        "prompt_tokens": ("prompt_tokens_total",),
        "output_tokens": ("generation_tokens_total",),
        "finished_requests": ("request_success_total",),
        "failed_requests": ("=failed",),
        "preemptions": ("num_preemptions_total",),
        "ttft_sum_s": ("time_to_first_token_seconds_sum",),
        "ttft_count": ("time_to_first_token_seconds_count",),
        "tpot_sum_s": ("request_time_per_output_token_seconds_sum", "time_per_output_token_seconds_sum"),
        "tpot_count": ("request_time_per_output_token_seconds_count", "time_per_output_token_seconds_count"),
        "running": ("num_requests_running",),
        "waiting": ("num_requests_waiting",),
        "kv_cache_usage": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    }
    always_exports_drafts = False
    counts_marker = b'"metrics"'

    def tally(self, metric: str, labels: Mapping[str, str], value: float) -> Mapping[str, float]:
        if metric != "request_success_total":
            return {}
        return {"=failed": value if labels.get("finished_reason") == "error" else 0}

    def read_counts(self, event: bytes, reported: ReportedCounts) -> None:
        metrics = msgspec.json.decode(event, type=_VllmChunk).metrics
        if metrics and (own := metrics.speculative_decoding):
            reported.add_counts(
                own.num_spec_steps,
                own.num_accepted_draft_tokens,
                own.acceptance_histogram,
                own.per_step_accepted,
                own.num_draft_tokens,
            )
