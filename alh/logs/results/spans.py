"""OpenTelemetry spans with `gen_ai.*` attributes: OTLP's JSON, or the plain form that the SDKs print."""

import re
from typing import Any

from msgspec import Struct

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.json_rows import Row
from alh.logs.json_stream import JsonStream
from alh.logs.results.fields import Rows, as_struct

_LISTED = re.compile(r'"(?:resourceSpans|scopeSpans|spans)"\s*:\s*\[')
START = re.compile(rf'{_LISTED.pattern}|"span_?[iI]d"\s*:.{{0,2000}}?"attributes"\s*:', re.DOTALL)
_LISTS = ("resourceSpans.scopeSpans.spans", "batches.scopeSpans.spans", "spans")
_GENERATING = ("chat", "text_completion", "generate_content")
_REMEMBERED_SPANS = 100_000
# The conventions' present names, then their earlier ones, which vLLM keeps.
_ATTRIBUTES = {
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
    "cached_tokens": ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_read_input_tokens"),
    "ttft_s": ("gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token"),
    "status_code": ("http.response.status_code", "http.status_code"),
    "error": ("error.type",),
}


class _Attribute(Struct):
    key: str
    value: dict[str, Any] = {}  # one entry, such as `intValue`


class _Span(Struct):
    name: str = ""
    traceId: str = ""
    trace_id: str = ""
    context: dict[str, Any] = {}
    attributes: dict[str, Any] | list[_Attribute] | None = None
    status: dict[str, Any] | None = None


def read(file: TextFile) -> Rows:
    paths = _LISTS if _LISTED.search(file.start()) else ("",)
    seen: dict[str, str] = {}
    for number, (line, _, value) in enumerate(JsonStream(file).find(*paths)):
        span = as_struct(value, _Span, file, line)
        if not (row := _row(span, value)):
            continue
        # A client, a gateway and the engine may each have a span of their own for one request.
        trace = span.traceId or span.trace_id or span.context.get("trace_id", number)
        request = f"{trace} {row['prompt_tokens']} {row['output_tokens']}"
        if seen.setdefault(request, span.name) == span.name or row["error"]:
            yield line, row
        if len(seen) > _REMEMBERED_SPANS:
            seen = dict(list(seen.items())[_REMEMBERED_SPANS // 2 :])
    if not seen:
        raise UsageError(f"{file.path} has no span of a model's answer, with `gen_ai.usage.*` attributes")


def _row(span: _Span, fields: Row) -> Row | None:
    """None for a span of anything else, such as a tool, or an agent that adds up its calls."""
    attributes = span.attributes or {}
    if isinstance(attributes, list):
        attributes = {each.key: next(iter(each.value.values()), None) for each in attributes}
    row = {
        name: next((attributes[key] for key in keys if key in attributes), None)
        for name, keys in _ATTRIBUTES.items()
    }
    operation = attributes.get("gen_ai.operation.name")
    if operation not in _GENERATING and (operation or row["output_tokens"] is None):
        return None
    status = span.status or {}
    if str(status.get("code", status.get("status_code"))).upper().endswith(("2", "ERROR")):
        row["error"] = row["error"] or "failed"
    row["timestamp"] = fields.get("startTimeUnixNano", fields.get("start_time"))
    row["ended_at"] = fields.get("endTimeUnixNano", fields.get("end_time"))
    return row
