"""The parts of a streamed chunk that alh reads of every server. An engine's own counts are in its dialect."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

MAX_COUNT = 2**40
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
_NULL = Raw(b"null")


class ChunkPart(Struct, gc=False):
    """Chunks hold no cycles, so the garbage collector need not track them."""


class _Delta(ChunkPart):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: object = None


class Choice(ChunkPart):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    logprobs: Raw = _NULL  # read apart, so that a form that alh does not know fails no request
    stop_reason: object = None  # vLLM's: the stop string or token, which is never the end-of-sequence one


class _PromptDetails(ChunkPart):
    cached_tokens: Count | None = None


class Usage(ChunkPart):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class StreamChunk(ChunkPart, rename={"kind": "object"}):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: object = None
    kind: object = None
