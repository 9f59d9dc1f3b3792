"""Reads one streamed completion, from either API, into its text and counts."""

import re
from dataclasses import dataclass

import msgspec

from alh.server.chunks import MAX_COUNT, Choice, LlamaCppTimings, SglangCounts, StreamChunk, Usage
from alh.server.sse import EventSplitter, ReportedError, StreamError

MAX_STREAM_BYTES = 256 * 1024 * 1024
# A gateway may send a token a character at a time, and a model's reasoning may not count towards `max_tokens`.
_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 16, 2**16
_FAILED = ("abort", "error", "cancelled")
_ERROR_TYPE = re.compile(r"[A-Z][A-Za-z]{0,40}(Error|Exception)|[a-z_]{1,40}_error")
_decode_chunk = msgspec.json.Decoder(StreamChunk).decode


@dataclass(frozen=True, slots=True)
class Counts:
    steps: int | None = None
    accepted: int | None = None
    histogram: tuple[int, ...] | None = None
    estimated: bool = False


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


class Completion:
    """Raises `StreamError` as soon as the stream cannot be a successful completion."""

    def __init__(self, max_tokens: int = 0) -> None:
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None
        self.speculation: Counts | None = None  # the server's own counts
        self.tokens_per_step: float | None = (
            None  # TensorRT-LLM's average, which is 1 with no speculation too
        )
        self.has_timings = False  # llama.cpp's, which hold counts whenever there was a draft
        self.chunk_tokens: list[int] = []  # tokens in each chunk, where each chunk carries usage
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

    def feed(self, piece: bytes) -> bool:
        """Take the next bytes of the stream, and say whether they brought a token."""
        before = len(self._pieces)
        self._bytes += len(piece)
        if self._bytes > MAX_STREAM_BYTES:
            raise StreamError(f"the stream is longer than the limit of {MAX_STREAM_BYTES // 2**20} MiB")
        if before > self._most_pieces:
            raise StreamError(f"the stream is still going after {before:,} chunks, far past max_tokens")
        for data in self._splitter.feed(piece):
            self._add(data)
        return len(self._pieces) > before

    def close(self) -> None:
        self.feed(b"\n\n\n")  # a server may leave out the blank line after its last event
        if not self.finish_reason:
            raise StreamError("the stream ended before the completion did")

    def _add(self, data: bytes) -> None:
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if (word := data.strip()) not in (b"", b"[DONE]"):
                raise StreamError(f"unreadable event: {error}") from None
            self.is_whole |= bool(self.finish_reason and word)
            return
        if chunk.error or chunk.kind == "error":
            raise ReportedError(data)
        new_tokens = 0 if chunk.usage is None else self._add_usage(chunk.usage)
        if chunk.choices:
            self._add_choice(chunk.choices[0], new_tokens)
        if chunk.metrics and (vllm := chunk.metrics.speculative_decoding):
            self._add_counts(vllm.num_spec_steps, vllm.num_accepted_draft_tokens, vllm.acceptance_histogram)
        if chunk.sglext and (details := chunk.sglext.spec_tokens_details):
            own = details if isinstance(details, SglangCounts) else details[0]
            self._add_counts(
                own.spec_verify_ct, own.spec_num_correct_drafts, own.spec_correct_drafts_histogram
            )
        if chunk.timings:
            self._add_timings(chunk.timings)

    def _add_usage(self, usage: Usage) -> int:
        if usage.prompt_tokens is not None:
            self.prompt_tokens = usage.prompt_tokens
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens is None:
            return 0
        earlier, self.output_tokens = self.output_tokens or 0, usage.completion_tokens
        return self.output_tokens - earlier

    def _add_choice(self, choice: Choice, new_tokens: int) -> None:
        if choice.finish_reason:
            if choice.finish_reason in _FAILED:
                raise StreamError(f"the server ended the completion with `{choice.finish_reason}`")
            self.finish_reason = choice.finish_reason
            self.has_stop_reason = choice.stop_reason is not None or choice.finish_reason == "tool_calls"
        text, delta = choice.text or "", choice.delta
        if delta:
            # Some releases send the same reasoning under both names.
            text += (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
        if new_tokens > 0:
            self.chunk_tokens.append(new_tokens)
        if text or new_tokens > 0 or (delta and delta.tool_calls):
            self._pieces.append(text)
        if choice.avg_decoded_tokens_per_iter:
            self.tokens_per_step = choice.avg_decoded_tokens_per_iter
        if own := choice.speculative_decoding:
            self._add_counts(own.num_spec_steps, own.total_accepted_draft_tokens, own.acceptance_histogram)

    def _add_timings(self, timings: LlamaCppTimings) -> None:
        self.has_timings = True
        if self.cached_tokens is None and timings.cache_n is not None and 0 <= timings.cache_n <= MAX_COUNT:
            self.cached_tokens = timings.cache_n
        tokens, accepted = timings.predicted_n or 0, timings.draft_n_accepted
        if timings.draft_n and accepted is not None and accepted < tokens <= MAX_COUNT:
            # It counts no steps, but each token that was not an accepted draft took one.
            self._add_counts(tokens - accepted, accepted, None)

    def _add_counts(self, steps: int | None, accepted: int | None, histogram: tuple[int, ...] | None) -> None:
        if steps is not None and accepted is not None:
            self.speculation = Counts(steps, accepted, histogram or None)
