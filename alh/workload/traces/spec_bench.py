"""Spec-Bench's and MT-Bench's questions. Each turn is a request."""

from collections.abc import Iterator
from random import Random
from typing import Annotated

from msgspec import Meta, Struct

from alh.workload import prose
from alh.workload.prompt import Message
from alh.workload.traces.rows import RealPrompt


class QuestionRow(Struct):
    turns: Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
    category: str | int | None = None
    reference: object = None  # an answer for each turn, in the categories that have one

    def requests(self, line: int) -> Iterator[RealPrompt]:
        messages: list[Message] = []
        for index, turn in enumerate(self.turns):
            if index:
                messages.append({"role": "assistant", "content": self._answer(index - 1)})
            messages.append({"role": "user", "content": turn})
            yield RealPrompt(
                messages=tuple(messages), label=None if self.category is None else str(self.category)
            )

    def _answer(self, index: int) -> str:
        """Never the server's own: the same file has to give the same prompts, whatever a build answers."""
        match self.reference[index : index + 1] if isinstance(self.reference, list) else None:
            case [str(answer)] if answer:
                return answer
        return prose.passage(Random(self.turns[index])).strip()
