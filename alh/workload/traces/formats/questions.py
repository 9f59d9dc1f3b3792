"""Spec-Bench's, MT-Bench's and SPEED-Bench's questions. Each turn is a request."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from alh.workload.prompt import Message
from alh.workload.traces.formats.chat import said, turn_by_turn
from alh.workload.traces.rows import RealPrompt, Text

_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"


class QuestionRow(Struct):
    turns: Annotated[list[Text], Meta(min_length=1)]
    category: str | int | None = None
    reference: object = None  # an answer for each turn, in the categories that have one

    def requests(self) -> Iterator[RealPrompt]:
        answers = self.reference if isinstance(self.reference, list) else []
        turns = []
        for index, turn in enumerate(self.turns):
            turns.append(said("user", turn))
            match answers[index : index + 1]:
                case [str(answer)] if answer:
                    turns.append(said("assistant", answer))
        return _requests(turns, self.category)


class _Message(Struct):
    role: str
    content: Text


class SpeedBenchRow(Struct):
    """Its `messages` are the user's turns, with no answers between them."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    category: str | int | None = None

    def requests(self) -> Iterator[RealPrompt]:
        return _requests([said(message.role, message.content) for message in self.messages], self.category)


def _requests(turns: list[Message], category: str | int | None) -> Iterator[RealPrompt]:
    if any(turn["content"] == _PLACEHOLDER for turn in turns):
        raise ValueError("this is SPEED-Bench's placeholder, and no prompt; run its script that fetches them")
    for messages in turn_by_turn(turns):
        yield RealPrompt(messages=messages, label=None if category is None else str(category))
