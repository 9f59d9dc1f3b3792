"""Records in bulk: what stores and logs hand to the analysis.

Requests are held as columns, since a twelve-hour log has hundreds of thousands of them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from msgspec.structs import astuple, fields
from numpy.typing import NDArray

from alh.model.records import Event, Pulse, Record, RequestRecord, Role, Scrape

Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Objects = NDArray[np.object_]

# Each field's type, less its `| None`.
_TYPES = {f.name: (get_args(f.type) or (f.type,))[0] for f in fields(RequestRecord)}
# The columns that hold no numbers, and their defaults.
OBJECT_COLUMNS: Mapping[str, object] = {
    f.name: f.default for f in fields(RequestRecord) if _TYPES[f.name] not in (int, float, bool)
}


class Requests:
    """A column for each field of `RequestRecord`, all of one length. Unknown numbers are NaN; booleans are 0 or 1."""

    # These are only for mypy, which asks for one when code first reads that column by name.
    timestamp: Floats
    due_at: Floats
    role: Objects
    prompt_type: Objects
    prompt_id: Floats
    sweep: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    cacheable_tokens: Floats
    expected_hit_tokens: Floats
    output_tokens: Floats
    spec_steps: Floats
    accepted_tokens: Floats
    allowed_steps: Floats
    counts_estimated: Floats
    acceptance_histogram: Objects
    ttft_s: Floats
    latency_s: Floats
    engine_started_at: Floats
    answer_correct: Floats
    is_degenerate: Floats
    repeated_crc: Floats
    chunk_gaps: Objects
    error: Objects  # None on success

    def __init__(self, columns: Mapping[str, NDArray[Any]]) -> None:
        vars(self).update(columns)

    @classmethod
    def from_columns(cls, columns: Mapping[str, NDArray[Any]]) -> Requests:
        """Only `timestamp` is required. A missing column is a constant that takes no memory."""

        def constant(name: str) -> NDArray[Any]:
            value = np.array(OBJECT_COLUMNS[name], dtype=object) if name in OBJECT_COLUMNS else np.nan
            return np.broadcast_to(value, columns["timestamp"].shape)

        return cls({name: columns[name] if name in columns else constant(name) for name in _TYPES})

    @classmethod
    def from_records(cls, records: Sequence[RequestRecord]) -> Requests:
        def column(name: str, values: Sequence[object]) -> NDArray[Any]:
            if name in OBJECT_COLUMNS:
                return np.fromiter(values, dtype=object, count=len(values))
            return np.array(values, dtype=np.float64)

        columns = zip(*map(astuple, records), strict=True) if records else [()] * len(_TYPES)
        return cls({name: column(name, values) for name, values in zip(_TYPES, columns, strict=True)})

    @classmethod
    def joined(cls, parts: Sequence[Requests]) -> Requests:
        if len(parts) == 1:
            return parts[0]
        return cls({name: np.concatenate([getattr(part, name) for part in parts]) for name in _TYPES})

    def with_columns(self, **columns: NDArray[Any]) -> Requests:
        return Requests(vars(self) | columns)

    def records(self) -> Iterator[RequestRecord]:
        """A count that is negative or infinite is unknown too."""
        for row in zip(*(getattr(self, name).tolist() for name in _TYPES), strict=True):
            known = {
                name: cell if name in OBJECT_COLUMNS else kind(cell)
                for (name, kind), cell in zip(_TYPES.items(), row, strict=True)
                if name in OBJECT_COLUMNS or (math.isfinite(cell) and (kind is float or cell >= 0))
            }
            yield RequestRecord(**known)

    def __len__(self) -> int:
        return len(self.timestamp)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Requests:
        return Requests({name: column[rows] for name, column in vars(self).items()})

    @property
    def observed_at(self) -> Floats:
        return self.timestamp + np.nan_to_num(self.latency_s)

    @property
    def queued_s(self) -> Floats:
        """How long each waited in the client after it was due; 0 where that is unknown."""
        return np.fmax(self.timestamp - self.due_at, 0)

    @property
    def ok(self) -> Bools:
        return np.asarray(np.equal(self.error, np.array(None)))

    @property
    def has_drafts(self) -> Bools:
        """Whether each has both of the counts that an acceptance length needs."""
        return (self.spec_steps > 0) & (self.accepted_tokens >= 0)

    @property
    def reports_hits(self) -> Bools:
        return (self.cached_tokens >= 0) & (self.prompt_tokens > 0)

    @property
    def time_per_token_s(self) -> Floats:
        """For the tokens after the first."""
        return (self.latency_s - self.ttft_s) / np.where(
            self.output_tokens > 1, self.output_tokens - 1, np.nan
        )

    def has_role(self, role: Role) -> Bools:
        return np.asarray(self.role == np.array(role, dtype=object))


@dataclass(frozen=True)
class Batch:
    """A stretch of a run. Each part is in order of `observed_at`, and no record precedes an earlier batch's."""

    requests: Requests
    scrapes: Sequence[Scrape] = ()
    pulses: Sequence[Pulse] = ()
    events: Sequence[Event] = ()

    @classmethod
    def of(cls, records: Iterable[Record]) -> Batch:
        ordered = sorted(records, key=lambda record: record.observed_at)
        return cls(
            Requests.from_records([r for r in ordered if isinstance(r, RequestRecord)]),
            [r for r in ordered if isinstance(r, Scrape)],
            [r for r in ordered if isinstance(r, Pulse)],
            [r for r in ordered if isinstance(r, Event)],
        )

    @property
    def is_empty(self) -> bool:
        return not (len(self.requests) or self.scrapes or self.pulses or self.events)

    @property
    def first_moment(self) -> float:
        """When its first record began. It must not be empty."""
        firsts = [(part[0].observed_at,) * 2 for part in (self.scrapes, self.pulses, self.events) if part]
        if len(self.requests):
            first = self.requests[:1]
            firsts.append((float(first.observed_at[0]), float(first.timestamp[0])))
        return min(firsts)[1]

    @property
    def last_moment(self) -> float:
        """When its last record was observed; minus infinity if it is empty."""
        lasts = [part[-1].observed_at for part in (self.scrapes, self.pulses, self.events) if part]
        return float(max([*lasts, *self.requests[-1:].observed_at], default=-np.inf))
