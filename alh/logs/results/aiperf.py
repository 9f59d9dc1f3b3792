"""AIPerf's `profile_export.jsonl`: a record for each request."""

import re
from typing import Any

from msgspec import Struct

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.json_stream import JsonStream
from alh.logs.results.fields import Rows, as_struct
from alh.model.records import Role

START = re.compile(r'"(?:request_start_ns|aiperf_version)"\s*:')
_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0, "sec": 1.0}


class _Metadata(Struct):
    request_start_ns: int
    request_end_ns: int
    benchmark_phase: str = "profiling"
    phase_kind: str | None = None
    was_cancelled: bool = False


class _Metric(Struct):
    value: Any = None
    unit: str = ""


class _Error(Struct):
    code: int | None = None
    type: str | None = None


class _Record(Struct):
    metadata: _Metadata
    metrics: dict[str, _Metric]
    error: _Error | None = None

    def count(self, *tags: str) -> object:
        return next((self.metrics[tag].value for tag in tags if tag in self.metrics), None)

    def seconds(self, tag: str) -> float | None:
        metric = self.metrics.get(tag)
        return (
            None if metric is None or metric.value is None else float(metric.value) / _PER_SECOND[metric.unit]
        )


def read(file: TextFile) -> Rows:
    for line, _, value in JsonStream(file).find(""):
        if isinstance(value, dict) and "metrics" not in value:
            raise UsageError(
                f"{file.path} lacks AIPerf's figures for each request; give its profile_export.jsonl"
            )
        record = as_struct(value, _Record, file, line)
        about, error = record.metadata, record.error
        try:
            ttft_s, latency_s = record.seconds("time_to_first_token"), record.seconds("request_latency")
        except (KeyError, TypeError, ValueError):
            raise UsageError(f"{file.path}, line {line}: a time is not a number of a known unit") from None
        is_warmup = "warmup" in (about.benchmark_phase, about.phase_kind)
        yield line, {
            "timestamp": about.request_start_ns / 1e9,
            "alh_role": Role.CANCELLED if about.was_cancelled else Role.WARMUP if is_warmup else None,
            # The server's counts first: AIPerf's own come from its tokenizer, and leave out the chat template.
            "prompt_tokens": record.count("usage_prompt_tokens", "input_sequence_length"),
            "output_tokens": record.count("usage_completion_tokens", "output_sequence_length"),
            "cached_tokens": record.count("usage_prompt_cache_read_tokens"),
            "spec_steps": record.count("spec_decode_steps"),
            "accepted_tokens": record.count("spec_decode_accepted_draft_tokens"),
            "ttft_s": ttft_s,
            "latency_s": latency_s or max(about.request_end_ns - about.request_start_ns, 0) / 1e9,
            "error": error and f"{error.code or ''} {error.type or 'failed'}",
        }  # fmt: skip
