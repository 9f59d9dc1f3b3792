"""Reads one streamed completion, from either API, into its text and counts."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from alh.load.sse import StreamError

Count = Annotated[int, Meta(ge=0, le=2**40)]


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Count | None = None


class _Usage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class Speculation(Struct):
    num_spec_steps: Count
    num_accepted_draft_tokens: Count
    acceptance_histogram: tuple[Count, ...] | None = None


class _Metrics(Struct):
    speculative_decoding: Speculation | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    metrics: _Metrics | None = None
    error: object = None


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


class Completion:
    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None
        self.speculation: Speculation | None = None  # the server's own counts
        self.chunk_tokens: list[int] = []  # tokens in each chunk, where each chunk carries usage
        self._pieces: list[str] = []
        self._finished = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, data: bytes) -> bool:
        """Take one event, and say whether it carried a token."""
        if data in (b"[DONE]", b""):
            return False
        try:
            chunk = msgspec.json.decode(data, type=_Chunk)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise StreamError(f"unreadable event: {error}") from None
        if chunk.error:
            raise StreamError(f"error in the stream: {error_message(data)}")
        if chunk.metrics and chunk.metrics.speculative_decoding:
            self.speculation = chunk.metrics.speculative_decoding
        new_tokens = self._add_usage(chunk.usage) if chunk.usage else 0
        if not chunk.choices:
            return False
        if new_tokens > 0:
            self.chunk_tokens.append(new_tokens)
        return self._add_choice(chunk.choices[0]) or new_tokens > 0

    def require_finished(self) -> None:
        if not self._finished:
            raise StreamError("the stream ended before the completion did")

    def _add_usage(self, usage: _Usage) -> int:
        if usage.prompt_tokens is not None:
            self.prompt_tokens = usage.prompt_tokens
        if usage.prompt_tokens_details:
            self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if usage.completion_tokens is None:
            return 0
        earlier, self.output_tokens = self.output_tokens or 0, usage.completion_tokens
        return self.output_tokens - earlier

    def _add_choice(self, choice: _Choice) -> bool:
        if choice.finish_reason in ("abort", "error"):
            raise StreamError(f"the server ended the completion with `{choice.finish_reason}`")
        self._finished |= bool(choice.finish_reason)
        text = choice.text or ""
        if delta := choice.delta:
            # Some releases send the same reasoning under both names.
            text += (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
        self._pieces.append(text)
        return bool(text)
