"""A trace's settings, and what every format is read into: a row for each request, with its lengths or its words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct, json

from alh.workload.lengths import MAX_TYPES
from alh.workload.prompt import Message

MAX_TOKENS = 10_000_000

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Limit = Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None
Text = Annotated[str, Meta(min_length=1)]

_ROW_BYTES, _ID_BYTES = 600, 40


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """A request whose text was not kept. Equal leading `block_ids` stand for an equal prefix."""

    line: int = 0
    time_s: float | None = None
    input_tokens: int
    output_tokens: int
    label: str | None = None  # its type, where the file has a field for that
    block_ids: Sequence[int] | None = None
    block_tokens: int = 512
    body: Mapping[str, object] = field(default_factory=dict)  # the request's other fields


@dataclass(frozen=True, slots=True, kw_only=True)
class RealPrompt:
    """A chat's `messages`, or else the `text` of a completion."""

    line: int = 0
    time_s: float | None = None
    messages: Sequence[Message] = ()
    text: str = ""
    max_tokens: int | None = None
    ignores_eos: bool = False  # `max_tokens` is the length that the answer is to have
    label: str | None = None
    body: Mapping[str, object] = field(default_factory=dict)  # the request's other fields


Row = Outline | RealPrompt


def held_bytes(row: Row | None) -> int:
    """About what it takes to keep one in memory."""
    if isinstance(row, RealPrompt):
        return _ROW_BYTES + len(row.text) + len(json.encode((row.messages, row.body)))
    return _ROW_BYTES + _ID_BYTES * len(row.block_ids or () if row else ())


class TraceSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `trace` section of a workload file."""

    path: Annotated[str, Meta(min_length=1)]  # a file or a folder, from the workload file's folder
    speed: Annotated[float, Meta(ge=1e-3, le=1e6)] = 1.0  # divides the trace's own times
    loop: bool = True
    max_types: Annotated[int, Meta(ge=1, le=MAX_TYPES - 1)] = 32  # the pool of the rest is one more
    block_tokens: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None  # in place of the format's own
    max_tokens: Annotated[int, Meta(ge=1, le=100_000)] = 256  # for a real prompt that sets no limit
    judge_latency: bool = False
    time_unit: Literal["s", "ms", "none"] | None = None  # of `timestamp`, in place of the format's own
    literal: bool = False  # a row is a request's body, with nothing converted or left out
