"""Requests to an OpenAI-compatible API: the lines of a batch file, and the bodies in them, which go as written."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from alh.workload.traces.formats.chat import as_message, as_tools, said
from alh.workload.traces.formats.reading import Fields
from alh.workload.traces.rows import Limit, RealPrompt

# The server under test has its own model, and alh has to stream exactly one answer.
NOT_SENT = frozenset({"model", "stream", "stream_options", "n", "best_of", "store", "metadata"})
LABELS = ("prompt_type", "category")
_ALIKE_IN_RESPONSES = ("temperature", "top_p", "parallel_tool_calls", "user", "cache_salt", "priority")


class _Body(Struct):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    prompt: Annotated[str, Meta(min_length=1)] | None = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None


class BatchRow(Struct):
    body: dict[str, Any]
    url: str = "/v1/chat/completions"
    prompt_type: str | int | None = None

    def requests(self) -> list[RealPrompt]:
        api = self.url.rstrip("/").rpartition("/")[2]
        if api not in ("completions", "responses"):
            raise ValueError(
                "`url` is not /v1/chat/completions, /v1/completions or /v1/responses; remove such rows"
            )
        body = _as_chat(self.body) if api == "responses" else self.body
        return [read_body({"prompt_type": self.prompt_type} | body)]


def read_body(fields: Fields) -> RealPrompt:
    body = msgspec.convert(fields, _Body, strict=False)
    messages = body.messages or []
    if not all(isinstance(message.get("role"), str) for message in messages):
        raise ValueError("a message has no `role`")
    # Training data and logs end with the answer, which is the server's to write.
    while messages and messages[-1]["role"] == "assistant" and not fields.get("continue_final_message"):
        messages.pop()
    if not (messages or body.prompt):
        raise ValueError("there is nothing to answer; give `messages` with a user's turn, or a `prompt`")
    return RealPrompt(
        messages=messages,
        text="" if messages else body.prompt or "",
        max_tokens=body.max_completion_tokens or body.max_tokens,
        label=next((str(fields[name]) for name in LABELS if fields.get(name) is not None), None),
        body=other_fields(fields),
    )


def other_fields(fields: Fields) -> dict[str, object]:
    """Those that are sent, besides the prompt and its limit."""
    taken = {*_Body.__struct_fields__, *LABELS, *NOT_SENT}
    return {name: value for name, value in fields.items() if name not in taken and value is not None}


def _as_chat(request: Fields) -> dict[str, object]:
    """A request to the Responses API, as the chat that it stands for."""
    known = {"input", "instructions", "max_output_tokens", "tools", *_ALIKE_IN_RESPONSES, *NOT_SENT}
    if other := next((name for name in request if name not in known and request[name] is not None), None):
        raise ValueError(f"alh sends /v1/responses as a chat, which cannot carry {other!r:.40}; remove it")
    items = request.get("input")
    items = [said("user", items)] if isinstance(items, str) else items
    if not isinstance(items, list) or not all(isinstance(item, dict) and "role" in item for item in items):
        raise ValueError("`input` is neither text nor a list of messages")
    system = [said("system", request["instructions"])] if request.get("instructions") else []
    return {name: request.get(name) for name in _ALIKE_IN_RESPONSES} | {
        "messages": [*system, *map(as_message, items)],
        "max_tokens": request.get("max_output_tokens"),
        "tools": as_tools(request.get("tools") or []) or None,
    }
