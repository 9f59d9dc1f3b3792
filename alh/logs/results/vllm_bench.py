"""The result of `vllm bench serve --save-result --save-detailed`: a list for each figure of the requests."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import numpy as np
from msgspec import Struct

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.columns import Remark
from alh.logs.json_stream import JsonStream
from alh.logs.results.fields import Rows, as_struct
from alh.model.batch import Floats
from alh.model.verdict import Signal

# Some key of its own comes early, even once the keys have been sorted.
START = re.compile(
    r'"model_id"\s*:.{0,2000}?"num_prompts"\s*:|"(?:max_concurrent_requests|burstiness|ttfts|itls)"\s*:',
    re.DOTALL,
)
_LISTS = ("start_times", "input_lens", "output_lens", "ttfts", "itls", "errors", "latencies")
_SINGLE = ("date", "spec_decode_num_drafts", "spec_decode_accepted_tokens")
_CHUNKS_FOR_STEPS = 0.1  # how far the two may differ: a step's text may be empty, or arrive with the next


class _Result(Struct):
    date: str
    start_times: list[float] = []  # of a monotonic clock
    input_lens: list[int] = []
    output_lens: list[int] = []
    ttfts: list[float] = []
    itls: list[tuple[int, float]] = []  # each request's, as their count and their sum
    errors: list[str | None] = []
    latencies: list[float] = []  # not in older releases
    spec_decode_num_drafts: int = 0
    spec_decode_accepted_tokens: int = 0


def read(file: TextFile) -> Rows:
    for line, fields in _results(file):
        yield from _rows(as_struct(fields, _Result, file, line), file, line)


def _results(file: TextFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """`--append-result` puts several in one file."""
    stream, fields, first_line = JsonStream(file), defaultdict[str, Any](list), 1
    document = 0
    for line, key, value in stream.find(*_SINGLE, *_LISTS):
        if stream.documents != document and fields:
            yield first_line, dict(fields)
            fields, first_line = defaultdict(list), line
        document = stream.documents
        if key in _SINGLE:
            fields[key] = value
        elif key == "itls":
            gaps_s = as_struct(value, list[float], file, line)
            fields[key].append((len(gaps_s), sum(gaps_s)))
        else:
            fields[key].append(value)
    yield first_line, dict(fields)


def _rows(result: _Result, file: TextFile, line: int) -> Rows:
    if not result.start_times:
        raise UsageError(
            f"{file.path} lacks each request's times; run `vllm bench serve` with --save-detailed"
        )
    if len({len(getattr(result, name) or result.start_times) for name in _LISTS}) > 1 or not all(
        getattr(result, name) for name in _LISTS[:-1]
    ):
        raise UsageError(f"{file.path}, line {line}: its lists, {', '.join(_LISTS)}, differ in length")
    try:
        ended_at = datetime.strptime(result.date, "%Y%m%d-%H%M%S").replace(tzinfo=UTC).timestamp()
    except ValueError:
        raise UsageError(f"{file.path}, line {line}: `date` is not like 20260528-202702") from None
    chunks, decode_s = np.array(result.itls).T
    starts, tokens = np.array(result.start_times), np.array(result.output_lens)
    latencies_s = np.array(result.latencies) if result.latencies else result.ttfts + decode_s
    # A failure's message may be empty, but it is given no output.
    ok = np.array([not error for error in result.errors]) & (tokens > 0)
    # A request that could not connect may have no start; it was sent after the one before it.
    starts = np.where(
        starts > 0, starts, np.maximum.accumulate(starts).clip(starts[starts > 0].min(initial=starts.max()))
    )
    sent_at = starts + ended_at - (starts + latencies_s).max()
    steps, accepted, remark = _shared_out(result, chunks * ok, np.fmax(tokens - 1 - chunks, 0) * ok)
    if remark:
        yield remark._replace(message=f"{file.path}: {remark.message}")
    for i in range(len(starts)):
        row = {"timestamp": float(sent_at[i]), "prompt_tokens": result.input_lens[i]}
        if ok[i]:
            counts = (
                {"spec_steps": float(steps[i]), "accepted_tokens": float(accepted[i])} if len(steps) else {}
            )
            times = {"ttft_s": result.ttfts[i], "latency_s": float(latencies_s[i])}
            yield line, row | times | counts | {"output_tokens": result.output_lens[i]}
        else:
            yield line, {**row, "error": _with_status(result.errors[i] or "failed")}


def _with_status(error: str) -> str:
    """It keeps only the reason of a refusal, such as `Bad Request`."""
    return next(
        (
            f"HTTP {status.value}"
            for status in HTTPStatus
            if error.startswith(status.phrase) and status >= 400
        ),
        error,
    )


def _shared_out(
    result: _Result, chunks: Floats, extra_tokens: Floats
) -> tuple[Floats, Floats, Remark | None]:
    """Each request's steps and accepted tokens. The file has only their totals, but a step is a chunk."""
    steps, accepted = result.spec_decode_num_drafts, result.spec_decode_accepted_tokens
    if not steps:
        return np.empty(0), np.empty(0), None
    whole = f"the server's counters give an acceptance length of {1 + accepted / steps:.2f} for the run"
    if abs(chunks.sum() / steps - 1) > _CHUNKS_FOR_STEPS:
        message = (
            f"{whole}, but its {steps:,} steps do not match the {chunks.sum():,.0f} chunks that came, so no "
            "request's own is known. Judge the server's log, or run `alh soak`."
        )
        return np.empty(0), np.empty(0), Remark(message, Signal.ACCEPTANCE_LENGTH)
    shares = (
        _in_proportion(steps, chunks),
        _in_proportion(accepted, extra_tokens if extra_tokens.any() else chunks),
    )
    return *shares, Remark(f"{whole}. Each request's share is estimated from its chunks.")


def _in_proportion(total: int, weights: Floats) -> Floats:
    """Whole numbers that add up to `total`."""
    shares: Floats = np.diff(np.round(weights.cumsum() * total / weights.sum()), prepend=0)
    return shares
