"""Splits a byte stream into server-sent events, wherever the reads happen to fall."""

from codecs import BOM_UTF8

MAX_EVENT_BYTES = 16 * 1024 * 1024
_CR, _LF = b"\r\n"  # as numbers, which `in` finds several times faster


class StreamError(Exception):
    """The response is not a well-formed, successful completion."""


class AbortedError(StreamError):
    """The server gave a finish reason that means a failure."""


class ReportedError(StreamError):
    """The server itself said that the request failed. `body` holds its words, which may quote the prompt."""

    def __init__(self, body: bytes, kind: str = "error in the stream") -> None:
        super().__init__(kind)
        self.body = body


class EventSplitter:
    """Follows the HTML standard's event-stream format, keeping only each event's data."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        if piece and (self._after_cr or _CR in piece):
            piece = self._with_plain_line_ends(piece)
        if self._unfinished:
            searched = len(self._unfinished) - 1
            self._unfinished += piece
            if self._unfinished.find(b"\n\n", searched) < 0:
                _refuse_oversized(self._unfinished)
                return []
            piece = bytes(self._unfinished)
            self._unfinished.clear()
        events = piece.split(b"\n\n")
        if len(piece) > MAX_EVENT_BYTES:
            _refuse_oversized(max(events, key=len))
        self._unfinished += events.pop()
        # Nearly every event is one line of data.
        return [e[6:] if e.startswith(b"data: ") and _LF not in e else _data_of(e) for e in events]

    def _with_plain_line_ends(self, piece: bytes) -> bytes:
        # A CRLF that is split across reads is one line end, not two.
        rest = piece.removeprefix(b"\n") if self._after_cr else piece
        self._after_cr = piece.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _refuse_oversized(event: bytes | bytearray) -> None:
    if len(event) > MAX_EVENT_BYTES:
        raise StreamError(f"an event is larger than the limit of {MAX_EVENT_BYTES // 2**20} MiB")


def _data_of(event: bytes) -> bytes:
    """Empty for a comment or a keep-alive."""
    data, is_error = [], False
    for line in event.removeprefix(BOM_UTF8).split(b"\n"):
        name, _, value = line.partition(b":")
        if name in (b"data", b"error"):  # older llama.cpp reports a failure in a field of its own
            data.append(value.strip())
        is_error |= name == b"error" or (name == b"event" and value.strip() == b"error")
    if is_error:
        raise ReportedError(b"\n".join(data))
    return b"\n".join(data)
