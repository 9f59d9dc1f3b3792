"""A dataset's row: GuideLLM's columns, `vllm bench serve`'s custom file, Alpaca, and chats kept for training.

Such a row has the dataset's own fields among those of a request, so only what a server takes is sent.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from alh.workload.prompt import Message
from alh.workload.traces.formats.chat import as_message, as_tools, filler, said, unpacked
from alh.workload.traces.formats.openai import LABELS, NOT_SENT, read_body
from alh.workload.traces.formats.reading import Fields, Reading
from alh.workload.traces.formats.request_fields import REQUEST_FIELDS
from alh.workload.traces.rows import Limit, RealPrompt, Text

# In each, the first that a row has is the one. Most are from GuideLLM's `GenerativeColumnMapper`.
MESSAGES = ("messages", "chat_messages")
TEXTS = ("prompt", "prompts", "instruction", "question", "text", "text_input")
VAGUE_TEXTS = ("input", "context", "content", "conversation", "turn")  # which a log may have for other things
SYSTEMS = ("system_prompt", "system", "prefix")
EXACT_LENGTHS = ("output_tokens_count", "completion_tokens_count")  # GuideLLM sends `ignore_eos` with these
LENGTHS = (*EXACT_LENGTHS, "output_tokens", "output_length")
TIMES = ("relative_timestamp", "timestamp")
_TOOLS = ("tools", "tool_definitions")
_EXTRAS = ("extra", "extra_body")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
TURN_SUFFIX = re.compile(r"[-_](\d{1,3})$")


def read_dataset_row(fields: Fields, reading: Reading, *, as_chat: bool) -> Iterator[RealPrompt]:
    """A request for each turn. Without `as_chat`, a `prompt` with nothing of a chat beside it is a completion."""
    row = {name: value for name, value in fields.items() if value not in (None, "")}
    refuse_media(row)
    time_s = None if reading.settings.time_unit == "none" else read_time(_take(row, TIMES))
    body = _take_body(row)
    history = [said("system", system)] if (system := _take_text(row, SYSTEMS)) else []
    if (messages := _take_messages(row)) is not None:
        has_system = bool(messages) and messages[0].get("role") == "system"
        prompt = _request({"messages": messages if has_system else history + messages} | body, row)
        yield replace(prompt, messages=list(map(as_message, prompt.messages)), time_s=time_s)
    elif "prompt" in row and not (as_chat or history or "tools" in body or row.keys() & set(LENGTHS)):
        yield replace(_request({"prompt": row.pop("prompt")} | body, row), time_s=time_s)
    else:
        if "tools" in body:
            body.setdefault("tool_choice", "required")  # as GuideLLM does
        history += _take_history(row)
        for text, turn in _take_turns(row):
            history.append(said("user", text))
            yield replace(_request({"messages": history} | body, turn), time_s=time_s)
            history = [*history, filler(text)]
    reading.leave_out(name for name in row if name not in NOT_SENT and name not in LENGTHS)


def read_time(value: object) -> float | None:
    """A number stays in the file's unit, and a date becomes epoch seconds."""
    if value is None:
        return None
    try:
        return msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        try:
            moment = datetime.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError(
                "`timestamp` is neither a number nor an ISO 8601 time; "
                "to do without it, set `trace.time_unit: none` in a workload file"
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def refuse_media(row: Fields) -> None:
    if name := next((name for name in _MEDIA if row.get(name)), None):
        raise ValueError(f"alh does not load `{name}`; put it into `messages` as a part, or remove it")


def _request(body: dict[str, Any], row: Fields) -> RealPrompt:
    prompt = read_body(body)
    name = next((name for name in LENGTHS if name in row), None)
    if name is None or prompt.max_tokens:
        return prompt
    # A log has 0 for a request that failed.
    limit = None if row[name] in (0, "0") else _checked(name, row[name], Limit)
    return replace(prompt, max_tokens=limit, ignores_eos=name in EXACT_LENGTHS and "tools" not in body)


def _take_body(row: dict[str, Any]) -> dict[str, Any]:
    body = {name: row.pop(name) for name in list(row) if name in REQUEST_FIELDS or name in LABELS}
    if tools := as_tools(_take(row, _TOOLS) or []):
        body["tools"] = tools
    body.update(_checked("extra", unpacked("extra", _take(row, _EXTRAS) or {}), dict[str, Any]))
    return body


def _take_messages(row: dict[str, Any]) -> list[dict[str, Any]] | None:
    for name in (*MESSAGES, "prompt", "conversation"):
        if name in row and (name in MESSAGES or isinstance(row[name], list)):
            messages: list[dict[str, Any]] = _checked(
                name, unpacked(name, row.pop(name)), list[dict[str, Any]]
            )
            return messages
    return None


def _take_history(row: dict[str, Any]) -> list[Message]:
    """Alpaca's, as LLaMA-Factory has it."""
    if "instruction" not in row:
        return []
    pairs = _checked("history", unpacked("history", row.pop("history", [])), list[tuple[str, str]])
    return [turn for asked, answer in pairs for turn in (said("user", asked), said("assistant", answer))]


def _take_turns(row: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each with the fields that hold its length. GuideLLM numbers a conversation's columns, as in `prompt_0`."""
    if "instruction" in row:
        parts = _take_text(row, ("instruction",)), _take_text(row, ("input", "context"))
        return [("\n".join(filter(None, parts)), row)]
    if text := _take_text(row, TEXTS):
        return [(text, row)]
    turns: dict[int, dict[str, Any]] = {}
    for name in list(row):
        if (suffix := TURN_SUFFIX.search(name)) and name[: suffix.start()] in TEXTS + VAGUE_TEXTS + LENGTHS:
            turns.setdefault(int(suffix[1]), {})[name[: suffix.start()]] = row.pop(name)
    lengths = {name: row[name] for name in LENGTHS if name in row}
    texts = [
        (text, lengths | turn)
        for turn in [turns[number] for number in sorted(turns)] or [row]
        if (text := _take_text(turn, TEXTS + VAGUE_TEXTS))
    ]
    if not texts:
        raise ValueError("there is nothing to answer; give `messages` with a user's turn, or a `prompt`")
    return texts


def _take(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((row.pop(name) for name in names if name in row), None)


def _take_text(row: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((_checked(name, row.pop(name), Text) for name in names if name in row), None)


def _checked(name: str, value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}, at `{name}`") from None
