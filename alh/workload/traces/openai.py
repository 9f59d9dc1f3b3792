"""Requests to an OpenAI-compatible API: the lines of a batch file, or bare request bodies."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from alh.workload.traces.rows import RealPrompt

# The server under test has its own model, and alh has to stream exactly one answer.
_NOT_SENT = frozenset({"model", "stream", "stream_options", "n", "best_of", "store", "metadata"})
_LABELS = ("prompt_type", "category")

_Limit = Annotated[int, Meta(ge=1, le=10**7)] | None


class _Body(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None


class BatchRow(Struct):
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
