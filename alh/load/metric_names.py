"""What vLLM, SGLang, TensorRT-LLM and llama.cpp call each field of a `Scrape`. A missing metric stays unknown."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from alh.records import Scrape

# Names that start with "=" are worked out below from those that the engine exports.
# Where a field has several, the newest comes first: some releases export an old and a new one together.
_VLLM = {
    "spec_steps": ("spec_decode_num_drafts_total",),
    "draft_tokens": ("spec_decode_num_draft_tokens_total",),
    "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
    "cache_queried_tokens": ("prefix_cache_queries_total", "gpu_prefix_cache_queries_total"),
    "cache_hit_tokens": ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total"),
    "prompt_tokens": ("prompt_tokens_total",),
    "output_tokens": ("generation_tokens_total",),
    "finished_requests": ("request_success_total",),
    "preemptions": ("num_preemptions_total",),
    "ttft_sum_s": ("time_to_first_token_seconds_sum",),
    "ttft_count": ("time_to_first_token_seconds_count",),
    "tpot_sum_s": ("request_time_per_output_token_seconds_sum", "time_per_output_token_seconds_sum"),
    "tpot_count": ("request_time_per_output_token_seconds_count", "time_per_output_token_seconds_count"),
    "running": ("num_requests_running",),
    "waiting": ("num_requests_waiting",),
    "kv_cache_usage": ("kv_cache_usage_perc", "gpu_cache_usage_perc"),
}
_SGLANG = {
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
# Its queue is not read: these counters wait for the end of a request, so a long answer would pass for a stall.
_TENSORRT_LLM = {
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
_LLAMA_CPP = {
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
_SERVERS: Mapping[str, Mapping[str, tuple[str, ...]]] = MappingProxyType(
    {"vllm": _VLLM, "sglang": _SGLANG, "trtllm": _TENSORRT_LLM, "llamacpp": _LLAMA_CPP}
)
_PROCESS: Mapping[str, str] = MappingProxyType(
    {"memory_bytes": "process_resident_memory_bytes", "engine_started_at": "process_start_time_seconds"}
)
_PREFIXED = re.compile(rf"(?:ray_)?({'|'.join(_SERVERS)})[:_](.*)")


def _pattern(server: str) -> str:
    names = {name for names in _SERVERS[server].values() for name in names if not name.startswith("=")}
    return f"{server}[:_](?:{'|'.join(sorted(names))})"


# Regular expressions that Python and PromQL read alike. Ray and OpenTelemetry turn the colon into "_".
ENGINE_NAMES = f"(?:ray_)?(?:{'|'.join(map(_pattern, _SERVERS))})"
PROCESS_NAMES = "|".join(_PROCESS.values())


class ReplicaSamples:
    """One replica's samples at one moment, summed over every label but `engine`. Of shares, the highest counts."""

    def __init__(self) -> None:
        self._engines: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._process: dict[str, float | None] = {}

    def add(self, name: str, labels: Mapping[str, str], value: float) -> None:
        if not (match := _PREFIXED.match(name)):
            self._process[name] = _known(value)
            return
        server, metric = match.groups()
        values = self._engines[labels.get("engine", ""), server]
        is_share = metric in _SERVERS[server].get("kv_cache_usage", ())
        # A NaN spoils the sum on purpose: the sum of the others would look like a counter that was reset.
        values[metric] = max(value, values[metric]) if is_share else values[metric] + value
        if metric == "spec_decode_drafted_tokens_total" and labels.get("token_position") == "0":
            values["=first_drafts"] += value  # every verify step has one

    def scrapes(self, observed_at: float, source: str = "") -> list[Scrape]:
        process: dict[str, Any] = {field: self._process.get(name) for field, name in _PROCESS.items()}
        return [
            Scrape(
                observed_at=observed_at, source=source, engine=engine, **process, **_fields(server, values)
            )
            for (engine, server), values in sorted(self._engines.items())
        ]


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _fields(server: str, exported: Mapping[str, float]) -> dict[str, Any]:
    values = dict(exported)
    if {"spec_verify_calls_total", "generation_tokens_total"} <= values.keys():
        # SGLang counts no accepted drafts. Its own acceptance length is output tokens over verify calls.
        values["=accepted"] = values["generation_tokens_total"] - values["spec_verify_calls_total"]
    if {"prompt_tokens_cached_total", "prompt_tokens_total"} <= values.keys():
        # llama.cpp's prompt counter leaves out what was cached.
        values["=queried"] = values["prompt_tokens_total"] + values["prompt_tokens_cached_total"]
    return {
        field: next((_known(values[name]) for name in names if name in values), None)
        for field, names in _SERVERS[server].items()
    }
