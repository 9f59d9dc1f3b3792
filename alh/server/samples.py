"""Sums a replica's samples into a `Scrape` for each engine, under the names that its dialect gives."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from alh.model.records import Scrape
from alh.server.dialects import DIALECTS, Dialect

_BY_PREFIX = MappingProxyType({dialect.metric_prefix: dialect for dialect in DIALECTS if dialect.metrics})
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
_PREFIXED = re.compile(rf"(?:ray_)?({'|'.join(_BY_PREFIX)})[:_](.*)")


def _pattern(dialect: Dialect) -> str:
    names = {name for names in dialect.metrics.values() for name in names if not name.startswith("=")}
    return f"{dialect.metric_prefix}[:_](?:{'|'.join(sorted(names))})"


# Regular expressions that Python and PromQL read alike. Ray and OpenTelemetry turn the colon into "_".
ENGINE_NAMES = f"(?:ray_)?(?:{'|'.join(map(_pattern, _BY_PREFIX.values()))})"
PROCESS_NAMES = "|".join((*_PROCESS.values(), _HTTP_RESPONSES))


class ReplicaSamples:
    """One replica's samples at one moment, summed over every label but the rank. Of shares, the highest counts."""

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
        prefix, metric = match.groups()
        dialect = _BY_PREFIX[prefix]
        values = self._engines[labels.get(dialect.rank_label, ""), prefix]
        is_share = metric in dialect.metrics.get("kv_cache_usage", ())
        # A NaN spoils the sum on purpose: the sum of the others would look like a counter that was reset.
        values[metric] = max(value, values[metric]) if is_share else values[metric] + value
        for derived, part in dialect.tally(metric, labels, value).items():
            values[derived] += part

    def scrapes(self, observed_at: float, source: str = "") -> list[Scrape]:
        process: dict[str, Any] = {field: self._process.get(name) for field, name in _PROCESS.items()}
        scrapes = [
            Scrape(
                observed_at=observed_at, source=source, engine=engine, **process, **_fields(prefix, values)
            )
            for (engine, prefix), values in sorted(self._engines.items())
        ]
        http = {field: _known(value) for field, value in self._http.items()}
        return [*(replace(first, **http) for first in scrapes[:1]), *scrapes[1:]]


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _fields(prefix: str, totals: Mapping[str, float]) -> dict[str, Any]:
    dialect = _BY_PREFIX[prefix]
    values = {**totals, **dialect.derive(totals)}
    fields = {
        field: next((_known(values[name]) for name in names if name in values), None)
        for field, names in dialect.metrics.items()
    }
    if dialect.always_exports_drafts and fields.get("spec_steps") == 0:
        return fields | dict.fromkeys(_DRAFT_FIELDS)
    return fields
