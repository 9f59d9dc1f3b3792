"""What vLLM, SGLang, TensorRT-LLM and llama.cpp call each field of a `Scrape`. A missing metric stays unknown."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from alh.model.records import Scrape

# Names that start with "=" are worked out below from those that the engine exports.
# Where a field has several, the newest comes first: some releases export an old and a new one together.
_VLLM = {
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
_HTTP_RESPONSES = "http_requests_total"
# vLLM's routes that reach the engine. A count of health checks or of /tokenize would dilute their failures.
_INFERENCE_ROUTE = re.compile(
    r".*/(?:completions(?:/batch)?|chat|responses|messages|generate|invocations|transcriptions|translations"
    r"|embeddings|embed|pooling|classify|score|generative_scoring|rerank)"
)
_DRAFT_FIELDS = ("spec_steps", "draft_tokens", "accepted_tokens")
_PREFIXED = re.compile(rf"(?:ray_)?({'|'.join(_SERVERS)})[:_](.*)")


def _pattern(server: str) -> str:
    names = {name for names in _SERVERS[server].values() for name in names if not name.startswith("=")}
    return f"{server}[:_](?:{'|'.join(sorted(names))})"


# Regular expressions that Python and PromQL read alike. Ray and OpenTelemetry turn the colon into "_".
ENGINE_NAMES = f"(?:ray_)?(?:{'|'.join(map(_pattern, _SERVERS))})"
PROCESS_NAMES = "|".join((*_PROCESS.values(), _HTTP_RESPONSES))


class ReplicaSamples:
    """One replica's samples at one moment, summed over every label but `engine`. Of shares, the highest counts."""

    def __init__(self) -> None:
        self._engines: defaultdict[tuple[str, str], defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._process: dict[str, float | None] = {}
        self._http: defaultdict[str, float] = defaultdict(float)

    def add(self, name: str, labels: Mapping[str, str], value: float) -> None:
        if name == _HTTP_RESPONSES:
            if _INFERENCE_ROUTE.fullmatch(labels.get("handler", "")):
                self._http["http_responses"] += value
                # A status has no series until it is first given.
                self._http["http_server_errors"] += value if labels.get("status", "")[:1] == "5" else 0
            return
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
        if metric == "request_success_total":
            values["=failed"] += value if labels.get("finished_reason") == "error" else 0

    def scrapes(self, observed_at: float, source: str = "") -> list[Scrape]:
        process: dict[str, Any] = {field: self._process.get(name) for field, name in _PROCESS.items()}
        scrapes = [
            Scrape(
                observed_at=observed_at, source=source, engine=engine, **process, **_fields(server, values)
            )
            for (engine, server), values in sorted(self._engines.items())
        ]
        http = {field: _known(value) for field, value in self._http.items()}
        return [*(replace(first, **http) for first in scrapes[:1]), *scrapes[1:]]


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
    if server == "sglang" and "prompt_tokens_total" in values:
        values.setdefault("cached_tokens_total", 0.0)  # it has no series until the first hit
    fields = {
        field: next((_known(values[name]) for name in names if name in values), None)
        for field, names in _SERVERS[server].items()
    }
    # Only vLLM exports its counters of drafts just when it is set to speculate. llama.cpp always does.
    if server != "vllm" and fields["spec_steps"] == 0:
        return fields | dict.fromkeys(_DRAFT_FIELDS)
    return fields
