"""Reads vLLM's `/metrics` into a `Scrape` for each engine. A missing metric stays unknown."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from alh.load.clock import Clock
from alh.load.endpoint import Endpoint, describe_failure, read_at_most
from alh.records import Scrape

MAX_BYTES = 32 * 1024 * 1024
_TIMEOUT_S = 10

# Each field's metric names, newest first: some releases export an old and a new name together.
_ENGINE_METRICS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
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
)
_PROCESS_METRICS: Mapping[str, str] = MappingProxyType(
    {"memory_bytes": "process_resident_memory_bytes", "engine_started_at": "process_start_time_seconds"}
)
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_CACHE_CONFIG = "cache_config_info"
_PREFIX = "(?:vllm[:_]|ray_vllm[:_])"
_ENGINE_NAMES = "|".join(
    [*(n for names in _ENGINE_METRICS.values() for n in names), _BY_POSITION, _CACHE_CONFIG]
)
# Histogram buckets are most of the text, and parsing them would hold up requests that are due.
_WANTED_LINE = re.compile(
    rf"^(?:{_PREFIX}(?:{_ENGINE_NAMES})|{'|'.join(_PROCESS_METRICS.values())})[{{ ].*", re.M
)


@dataclass(frozen=True)
class Reading:
    scrapes: list[Scrape]
    cache_config: dict[str, str] = field(default_factory=dict)
    draft_tokens: int | None = None


def parse_metrics(text: str, observed_at: float) -> Reading:
    engines: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    process: dict[str, float] = {}
    cache_config: dict[str, str] = {}
    positions = set()
    for family in text_string_to_metric_families("\n".join(_WANTED_LINE.findall(text))):
        for sample in family.samples:
            name = re.sub(f"^{_PREFIX}", "", sample.name)
            if name == _CACHE_CONFIG:
                cache_config = dict(sample.labels)
            elif name == _BY_POSITION:
                positions.add(sample.labels.get("position"))
            elif not math.isfinite(sample.value):
                continue
            elif name == sample.name:
                process[name] = sample.value
            else:
                engines[sample.labels.get("engine", "")][name] += sample.value

    def scrape(engine: str, values: Mapping[str, float]) -> Scrape:
        fields: dict[str, Any] = {key: process.get(name) for key, name in _PROCESS_METRICS.items()}
        for key, names in _ENGINE_METRICS.items():
            fields[key] = next((values[name] for name in names if name in values), None)
        return Scrape(observed_at=observed_at, engine=engine, **fields)

    scrapes = [scrape(engine, values) for engine, values in sorted(engines.items())]
    unknown = Scrape(observed_at=observed_at, error="it has none of vLLM's metrics")
    return Reading(scrapes or [unknown], cache_config, len(positions) or None)


async def read_metrics(session: aiohttp.ClientSession, endpoint: Endpoint, clock: Clock) -> Reading:
    """Never raises: a failed scrape is a record too."""
    url = endpoint.metrics_url
    try:
        async with session.get(
            url, headers=endpoint.headers_for(url), timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S)
        ) as response:
            body = await read_at_most(response, MAX_BYTES)
        if response.status != 200:
            problem = f"HTTP {response.status}"
        elif len(body) == MAX_BYTES:
            problem = f"it is larger than the limit of {MAX_BYTES // 2**20} MiB"
        else:
            return parse_metrics(body.decode(errors="replace"), clock.now())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        problem = describe_failure(error)
    return Reading([Scrape(observed_at=clock.now(), error=endpoint.printable(problem))])
