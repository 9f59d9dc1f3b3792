"""Mooncake's traces, and Bailian's, which have the same fields in other units."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from alh.workload.traces.rows import Outline, Tokens


class MooncakeRow(Struct):
    units_per_s: ClassVar[int] = 1000
    block_tokens: ClassVar[int] = 512

    timestamp: Annotated[float, Meta(ge=0, le=1e15)]
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int] | None = None
    type: str | int | None = None

    def requests(self, line: int) -> Iterator[Outline]:
        yield Outline(
            line=line,
            time_s=self.timestamp / self.units_per_s,
            input_tokens=self.input_length,
            output_tokens=self.output_length,
            label=None if self.type is None else str(self.type),
            block_ids=self.hash_ids,
            block_tokens=self.block_tokens,
        )


class BailianRow(MooncakeRow):
    """Its conversations need no `parent_chat_id` here: a later turn repeats the earlier one's block ids."""

    units_per_s = 1
    block_tokens = 16
