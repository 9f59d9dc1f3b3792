"""AIPerf's datasets: `single_turn`, `multi_turn`, its wider `mooncake_trace`, and the `inputs.json` of a run.

As in AIPerf, a session's turns add up, but for `messages`, `payload` and the `text` of `single_turn`, which are whole.
"""

import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from alh.workload.prompt import Message
from alh.workload.traces.formats.chat import filler, said
from alh.workload.traces.formats.datasets import read_dataset_row, refuse_media
from alh.workload.traces.formats.mooncake import BLOCK_TOKENS
from alh.workload.traces.formats.openai import LABELS, other_fields, read_body
from alh.workload.traces.formats.reading import Fields, Reading
from alh.workload.traces.rows import MAX_TOKENS, Outline, RealPrompt, Row, Text, Tokens, held_bytes

MAX_SESSION_BYTES = 64 << 20
_OWN_BLOCK_TOKENS = 64  # of a session that has no `hash_ids`
_Milliseconds = Annotated[float, Meta(ge=0)] | None


class _Texts(Struct):
    contents: list[Text]


class _Turn(Struct):
    session_id: str | int | None = None
    timestamp: _Milliseconds = None
    delay: _Milliseconds = None
    role: str | None = None
    text: Text | None = None
    texts: list[str | _Texts] | None = None
    text_input: Text | None = None
    messages: object = None
    payload: dict[str, Any] | None = None
    input_length: Tokens | None = None
    hash_ids: list[int] | None = None
    output_length: Tokens | None = None
    extra: dict[str, Any] | None = None
    type: str | int | None = None

    @property
    def content(self) -> object:
        texts = [t for each in self.texts or () for t in ([each] if isinstance(each, str) else each.contents)]
        if len(texts) > 1:
            return [{"type": "text", "text": text} for text in texts]
        if content := self.text or self.text_input or "".join(texts):
            return content
        raise ValueError("give `text`, `texts`, `text_input`, `messages`, `payload` or `input_length`")


FIELDS = frozenset({*_Turn.__struct_fields__, "tools", "turns"})


class _Conversation(Struct):
    turns: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    session_id: str | int | None = None


class InputsRow(Struct):
    """A session in `inputs.json`, with the bodies that AIPerf sent."""

    payloads: Annotated[list[dict[str, Any]], Meta(min_length=1)]

    def requests(self) -> list[RealPrompt]:
        return list(map(read_body, self.payloads))


@dataclass
class _Session:
    key: int
    opening: list[Message] = field(default_factory=list)  # what is to go before the user's next turn
    last: Row | None = None


class AiperfReader:
    """For one pass. It forgets the sessions that have been quiet longest."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._sessions: OrderedDict[str | int, tuple[_Session, int]] = OrderedDict()
        self._bytes = 0

    def requests(self, fields: Fields) -> Iterator[Row]:
        is_conversation = "turns" in fields
        row = msgspec.convert(fields if is_conversation else {**fields, "turns": [fields]}, _Conversation)
        session = self._take(row.session_id)
        labels = {name: fields[name] for name in LABELS if name in fields}
        for turn in row.turns:
            if request := self._request(labels | turn, session, is_conversation):
                yield request
        if row.session_id is not None:
            self._keep(row.session_id, session)

    def _request(self, fields: Fields, session: _Session, is_conversation: bool) -> Row | None:
        refuse_media(fields)
        turn = msgspec.convert(fields, _Turn, strict=False)
        request: Row
        if turn.payload:
            request = read_body(turn.payload)
        elif turn.messages is not None:
            own = {
                name: value for name, value in fields.items() if name not in ("session_id", "delay", "type")
            }
            [request] = read_dataset_row(own, self._reading, as_chat=True)
        elif turn.input_length is not None:
            request = self._outline(turn, turn.input_length, session)
        elif is_conversation and turn.role not in (None, "user"):
            session.opening.append(said(str(turn.role), turn.content))
            return None
        else:
            history = _history(session) if is_conversation or turn.text_input else []
            body = {"messages": [*history, said(turn.role or "user", turn.content)]}
            request = read_body(body | {name: fields.get(name) for name in LABELS} | (turn.extra or {}))
            request = replace(request, max_tokens=request.max_tokens or turn.output_length or None)
            self._reading.leave_out(sorted(fields.keys() - FIELDS - set(LABELS)))
        session.last, session.opening = replace(request, time_s=self._time(turn, session)), []
        return session.last

    def _time(self, turn: _Turn, session: _Session) -> float | None:
        """AIPerf counts a delay from the answer's end, but a plan never depends on the answers."""
        if turn.timestamp is None and session.last and session.last.time_s is not None:
            return session.last.time_s + (turn.delay or 0) / self._reading.unit_ms
        if turn.timestamp is None and turn.delay:
            self._reading.remark("`delay` is not used, since the sessions have no `timestamp` to start from.")
        return turn.timestamp

    def _outline(self, turn: _Turn, tokens: int, session: _Session) -> Outline:
        settings, last = self._reading.settings, session.last
        ids, block_tokens = turn.hash_ids, settings.block_tokens or BLOCK_TOKENS
        if isinstance(last, Outline) and not _holds_history(ids, last):
            tokens, block_tokens = last.input_tokens + last.output_tokens + tokens, last.block_tokens
            kept = (last.block_ids or ())[: last.input_tokens // block_tokens]
            ids = _filled(kept, tokens, block_tokens, session.key)
        elif turn.session_id is not None and not ids:
            block_tokens = settings.block_tokens or _OWN_BLOCK_TOKENS
            ids = _filled((), tokens, block_tokens, session.key)
        return Outline(
            input_tokens=tokens,
            output_tokens=settings.max_tokens if turn.output_length is None else turn.output_length,
            label=None if turn.type in (None, "mooncake_trace") else str(turn.type),
            block_ids=ids,
            block_tokens=block_tokens,
            body=other_fields(turn.extra or {}),
        )

    def _take(self, name: str | int | None) -> _Session:
        if name is None or name not in self._sessions:
            return _Session(zlib.crc32(f"{name} {self._reading.rows}".encode()))
        session, size = self._sessions.pop(name)
        self._bytes -= size
        return session

    def _keep(self, name: str | int, session: _Session) -> None:
        self._sessions[name] = session, (size := held_bytes(session.last))
        self._bytes += size
        while self._bytes > MAX_SESSION_BYTES:
            self._bytes -= self._sessions.popitem(last=False)[1][1]


def _history(session: _Session) -> list[Message]:
    earlier = list(session.last.messages) if isinstance(session.last, RealPrompt) else []
    if earlier and not any(message["role"] == "assistant" for message in session.opening):
        earlier.append(filler(earlier[-1].get("content")))
    return earlier + session.opening


def _holds_history(ids: Sequence[int] | None, last: Outline) -> bool:
    """A trace that was recorded at a server has each turn's whole prompt, which opens as the last one did."""
    return bool(ids and last.block_ids and ids[0] == last.block_ids[0])


def _filled(ids: Sequence[int], tokens: int, block_tokens: int, key: int) -> list[int]:
    """With ids that no other session has. A partial block's differs from that of the full one that it becomes."""
    if tokens > MAX_TOKENS:
        raise ValueError(f"the session has grown past the limit of {MAX_TOKENS:,} tokens")
    starts = range(len(ids) * block_tokens, tokens, block_tokens)
    return [*ids, *(hash((key, min(start + block_tokens, tokens))) for start in starts)]
