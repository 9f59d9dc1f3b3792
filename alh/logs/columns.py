"""The columns of a request log, and the piece of a file that each format's reader hands on."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from alh.errors import UsageError
from alh.model.records import Event, EventKind
from alh.model.verdict import Signal

# How programs write "no value". A prompt type may be called any of these; an error or a number may not.
NULL_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", "-", "\\n"})
SUCCESS_WORDS = NULL_WORDS | {"false", "0", "0.0"}

Naming = Callable[[str], str | None]  # the column that a heading stands for

# What a refusal may quote. Any other cell could be part of a prompt that slipped into the wrong column.
_FIGURE = re.compile(r"[\W\d]*\d(?:[\W\d]|[TEe](?=[-+\d]))*(?:[mµun]?s|[AP]M|Z|UTC|GMT)?\s*")
_WORD = re.compile(r"#?[A-Za-z/0-]{1,10}[!?]?")


class Kind(Enum):
    TIME = auto()
    SECONDS = auto()
    NUMBER = auto()
    COUNT = auto()
    FLAG = auto()
    TEXT = auto()


# Names that other programs' logs use for other things (`role`: "user") carry a prefix.
OWN_PREFIX = "alh_"

COLUMNS: Mapping[str, Kind] = MappingProxyType(
    {
        "timestamp": Kind.TIME,
        "prompt_type": Kind.TEXT,
        "prompt_tokens": Kind.COUNT,
        "cached_tokens": Kind.COUNT,
        "cacheable_tokens": Kind.COUNT,
        "output_tokens": Kind.COUNT,
        "spec_steps": Kind.COUNT,
        "accepted_tokens": Kind.COUNT,
        "ttft_s": Kind.SECONDS,
        "latency_s": Kind.SECONDS,
        "engine_started_at": Kind.TIME,
        "error": Kind.TEXT,
        "due_at": Kind.TIME,
        "counts_estimated": Kind.FLAG,
        "acceptance_histogram": Kind.TEXT,
        "answer_correct": Kind.FLAG,
        "text_crc": Kind.COUNT,
        "alh_expected_hit_tokens": Kind.COUNT,
        "alh_role": Kind.TEXT,
        "alh_prompt_id": Kind.COUNT,
        "alh_sweep": Kind.COUNT,
        "alh_is_degenerate": Kind.FLAG,
        "alh_repeated_crc": Kind.COUNT,
        "alh_token_trace": Kind.TEXT,
        "alh_way": Kind.TEXT,
        "alh_quotes_another": Kind.FLAG,
        "alh_chunk_gaps": Kind.TEXT,
        "alh_allowed_steps": Kind.COUNT,
        "alh_recited_records": Kind.TEXT,
    }
)
# Never written. `indirect.py` turns them into the columns above.
INDIRECT_COLUMNS: Mapping[str, Kind] = MappingProxyType(
    {
        "ttft_ms": Kind.NUMBER,
        "latency_ms": Kind.NUMBER,
        "first_token_at": Kind.TIME,
        "ended_at": Kind.TIME,
        "acceptance_length": Kind.NUMBER,
        "status": Kind.TEXT,
        "status_code": Kind.TEXT,
        "success": Kind.FLAG,
        "failed": Kind.FLAG,
        "finish_reason": Kind.TEXT,
        "envoy_flags": Kind.TEXT,
        "gateway_cache_hit": Kind.FLAG,
    }
)
KINDS: Mapping[str, Kind] = MappingProxyType({**COLUMNS, **INDIRECT_COLUMNS})


def squash(heading: str) -> str:
    """`Prompt Type`, `promptType` and `prompt_type` are one heading."""
    return re.sub(r"[\W_]", "", heading).casefold()


_BY_SQUASHED: Mapping[str, str] = MappingProxyType({squash(name): name for name in COLUMNS})


def column_named(heading: str) -> str | None:
    return _BY_SQUASHED.get(squash(heading))


class Remark(NamedTuple):
    """What a reader has to say of a file. With a signal, it is why that signal cannot pass."""

    message: str
    signal: Signal | None = None

    def as_event(self, at: float) -> Event:
        kind = EventKind.DOUBT if self.signal else EventKind.NOTICE
        return Event(observed_at=at, kind=kind, message=self.message, signal=self.signal or "")


@dataclass(frozen=True)
class CellBlock:
    """Some rows of a log, with their cells as the format gave them."""

    path: Path
    cells: Mapping[str, pa.Array]
    places: Sequence[int]  # of each row in the file, from 1
    place_unit: str = "line"
    other_headings: Sequence[str] = ()
    separator: str | None = None  # of a CSV file
    headings: Mapping[str, str] = field(default_factory=dict)  # where the file has other names for columns
    shows_words: bool = True  # false where a refusal is stored, and not only said to whoever gave the file

    def refuse(self, row: int, column: str, problem: str) -> UsageError:
        scalar = self.cells[column][row] if column in self.cells else pa.NA
        # Python's times hold neither nanoseconds nor the years that a wrong unit gives.
        cell = (scalar.cast(pa.string()) if pa.types.is_temporal(scalar.type) else scalar).as_py()
        text = f"{cell!s:.60}"
        is_shown = _FIGURE.fullmatch(text) or (self.shows_words and _WORD.fullmatch(text))
        shown = "an empty cell" if cell is None else repr(text) if is_shown else "the text there"
        where = f"{self.place_unit} {self.places[row]}, column `{self.headings.get(column, column)}`"
        return UsageError(f"{self.path}, {where}: {shown} {problem}")

    def refuse_first(self, wrong: NDArray[np.bool_], column: str, problem: str) -> None:
        if wrong.any():
            raise self.refuse(int(wrong.argmax()), column, problem)


def to_numpy(array: pa.Array, null: float = np.nan) -> NDArray[Any]:
    """Arrow's own `to_numpy` imports pandas, which takes longer than reading a twelve-hour log."""
    values = np.full(len(array), null)
    is_known = np.from_dlpack(array.is_valid().cast(pa.uint8())).view(bool)
    values[is_known] = np.from_dlpack(array.drop_null().cast(pa.float64(), safe=False))
    return values
