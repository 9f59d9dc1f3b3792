"""What every format is read into: a row for each request, with either its lengths or its words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from alh.workload.prompt import Message

MAX_TOKENS = 10_000_000

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """A request whose text was not kept. Equal leading `block_ids` stand for an equal prefix."""

    line: int
    time_s: float
    input_tokens: int
    output_tokens: int
    label: str | None = None  # its type, where the file has a field for that
    block_ids: Sequence[int] | None = None
    block_tokens: int = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class RealPrompt:
    """A chat's `messages`, or else the `text` of a completion."""

    messages: Sequence[Message] = ()
    text: str = ""
    max_tokens: int | None = None
    label: str | None = None
    body: Mapping[str, object] = field(default_factory=dict)  # the request's other fields


Row = Outline | RealPrompt
