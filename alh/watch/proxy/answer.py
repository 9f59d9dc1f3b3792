"""Reads a copy of an answer as it goes by, streamed or not, in bounded memory."""

import zlib
from typing import Any

import msgspec

from alh.load.answer_text import is_degenerate, repeated_crc
from alh.load.counts import server_counts
from alh.server.completion import Completion
from alh.server.dialects.dialect import Counts
from alh.server.sse import StreamError

MAX_BODY_BYTES = 8 * 2**20  # of a request, and of an answer that is not streamed
_KEPT_CHUNKS = 128  # a loop is told by the end of the text
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class _Choice(msgspec.Struct):
    message: _Message | None = None


class _Whole(msgspec.Struct):
    choices: list[_Choice]


class Answer(Completion):
    """Raises whatever keeps it from reading on."""

    def __init__(self, is_stream: bool, encoding: str) -> None:
        super().__init__()
        self.is_stream = is_stream
        self.body = bytearray()  # unless it is a stream
        self._inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        self._dropped_chunks = 0

    def take(self, piece: bytes) -> bool:
        """Returns whether it brought a token."""
        if self._inflater:
            piece = self._inflater.decompress(piece, MAX_BODY_BYTES + 1)
        if len(self.body) + len(piece) > MAX_BODY_BYTES:
            raise StreamError("the answer is too large")
        if not self.is_stream:
            self.body += piece
            return False
        has_token = bool(self.feed(piece))
        if len(self._pieces) > 2 * _KEPT_CHUNKS:
            self._dropped_chunks += len(self._pieces) - _KEPT_CHUNKS
            del self._pieces[:-_KEPT_CHUNKS]
        self.logprobs.clear()
        self.chunk_tokens.clear()
        return has_token

    def end(self) -> None:
        if self.is_stream:
            self.feed(b"\n\n\n")
            return
        self._add(body := bytes(self.body))
        if message := msgspec.json.decode(body, type=_Whole).choices[0].message:
            self._pieces = [message.reasoning or message.reasoning_content or "", message.content or ""]
            self.calls_tools = bool(message.tool_calls)

    def figures(self, is_speculating: bool) -> dict[str, Any]:
        """As fields of a record. The text's own checksum is left out, since it has no key."""
        counts, text = server_counts(self, is_speculating) or Counts(), self.text
        kept_share = len(self._pieces) / (len(self._pieces) + self._dropped_chunks or 1)
        # Tokens with no piece of text at all are reasoning that the client asked not to be sent.
        tokens = 0 if self.calls_tools or not text else round((self.output_tokens or 0) * kept_share)
        loops = is_degenerate(text, tokens)
        return {
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "output_tokens": self.output_tokens,
            "spec_steps": counts.steps,
            "accepted_tokens": counts.accepted,
            "acceptance_histogram": counts.histogram,
            "is_degenerate": loops,
            "repeated_crc": repeated_crc(text, tokens) if loops else None,
        }
