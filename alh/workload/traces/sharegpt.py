"""ShareGPT's conversations. Each of the user's turns is a request, after the turns that the file has before it."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct, field

from alh.workload.prompt import Message
from alh.workload.traces.rows import RealPrompt

_USUAL_CHARACTERS_PER_TOKEN = 4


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
