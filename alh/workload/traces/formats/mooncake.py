"""Mooncake's traces of lengths. Bailian, GuideLLM and `vllm bench serve` have the same fields in other units."""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from alh.workload.traces.rows import Outline, Tokens

BLOCK_TOKENS = 512


class MooncakeRow(Struct):
    block_tokens: ClassVar[int] = BLOCK_TOKENS

    timestamp: Annotated[float, Meta(ge=0)]
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[int] | None = None
    type: str | int | None = None

    def requests(self) -> list[Outline]:
        return [
            Outline(
                time_s=self.timestamp,
                input_tokens=self.input_length,
                output_tokens=self.output_length,
                label=None if self.type is None else str(self.type),
                block_ids=self.hash_ids,
                block_tokens=self.block_tokens,
            )
        ]


class BailianRow(MooncakeRow):
    """Its conversations need no `parent_chat_id` here: a later turn repeats the earlier one's block ids."""

    block_tokens = 16
