"""ShareGPT's conversations, with the tools and calls that LLaMA-Factory adds to them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from msgspec import Struct, field

from alh.workload.prompt import Message
from alh.workload.traces.formats.chat import as_tools, said
from alh.workload.traces.rows import RealPrompt

_USUAL_CHARACTERS_PER_TOKEN = 4
_RESULTS = ("observation", "tool", "function_response")


class _Turn(Struct):
    speaker: str = field(name="from")
    value: str | None

    def __post_init__(self) -> None:
        self.speaker = self.speaker.strip().lower()

    @property
    def role(self) -> str:
        if self.speaker in ("human", "user", *_RESULTS):
            return "user"
        if self.speaker in ("gpt", "chatgpt", "bard", "bing", "assistant", "model", "function_call"):
            return "assistant"
        if self.speaker == "system":
            return "system"
        raise ValueError(f"`from` cannot be {self.speaker[:30]!r}; use human, gpt or system")


class ShareGptRow(Struct):
    """Each turn of the user or of a tool is a request, after the turns that the file has before it."""

    conversations: list[_Turn]
    system: str | None = None
    category: str | None = None
    tools: object = None

    def requests(self, *, with_tools: bool) -> Iterator[RealPrompt]:
        tools = as_tools(self.tools) if with_tools and self.tools else []
        system = self.system or next((t.value for t in self.conversations if t.role == "system"), None)
        messages = [said("system", system)] if system else []
        runs = self._alternating_runs()
        for index in range(0, len(runs), 2):
            exchange = _tool_exchange(runs[index - 1], runs[index], index) if tools and index else None
            earlier = [said("assistant", _text(runs[index - 1]))] if index else []
            messages = [*messages, *(exchange or [*earlier, said("user", _text(runs[index]))])]
            reply = "".join(map(_text, runs[index + 1 : index + 2]))
            yield RealPrompt(
                messages=messages,
                max_tokens=-(-len(reply) // _USUAL_CHARACTERS_PER_TOKEN) or None,
                label=self.category,
                body={"tools": tools} if tools else {},
            )

    def _alternating_runs(self) -> list[list[_Turn]]:
        """Many chat templates refuse any other order, and the published files were split in mid-conversation."""
        spoken = [turn for turn in self.conversations if turn.value and turn.role != "system"]
        runs = [list(run) for _, run in groupby(spoken, lambda turn: turn.role)]
        return runs[1:] if runs and runs[0][0].role == "assistant" else runs


def _text(run: list[_Turn]) -> str:
    return "\n\n".join(turn.value or "" for turn in run)


def _tool_exchange(answer: list[_Turn], results: list[_Turn], number: int) -> list[Message] | None:
    """None unless the answer has calls, and each has its result. What does not pair up stays text."""
    functions = [call for turn in answer if turn.speaker == "function_call" for call in _listed(turn.value)]
    outputs = [turn.value for turn in results]
    if len(outputs) == 1 < len(functions):
        outputs = list(map(_as_string, _listed(outputs[0])))
    if (
        len(functions) != len(outputs)
        or not all(isinstance(function, dict) and "name" in function for function in functions)
        or not all(turn.speaker in _RESULTS for turn in results)
    ):
        return None
    calls = [
        {
            "id": f"c{number:05}{place:03}",  # Mistral's templates take nine letters or digits
            "type": "function",
            "function": {"name": function["name"], "arguments": _as_string(function.get("arguments", {}))},
        }
        for place, function in enumerate(functions)
    ]
    words = _text([turn for turn in answer if turn.speaker != "function_call"])
    return [
        {"role": "assistant", "content": words, "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": call["id"], "content": output}
            for call, output in zip(calls, outputs, strict=True)
        ),
    ]


def _listed(text: str | None) -> list[Any]:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(text or ""), list) else [value]
    return [text]


def _as_string(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
