"""Works out a request's columns from those that say the same in another way: an end time, a status, a ratio."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alh.logs.columns import INDIRECT_COLUMNS, NULL_WORDS, CellBlock
from alh.model.error_kind import UNKNOWN, error_kind
from alh.model.records import Role

Columns = dict[str, NDArray[Any]]

UNCLEAR = "unclear"  # a status that is neither a success nor a failure that alh knows
# Where a log has the second, the first is not read, and so cannot be wrong.
STANDS_IN_FOR: Mapping[str, str] = {
    "ttft_ms": "ttft_s",
    "first_token_at": "ttft_s",
    "latency_ms": "latency_s",
    "ended_at": "latency_s",
}
_SUCCESS = re.compile(r"(?:http.?)?[1-3]\d\d\b.*|0|0\.0|ok|success(ful)?|succeeded|completed?|done|finished")
_FAILURE = re.compile(r"(?:http.?)?[45]\d\d\b|error|fail|exception|timed?.?out|deadline|unavailable")
_HUNG_UP = re.compile(r"cancel+ed|aborted")
# Envoy's response flags for an upstream that failed, which it may do after the 200 has gone out.
_BROKEN_UPSTREAM = frozenset({"UC", "UF", "UH", "UO", "UR", "UT", "UPE", "URX", "UMSDR", "SI", "DT"})
_MEASURED = ("ttft_s", "latency_s", "cached_tokens", "spec_steps", "accepted_tokens")


def status_error(text: str) -> str | None:
    """An `error` for a status, which may be a code or a word."""
    word = text.strip().lower()
    if word in NULL_WORDS or _SUCCESS.fullmatch(word):
        return None
    if _HUNG_UP.fullmatch(word):
        return "HTTP 499"  # nginx's code for a client that left
    return error_kind(text.strip()) if _FAILURE.search(word) else UNCLEAR


def code_error(text: str) -> str | None:
    """Where the status is HTTP's, 0 says that no answer came."""
    return "the answer ended early" if text.strip() in ("0", "0.0") else status_error(text)


def envoy_error(text: str) -> str | None:
    flags = set(text.strip().split(","))
    return "the answer ended early" if flags & _BROKEN_UPSTREAM else Role.CANCELLED if "DC" in flags else None


def finish_error(text: str) -> str | None:
    return UNKNOWN if text.strip().lower() == "error" else None


def made_direct(columns: Columns, chunk: CellBlock) -> Columns:
    direct = {name: column for name, column in columns.items() if name not in INDIRECT_COLUMNS}
    _add_times(direct, columns, chunk)
    _add_counts(direct, columns, chunk)
    _add_errors(direct, columns)
    if "gateway_cache_hit" in columns:  # the engine never saw such a request
        for name in direct.keys() & _MEASURED:
            direct[name] = np.where(columns["gateway_cache_hit"] == 1, np.nan, direct[name])
    return direct


def _add_times(direct: Columns, columns: Columns, chunk: CellBlock) -> None:
    for name, in_ms, moment in (
        ("latency_s", "latency_ms", "ended_at"),
        ("ttft_s", "ttft_ms", "first_token_at"),
    ):
        if in_ms in columns:
            direct[name] = columns[in_ms] / 1000
        elif moment in columns:
            # An epoch time in a float has no finer digits.
            direct[name] = (columns[moment] - columns["timestamp"]).round(6)
            chunk.refuse_first(direct[name] < 0, moment, "is before the request was sent")
            chunk.refuse_first(direct[name] > 86_400, moment, "is over a day after the request was sent")
    if {"first_token_at", "ended_at"} <= columns.keys():
        # LiteLLM gives the end as the first token's time of an answer that was not streamed.
        direct["ttft_s"][columns["first_token_at"] >= columns["ended_at"]] = np.nan


def _add_counts(direct: Columns, columns: Columns, chunk: CellBlock) -> None:
    if {"spec_steps", "accepted_tokens"} <= columns.keys():
        return
    if "acceptance_histogram" in columns:
        sums = [
            (sum(counts), np.dot(counts, range(len(counts)))) if counts else (np.nan, np.nan)
            for counts in columns["acceptance_histogram"]
        ]
        direct["spec_steps"], direct["accepted_tokens"] = np.array(sums, dtype=np.float64).T
    elif "acceptance_length" in columns and not columns.keys().isdisjoint(("spec_steps", "output_tokens")):
        length = np.where(columns["acceptance_length"] == 0, np.nan, columns["acceptance_length"])
        chunk.refuse_first(length < 1, "acceptance_length", "is under 1, though each step gives a token")
        if "spec_steps" not in columns:  # the first token comes from the prefill, and not from a step
            direct["spec_steps"] = np.maximum(np.round((columns["output_tokens"] - 1) / length), 1)
        direct["accepted_tokens"] = np.round(direct["spec_steps"] * (length - 1))


def _add_errors(direct: Columns, columns: Columns) -> None:
    """A status code comes first, since it tells a client's mistake from the server's."""
    told = [columns[name] for name in ("status_code", "error", "status", "finish_reason") if name in columns]
    told += [
        np.where(columns[name] == bad, UNKNOWN, np.array(None))
        for name, bad in (("success", 0), ("failed", 1))
        if name in columns
    ]
    if not told:
        return
    errors = told[0]
    for later in told[1:]:
        errors = np.where(errors.astype(bool) & (errors != UNCLEAR), errors, later)
    errors = np.where(errors == UNCLEAR, np.array(None), errors)
    if (flags := columns.get("envoy_flags")) is not None:
        hung_up = flags == np.array(Role.CANCELLED, dtype=object)
        roles = np.array([Role.TRAFFIC, Role.CANCELLED], dtype=object)
        direct["alh_role"] = roles[hung_up.astype(int)]
        errors = np.where(hung_up, np.array(None), np.where(errors.astype(bool), errors, flags))
    direct["error"] = errors
