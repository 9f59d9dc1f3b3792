"""The replicas' own counters under one set of names, whichever engine they run. A restart resets them."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from prometheus_client.core import Metric

from alh.alerts.alert import label_value
from alh.exporter.families import family
from alh.model.counters import MAX_ENGINES
from alh.model.records import Scrape

_Key = TypeVar("_Key")
Readings = list[tuple[tuple[str, str], Scrape]]  # by the labels `source` and `engine`

_FORGET_S = 3600.0
_FIELDS = {
    "spec_steps": ("alh_replica_spec_steps_total", "Verify steps."),
    "accepted_tokens": ("alh_replica_spec_accepted_tokens_total", "Accepted draft tokens."),
    "cache_queried_tokens": ("alh_replica_cache_queried_tokens_total", "Tokens looked up in the cache."),
    "cache_hit_tokens": ("alh_replica_cache_hit_tokens_total", "Tokens found in the prefix cache."),
    "external_hit_tokens": ("alh_replica_external_hit_tokens_total", "Tokens found in another cache tier."),
    "output_tokens": ("alh_replica_output_tokens_total", "Output tokens."),
    "preemptions": ("alh_replica_preemptions_total", "Preemptions."),
    "finished_requests": ("alh_replica_requests_total", "Requests that have finished."),
    "failed_requests": ("alh_replica_failed_requests_total", "Requests that the engine ended with an error."),
    "http_responses": ("alh_replica_http_responses_total", "Answers on the inference routes."),
    "http_server_errors": ("alh_replica_http_server_errors_total", "Those of them with a 5xx status."),
    "ttft_sum_s": ("alh_replica_first_token_seconds_total", "The sum of times to the first token."),
    "ttft_count": ("alh_replica_first_token_timings_total", "How many times are in that sum."),
    "tpot_sum_s": ("alh_replica_output_token_seconds_total", "The sum of times per output token."),
    "tpot_count": ("alh_replica_output_token_timings_total", "How many times are in that sum."),
    "running": ("alh_replica_running_requests", "Requests that are running."),
    "waiting": ("alh_replica_waiting_requests", "Requests in the queue."),
    "kv_cache_usage": ("alh_replica_kv_cache_usage_ratio", "The share of the KV cache in use."),
    "memory_bytes": ("alh_replica_memory_bytes", "Resident memory of the process that serves /metrics."),
    "pod_memory_bytes": ("alh_replica_pod_memory_bytes", "The working set of the replica's pod."),
}


class ReplicaMetrics:
    def __init__(self) -> None:
        self._engines: dict[tuple[str, str], Scrape] = {}  # the last that succeeded
        self._sources: dict[str, Scrape] = {}  # the last of any kind

    def add(self, scrapes: Sequence[Scrape]) -> None:
        if not scrapes:
            return
        for scrape in scrapes:
            source = label_value(scrape.source)
            self._sources.pop(source, None)
            self._sources[source] = scrape
            if not scrape.error:
                key = source, label_value(scrape.engine)
                self._engines.pop(key, None)
                self._engines[key] = scrape
        # Pods come and go. Both tables are in order of age.
        forget_before = scrapes[-1].observed_at - _FORGET_S
        _trim(self._sources, forget_before)
        _trim(self._engines, forget_before)

    def families(self) -> Iterator[Metric]:
        up = {source: not scrape.error for source, scrape in self._sources.items()}
        yield family(
            "alh_replica_up",
            "Whether the last reading of the replica's metrics succeeded.",
            ["source"],
            (([source], float(is_up)) for source, is_up in up.items()),
        )

    def current(self) -> Readings:
        up = {source for source, scrape in self._sources.items() if not scrape.error}
        return [(key, scrape) for key, scrape in self._engines.items() if key[0] in up]


def encode(run: str, readings: Readings) -> bytes:
    """Not by prometheus-client, which escapes every label again for each of a large fleet's 20,000 samples."""
    engines = [
        (f'{{engine="{_escaped(engine)}",run="{_escaped(run)}",source="{_escaped(source)}"}}', scrape)
        for (source, engine), scrape in readings
    ]
    lines = []
    for field, (name, text) in _FIELDS.items():
        samples = [
            f"{name}{labels} {float(value)!r}\n"
            for labels, scrape in engines
            if (value := getattr(scrape, field)) is not None and math.isfinite(value)
        ]
        if samples:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# HELP {name} {text}\n# TYPE {name} {kind}\n", *samples]
    return "".join(lines).encode()


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def _trim(table: dict[_Key, Scrape], forget_before: float) -> None:
    while table:
        key, oldest = next(iter(table.items()))
        if len(table) <= MAX_ENGINES and oldest.observed_at >= forget_before:
            return
        del table[key]
