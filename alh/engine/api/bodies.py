"""The request bodies. Unknown fields are ignored, as in vLLM; known ones that cannot work are refused."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from alh.engine.api.errors import ApiError

MAX_CHOICES = 128
MAX_LOGPROBS = 20  # vLLM's default limit

Positive = Annotated[int, Meta(ge=1)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
StopText = Annotated[str, Meta(min_length=1, max_length=1024)]
_Body = TypeVar("_Body")


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Positive | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1000)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopText | Annotated[list[StopText], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class CompletionBody(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]] = ""
    max_tokens: Positive | None = 16
    add_special_tokens: bool = True
    logprobs: TopCount | bool | None = None

    @property
    def top_count(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: str
    content: str | list[TextPart] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class ChatBody(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    add_generation_prompt: bool = True
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None


class TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True


class _Unsupported(Struct):
    """Fields that would change the answer. The defaults are the values that do not."""

    prompt_logprobs: Any = None
    echo: Any = False
    suffix: Any = ""
    include_stop_str_in_output: Any = False
    min_tokens: Any = 0
    min_p: Any = 0
    presence_penalty: Any = 0
    frequency_penalty: Any = 0
    repetition_penalty: Any = 1
    logit_bias: Any = {}
    bad_words: Any = []
    allowed_token_ids: Any = None
    use_beam_search: Any = False
    truncate_prompt_tokens: Any = None
    continue_final_message: Any = False
    tools: Any = []
    structured_outputs: Any = None
    response_format: Any = msgspec.field(default_factory=lambda: {"type": "text"})


def parse_body(raw: bytes, kind: type[_Body]) -> _Body:
    try:
        body = msgspec.json.decode(raw, type=kind)
        extras = msgspec.json.decode(raw, type=_Unsupported)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"Invalid request body: {error}") from None
    harmless = _Unsupported()
    for name in _Unsupported.__struct_fields__:
        if getattr(extras, name) not in (None, getattr(harmless, name)):
            raise ApiError(f"The embedded engine does not support `{name}`.", name)
    if isinstance(body, Generation) and body.stream_options and not body.stream:
        raise ApiError("`stream_options` needs `stream` to be true.", "stream_options")
    return body
