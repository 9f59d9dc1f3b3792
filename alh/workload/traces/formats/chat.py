"""Puts a dataset's messages and tools into the form that the chat API takes."""

import json
from collections.abc import Iterator, Sequence
from random import Random

from alh.workload import prose
from alh.workload.prompt import Message
from alh.workload.traces.formats.reading import Fields

_MESSAGE_FIELDS = frozenset(
    {
        "role", "content", "name", "tool_calls", "tool_call_id", "function_call", "reasoning",
        "reasoning_content", "refusal", "audio", "cache_control", "tools",
    }
)  # fmt: skip
_TEXT_PARTS = ("text", "input_text", "output_text")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


def said(role: str, content: object) -> Message:
    return {"role": role, "content": content}


def filler(question: object) -> Message:
    """An earlier answer. Never the server's own: a file has to give the same prompts, whatever a build answers."""
    return said("assistant", prose.passage(Random(str(question))).strip())


def turn_by_turn(turns: Sequence[Message]) -> Iterator[list[Message]]:
    """The messages up to each of the user's turns, with filler where the file has no answer."""
    messages: list[Message] = []
    for turn in turns:
        if turn["role"] == "user" and messages and messages[-1]["role"] == "user":
            messages.append(filler(messages[-1]["content"]))
        messages.append(turn)
        if turn["role"] == "user":
            yield list(messages)


def as_message(fields: Fields) -> Message:
    """Without what training adds, such as a `weight`."""
    message = {
        name: value
        for name, value in fields.items()
        if name in _MESSAGE_FIELDS and (value is not None or name == "content")  # Parquet gives all to each
    }
    if isinstance(parts := message.get("content"), list):
        message["content"] = list(map(_as_part, parts))
    return message


def _as_part(part: object) -> object:
    match part:
        case {"type": "text", "text": str()}:
            return part
        case {"type": kind, "text": str(text)} | {"type": kind, "value": str(text)} if kind in _TEXT_PARTS:
            return {"type": "text", "text": text}
        case {"value": _} | {"type": "text"}:
            raise ValueError("a part of a message's `content` is not in OpenAI's form; convert it to text")
    return part


def as_tools(tools: object) -> list[object]:
    """Datasets keep them as a string of JSON, and often as bare functions."""
    tools = unpacked("tools", tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("`tools` is not a list of tools")
    return [
        {"type": "function", "function": {name: tool[name] for name in _FUNCTION_FIELDS if name in tool}}
        if "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]


def unpacked(name: str, value: object) -> object:
    """A table's cell holds a list or an object as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(f"`{name}` is a string that holds no JSON") from None
