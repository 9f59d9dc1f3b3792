"""What a client asked for, and the keyed hashes by which prompts that start alike are told."""

import hashlib
import hmac
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

_LEAST_STEP_BYTES = 256
_STEP_SHARE = 8  # a step is an eighth of the way so far, so a 30K-token prompt takes about 40 hashes
_MOST_HASHED_BYTES = 2**20
_MOST_MESSAGES = 256
_DIGEST_BYTES = 8
_encode = msgspec.json.Encoder(order="sorted").encode


class Asked(msgspec.Struct):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[dict[str, Any]] | None = None
    tools: Any = None
    tool_choice: Any = None
    chat_template_kwargs: Any = None
    cache_salt: str | None = None
    n: int | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET

    @property
    def has_one_answer(self) -> bool:
        """An engine adds up the counts of several."""
        is_batch = isinstance(self.prompt, list) and len(self.prompt) > 1 and type(self.prompt[0]) is not int
        return (self.n or 1) == 1 and not is_batch

    @property
    def lacks_usage(self) -> bool:
        return bool(self.stream and not (self.stream_options and self.stream_options.get("include_usage")))

    @property
    def prompt_text(self) -> str | None:
        prompt = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else self.prompt
        return prompt if isinstance(prompt, str) else None


decode_asked = msgspec.json.Decoder(Asked).decode


def text_of(message: dict[str, Any]) -> str | None:
    """None for a message with more than text in it."""
    content = message.get("content") or ""
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


@dataclass(frozen=True, slots=True)
class Place:
    """The end of a prefix."""

    message: int  # -1 for the tools, which come before any
    message_bytes: int
    total_bytes: int


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """Equal hashes mean equal prompts up to that place, on the same model and under the same salt."""

    hashes: list[bytes]
    places: list[tuple[int, int, int]]  # the fields of a `Place`, which is too slow to make for each
    total_bytes: int | None  # None where bytes say nothing of tokens, as with an image

    def place(self, index: int) -> Place:
        return Place(*self.places[index])


def keyed(key: bytes, text: bytes) -> str:
    return hmac.digest(key, text, "sha256")[:_DIGEST_BYTES].hex()


def fingerprint(asked: Asked, key: bytes) -> Fingerprint:
    """Hashes at the end of each message, and at steps within it that grow with the distance from its start."""
    chain = hashlib.sha256(key + _encode([asked.model, asked.cache_salt, asked.chat_template_kwargs]))
    hashes, places, total, is_text = [], [], 0, True
    for number, heading, content, is_plain in _parts(asked):
        is_text &= is_plain or number < 0
        if total < _MOST_HASHED_BYTES and number < _MOST_MESSAGES:
            chain.update(b"\xff" + heading)  # UTF-8 never holds that byte
            view, start, size = memoryview(content), 0, len(content)
            while start < size and total + start < _MOST_HASHED_BYTES:
                end = min(size, start + max(_LEAST_STEP_BYTES, start // _STEP_SHARE)) if is_plain else size
                chain.update(view[start:end])
                hashes.append(chain.digest()[:_DIGEST_BYTES])
                places.append((number, end, total + end))
                start = end
        total += len(content)
    return Fingerprint(hashes, places, total if is_text else None)


def _parts(asked: Asked) -> Iterator[tuple[int, bytes, bytes, bool]]:
    """The number, the other fields and the content of each, and whether a prefix may end within it."""
    if asked.messages is None:
        text = asked.prompt_text
        yield 0, b"", _encode(asked.prompt) if text is None else text.encode(), True
        return
    if asked.tools:
        yield -1, b"", _encode(asked.tools), False
    for number, message in enumerate(asked.messages):
        heading = _encode({**message, "content": None})
        if (text := text_of(message)) is None:
            yield number, heading, _encode(message["content"]), False
        else:
            yield number, heading, text.encode() or heading, True  # a tool call has no content
