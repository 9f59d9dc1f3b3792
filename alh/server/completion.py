"""Reads one streamed completion, from either API, into its text and counts."""

import re

import msgspec

from alh.server.chunks import Choice, StreamChunk, Usage
from alh.server.dialects import DIALECTS
from alh.server.dialects.dialect import ReportedCounts
from alh.server.sse import AbortedError, EventSplitter, ReportedError, StreamError

MAX_STREAM_BYTES = 256 * 1024 * 1024
# A gateway may send a token a character at a time, and a model's reasoning may not count towards `max_tokens`.
_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 16, 2**16
_FAILED = ("abort", "error", "cancelled")
_ERROR_TYPE = re.compile(r"[A-Z][A-Za-z]{0,40}(Error|Exception)|[a-z_]{1,40}_error")
_decode_chunk = msgspec.json.Decoder(StreamChunk).decode


def error_message(body: bytes) -> str:
    """The message in an error body, whichever of its shapes the server uses."""
    try:
        message = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(message, dict):
            message = message.get(key, message)
    return str(message)


def error_type(body: bytes) -> str | None:
    """The `type` in an error body, if it reads like one, such as `BadRequestError`."""
    try:
        error = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    match error:
        case {"error": {"type": str(name)}} | {"type": str(name)} if _ERROR_TYPE.fullmatch(name):
            return name
    return None


class Completion(ReportedCounts):
    """Raises `StreamError` as soon as the stream cannot be a successful completion."""

    def __init__(self, max_tokens: int = 0) -> None:
        self.prompt_tokens: int | None = None
        self.output_tokens: int | None = None
        self.chunk_tokens: list[int] = []  # tokens in each chunk, where each chunk carries usage
        self.logprobs: list[msgspec.Raw] = []  # of each chunk that has them
        self.calls_tools = False
        self.finish_reason: str | None = None
        self.has_stop_reason = False
        self.is_whole = False  # it finished, and the server has said that nothing follows
        self._splitter = EventSplitter()
        self._pieces: list[str] = []  # one for each chunk with a token
        self._most_pieces = _CHUNKS_PER_TOKEN * max_tokens + _SPARE_CHUNKS
        self._bytes = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def chunks(self) -> int:
        """Those that brought a token."""
        return len(self._pieces)

    def feed(self, piece: bytes) -> int:
        """Take the next bytes of the stream, and say how many chunks with a token they brought."""
        before = len(self._pieces)
        self._bytes += len(piece)
        if self._bytes > MAX_STREAM_BYTES:
            raise StreamError(f"the stream is longer than the limit of {MAX_STREAM_BYTES // 2**20} MiB")
        if before > self._most_pieces:
            raise StreamError(f"the stream is still going after {before:,} chunks, far past max_tokens")
        for data in self._splitter.feed(piece):
            self._add(data)
        return len(self._pieces) - before

    def close(self) -> None:
        if not self.is_whole:
            self.feed(b"\n\n\n")  # a server may leave out the blank line after its last event
        if not self.finish_reason:
            raise StreamError("the stream ended before the completion did")

    def _add(self, data: bytes) -> None:
        if (word := data.strip()) in (b"", b"[DONE]"):
            self.is_whole |= bool(self.finish_reason and word)
            return
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StreamError(f"unreadable event: {error}") from None
        if chunk.error or chunk.kind == "error":
            raise ReportedError(data)
        new_tokens = 0 if chunk.usage is None else self._add_usage(chunk.usage)
        if chunk.choices:
            self._add_choice(chunk.choices[0], new_tokens)
        if self.finish_reason or not chunk.choices:  # counts are totals, so they come at the end
            self._read_counts(data)

    def _add_usage(self, usage: Usage) -> int:
        if usage.prompt_tokens is not None:
            self.prompt_tokens = usage.prompt_tokens
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens is None:
            return 0
        earlier, self.output_tokens = self.output_tokens, usage.completion_tokens
        if (
            earlier is None and self._pieces
        ):  # the whole answer's usage, which LiteLLM sends with an empty choice
            return 0
        return self.output_tokens - (earlier or 0)

    def _add_choice(self, choice: Choice, new_tokens: int) -> None:
        if choice.finish_reason:
            if choice.finish_reason in _FAILED:
                raise AbortedError(f"the server ended the completion with `{choice.finish_reason}`")
            self.finish_reason = choice.finish_reason
            self.has_stop_reason = choice.stop_reason is not None or choice.finish_reason == "tool_calls"
        text, delta = choice.text or "", choice.delta
        if delta:
            # Some releases send the same reasoning under both names.
            text += (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
            self.calls_tools |= bool(delta.tool_calls)
        if len(choice.logprobs) > len("null"):
            self.logprobs.append(choice.logprobs)
        if new_tokens > 0:
            self.chunk_tokens.append(new_tokens)
        if text or new_tokens > 0 or (delta and delta.tool_calls):
            self._pieces.append(text)

    def _read_counts(self, data: bytes) -> None:
        earlier = self.speculation
        try:
            for dialect in DIALECTS:
                if self.speculation is earlier and data.find(dialect.counts_marker) >= 0:
                    dialect.read_counts(data, self)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StreamError(f"unreadable event: {error}") from None
