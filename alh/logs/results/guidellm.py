"""GuideLLM's `benchmarks.json`: the requests of all its benchmarks, as one log."""

import re

from msgspec import Struct, field

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.json_stream import JsonStream
from alh.logs.results.fields import Rows, as_struct
from alh.model.records import Role

START = re.compile(r'"guidellm_version"\s*:|"type_"\s*:\s*"generative_benchmark')
_LISTS = tuple(f"benchmarks.requests.{outcome}" for outcome in ("successful", "errored", "incomplete"))


class _Timings(Struct):
    resolve_start: float | None = None
    request_start: float | None = None
    first_token_iteration: float | None = None
    request_end: float | None = None
    resolve_end: float | None = None


class _Info(Struct):
    timings: _Timings
    error: str | None = None


class _Usage(Struct):
    text_tokens: int | None = None
    cached_tokens: int | None = None


class _Speculation(Struct):
    num_spec_steps: int | None = None
    num_accepted_draft_tokens: int | None = None


class _ResponseMetrics(Struct):
    speculative_decoding: _Speculation | None = None


class _Request(Struct):
    info: _Info
    input_metrics: _Usage = field(default_factory=_Usage)
    output_metrics: _Usage = field(default_factory=_Usage)
    response_metrics: _ResponseMetrics | None = None


def read(file: TextFile) -> Rows:
    has_requests = False
    for line, outcome, value in JsonStream(file).find(*_LISTS):
        request, has_requests = as_struct(value, _Request, file, line), True
        times = request.info.timings
        if (sent_at := times.request_start or times.resolve_start) is None:  # the benchmark ended first
            continue
        ended_at, first_at = times.request_end or times.resolve_end, times.first_token_iteration
        counts = (
            request.response_metrics and request.response_metrics.speculative_decoding
        ) or _Speculation()
        yield line, {
            "timestamp": sent_at,
            "alh_role": Role.CANCELLED if outcome.endswith("incomplete") else None,
            "prompt_tokens": request.input_metrics.text_tokens,
            "output_tokens": request.output_metrics.text_tokens,
            "cached_tokens": request.input_metrics.cached_tokens,
            "spec_steps": counts.num_spec_steps,
            "accepted_tokens": counts.num_accepted_draft_tokens,
            "ttft_s": first_at and first_at - sent_at,
            "latency_s": ended_at and ended_at - sent_at,
            "error": (request.info.error or "failed") if outcome.endswith("errored") else None,
        }  # fmt: skip
    if not has_requests:
        raise UsageError(
            f"{file.path} is GuideLLM's, but lists no requests; run it with its JSON output whole"
        )
