"""A row of each JSON format, and the requests that it stands for."""

from collections.abc import Iterator
from itertools import groupby
from random import Random
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct, field

from alh.workload import prose
from alh.workload.prompt import Message
from alh.workload.traces.rows import Outline, RealPrompt, Tokens

_USUAL_CHARACTERS_PER_TOKEN = 4
# The server under test has its own model, and alh has to stream exactly one answer.
_NOT_SENT = frozenset({"model", "stream", "stream_options", "n", "best_of", "store", "metadata"})
_LABELS = ("prompt_type", "category")

_Limit = Annotated[int, Meta(ge=1, le=10**7)] | None


class MooncakeRow(Struct):
    """Mooncake's traces, and Bailian's, which have the same fields in other units."""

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


class QuestionRow(Struct):
    """Spec-Bench's and MT-Bench's questions. Each turn is a request."""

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


class _Turn(Struct):
    speaker: str = field(name="from")
    value: str | None

    @property
    def role(self) -> str:
        match self.speaker.strip().lower():
            case "human" | "user" | "observation" | "tool" | "function_response":
                return "user"
            case "system":
                return "system"
            case "gpt" | "chatgpt" | "bard" | "bing" | "assistant" | "model" | "function_call":
                return "assistant"
        raise ValueError(f"`from` cannot be {self.speaker[:30]!r}; use human, gpt or system")


class ShareGptRow(Struct):
    """ShareGPT's conversations. Each of the user's turns is a request, after the turns that the file has before it."""

    conversations: list[_Turn]
    system: str | None = None
    category: str | None = None

    def requests(self, line: int) -> Iterator[RealPrompt]:
        turns = self._alternating_turns()
        for index, turn in enumerate(turns):
            if turn["role"] == "user":
                reply = "".join(str(answer["content"]) for answer in turns[index + 1 : index + 2])
                yield RealPrompt(
                    messages=turns[: index + 1],
                    max_tokens=-(-len(reply) // _USUAL_CHARACTERS_PER_TOKEN) or None,
                    label=self.category,
                )

    def _alternating_turns(self) -> list[Message]:
        """Many chat templates refuse any other order, and the published files were split in mid-conversation."""
        spoken = [turn for turn in self.conversations if turn.value and turn.role != "system"]
        turns: list[Message] = [
            {"role": role, "content": "\n\n".join(turn.value or "" for turn in run)}
            for role, run in groupby(spoken, lambda turn: turn.role)
        ]
        if turns and turns[0]["role"] == "assistant":
            del turns[0]
        system = self.system or next((t.value for t in self.conversations if t.role == "system"), None)
        return [{"role": "system", "content": system}, *turns] if system else turns


class _Body(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None


class BatchRow(Struct):
    """Requests to an OpenAI-compatible API: the lines of a batch file, or bare request bodies."""

    body: dict[str, Any]
    url: str = "/v1/chat/completions"
    prompt_type: str | int | None = None

    def requests(self, line: int) -> Iterator[RealPrompt]:
        if not self.url.rstrip("/").endswith("/completions"):
            raise ValueError("`url` is neither /v1/chat/completions nor /v1/completions; remove such rows")
        yield read_body({"prompt_type": self.prompt_type} | self.body)


def read_body(fields: dict[str, Any]) -> RealPrompt:
    body = msgspec.convert(fields, _Body, strict=False)
    messages = body.messages or []
    if not all(isinstance(message.get("role"), str) for message in messages):
        raise ValueError("a message has no `role`")
    # Training data and logs end with the answer, which is the server's to write.
    while messages and messages[-1]["role"] == "assistant" and not fields.get("continue_final_message"):
        messages.pop()
    if not (messages or body.prompt):
        raise ValueError("there is nothing to answer; give `messages` with a user's turn, or a `prompt`")
    taken = {*_Body.__struct_fields__, *_LABELS, *_NOT_SENT}
    return RealPrompt(
        messages=messages,
        text="" if messages else body.prompt or "",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        label=next((str(fields[name]) for name in _LABELS if fields.get(name) is not None), None),
        body={name: value for name, value in fields.items() if name not in taken and value is not None},
    )
