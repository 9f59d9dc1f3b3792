"""Splits a byte stream into server-sent events, wherever the reads happen to fall."""

MAX_EVENT_BYTES = 16 * 1024 * 1024


class StreamError(Exception):
    """The response is not a well-formed, successful completion."""


class EventSplitter:
    """Follows the HTML standard's event-stream format, keeping only each event's data."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        if not piece:
            return []
        # A CRLF that is split across reads is one line end, not two.
        lines = (piece.removeprefix(b"\n") if self._after_cr else piece).splitlines(keepends=True)
        self._after_cr = piece.endswith(b"\r")
        events = []
        for line in lines:
            if not line.endswith((b"\n", b"\r")):
                self._partial_line += line
                break
            if self._partial_line:
                line = bytes(self._partial_line) + line
                self._partial_line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
                self._data_bytes += len(line)
            elif self._data and line.isspace():
                events.append(b"\n".join(self._data))
                self._data, self._data_bytes = [], 0
        if self._data_bytes + len(self._partial_line) > MAX_EVENT_BYTES:
            raise StreamError(f"an event is larger than the limit of {MAX_EVENT_BYTES // 2**20} MiB")
        return events

    def close(self) -> list[bytes]:
        """The last event, from a server that left out the blank line after it."""
        return self.feed(b"\n\n\n")
