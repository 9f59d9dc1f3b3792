"""Mooncake's traces, and Bailian's, which have the same fields in other units."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from alh.workload.traces.rows import Outline, Tokens


class MooncakeRow(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int] | None = None
    type: str | int | None = None

    def requests(self, line: int) -> Iterator[Outline]:
        yield self._outline(line, self.timestamp / 1000, block_tokens=512)

    def _outline(self, line: int, time_s: float, block_tokens: int) -> Outline:
        return Outline(
            line=line,
            time_s=time_s,
            input_tokens=self.input_length,
            output_tokens=self.output_length,
            label=None if self.type is None else str(self.type),
            block_ids=self.hash_ids,
            block_tokens=block_tokens,
        )


class BailianRow(MooncakeRow):
    """Its conversations need no `parent_chat_id` here: a later turn repeats the earlier one's block ids."""

    def requests(self, line: int) -> Iterator[Outline]:
        yield self._outline(line, self.timestamp, block_tokens=16)
