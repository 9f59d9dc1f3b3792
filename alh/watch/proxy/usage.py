"""Asks for the usage of a stream whose client did not, and takes that out again.

Asking changes more than the last event. vLLM moves `system_fingerprint` there from the event with the finish reason,
and OpenAI's API puts `"usage":null` in every other. So alh first lets a stream pass as it is, to learn what a client
gets of this server, and makes the later ones look like that.
"""

import re
from dataclasses import dataclass

import msgspec

from alh.server.sse import MAX_EVENT_BYTES, EventSplitter
from alh.watch.proxy.asked import Asked

_RELEARN_STREAMS = 1000
_MOST_KINDS = 256
_NOTABLE = re.compile(rb'"usage": ?\{|"finish_reason": ?"')  # within a string, the quotes would be escaped
_NULL_USAGE = re.compile(rb', ?"usage": ?null|"usage": ?null, ?')
_NULL = msgspec.Raw(b"null")
_Fields = dict[str, msgspec.Raw]
_decode_fields = msgspec.json.Decoder(_Fields).decode

Kind = tuple[str, str | None]  # a route and a model, since a gateway may have another engine for each


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, object] | None = None
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.finish_reason or any((self.delta or {}).values()))


_decode_choices = msgspec.json.Decoder(list[_Choice] | None).decode


@dataclass(slots=True)
class PlainStream:
    """How a server streams when it is not asked for usage."""

    may_ask: bool = True
    has_null_usage: bool = False
    closing_fields: tuple[str, ...] = ()  # of the event with the finish reason
    event_end: bytes = b"\n\n"
    streams: int = 0  # since this was learned


class PlainStreams:
    def __init__(self) -> None:
        self._known: dict[Kind, PlainStream] = {}

    def recall(self, kind: Kind) -> PlainStream | None:
        """None when it is time to look, or to look again."""
        if plain := self._known.get(kind):
            plain.streams += 1
        return plain if plain and plain.streams % _RELEARN_STREAMS else None

    def learn(self, kind: Kind, plain: PlainStream) -> None:
        if len(self._known) >= _MOST_KINDS:
            self._known.clear()
        self._known[kind] = plain

    def forget(self) -> None:
        """A server that went away may come back as another release."""
        self._known.clear()


class PlainStreamReader:
    def __init__(self) -> None:
        self.plain = PlainStream()
        self._splitter = EventSplitter()

    def feed(self, piece: bytes) -> None:
        plain = self.plain
        if b"\r" in piece:
            plain.event_end = b"\r\n\r\n"
        for data in self._splitter.feed(piece):
            fields, choices = _parse(data)
            plain.has_null_usage |= fields.get("usage") == _NULL
            plain.may_ask &= fields.get("usage", _NULL) == _NULL  # else it comes unasked
            if any(choice.finish_reason for choice in choices):
                plain.closing_fields = tuple(name for name, value in fields.items() if value != _NULL)


def asking_usage(body: bytes, asked: Asked) -> bytes:
    """Every other field stays as the client wrote it."""
    if asked.stream_options is msgspec.UNSET:
        return body.replace(b"{", b'{"stream_options":{"include_usage":true},', 1)
    options = {**(asked.stream_options or {}), "include_usage": True}
    options.pop("continuous_usage_stats", None)  # it did nothing without the other
    return msgspec.json.encode({**_decode_fields(body), "stream_options": options})


class UsageRemover:
    """Passes on each event as soon as it is whole. What it cannot read, it leaves as it is."""

    def __init__(self, plain: PlainStream) -> None:
        self.held = b""  # the closing event, while it waits for the fields that moved to the next
        self._plain = plain
        self._moved: list[str] = []
        self._unfinished = b""

    def feed(self, piece: bytes) -> bytes:
        end = self._plain.event_end
        events, found, self._unfinished = (self._unfinished + piece).rpartition(end)
        if len(self._unfinished) > MAX_EVENT_BYTES:
            return self.release() + events + found + self.close()
        if not self._plain.has_null_usage and b'"usage"' in events:
            events = _NULL_USAGE.sub(b"", events)
        if found and (self.held or _NOTABLE.search(events)):
            return b"".join([self._take(event + end) for event in events.split(end)])
        return events + found

    def release(self) -> bytes:
        held, self.held = self.held, b""
        return held

    def close(self) -> bytes:
        last, self._unfinished = self._unfinished, b""
        return self._take(last) + self.release()

    def _take(self, event: bytes) -> bytes:
        if not _NOTABLE.search(event):
            return self.release() + event
        start, end = event.find(b"{"), event.rfind(b"}") + 1
        fields, choices = _parse(event[start:end])
        if fields.get("usage", _NULL) == _NULL:
            earlier = self.release()
            self._moved = [name for name in self._plain.closing_fields if name not in fields]
            if self._moved and any(choice.finish_reason for choice in choices):
                self.held, event = event, b""
            return earlier + event
        if all(choice.is_empty for choice in choices):
            return self._with_moved_fields(self.release(), fields)
        del fields["usage"]
        if self._plain.has_null_usage:
            fields["usage"] = _NULL
        return self.release() + event[:start] + msgspec.json.encode(fields) + event[end:]

    def _with_moved_fields(self, closing: bytes, fields: _Fields) -> bytes:
        head, brace, tail = closing.rpartition(b"}")
        space = b" " if b'"choices": ' in closing else b""
        moved = (
            b",%s%s:%s%s" % (space, msgspec.json.encode(name), space, bytes(fields[name]))
            for name in self._moved
            if closing and name in fields
        )
        return head + b"".join(moved) + brace + tail


def _parse(data: bytes) -> tuple[_Fields, list[_Choice]]:
    try:
        fields = _decode_fields(data)
        return fields, _decode_choices(fields.get("choices", _NULL)) or []
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}, []
