"""One request, and its bytes on the wire."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from secrets import token_hex

from msgspec import Raw
from msgspec.json import encode

from alh.server.logprobs import logprob_fields
from alh.workload.prompt import Message, Prompt

_KEPT_BYTES = 32 * 1024 * 1024  # twice what the 60 prefixes of 30K tokens in `skewed-30k` take
_LEAST_KEPT_CHARACTERS = 2048  # a shorter text is encoded as fast as it is looked up
_GAP = b"\0"  # where a long text goes. JSON never holds this byte

_Filling = tuple[bytes, memoryview]  # of a gap: a kept prefix, and its tail


class EncodedPrefixes:
    """The JSON of the long texts that many prompts share. The least recently used makes room."""

    def __init__(self, limit_bytes: int = _KEPT_BYTES) -> None:
        self.held_bytes = 0
        self._limit_bytes = limit_bytes
        self._encoded: OrderedDict[str, bytes] = OrderedDict()

    def string(self, prefix: str, tail: str, fillings: list[_Filling]) -> str | Raw:
        """`prefix + tail` for the encoder, or else a gap, whose filling is added to `fillings`."""
        if len(prefix) < _LEAST_KEPT_CHARACTERS or not self._limit_bytes:
            return prefix + tail
        if (opening := self._encoded.get(prefix)) is None:
            opening = self._keep(prefix)
        else:
            self._encoded.move_to_end(prefix)
        fillings.append((opening, memoryview(encode(tail))[1:]))
        return Raw(_GAP)

    def _keep(self, prefix: str) -> bytes:
        opening = self._encoded[prefix] = encode(prefix)[:-1]  # without the closing quote
        self.held_bytes += len(prefix) + len(opening)
        while self.held_bytes > self._limit_bytes:
            self.held_bytes -= sum(map(len, self._encoded.popitem(last=False)))
        return opening


@dataclass(slots=True)
class Request:
    model: str
    api: str
    prompt: Prompt
    usage_per_chunk: bool = False
    asks_logprobs: bool = False
    cancel_after_s: float | None = None  # from the response's headers; a token that comes sooner ends it too
    cache_salt: str | None = None
    # The id tells the proxy and the plugin that this is none of the users' traffic.
    request_id: str = field(default_factory=lambda: f"alh.probe..{token_hex(8)}")
    rank: int | None = None  # pins it to one of vLLM's data-parallel engines
    fields: Mapping[str, object] = field(default_factory=dict)  # under the prompt's; None removes a field
    prefixes: EncodedPrefixes = field(default_factory=lambda: EncodedPrefixes(limit_bytes=0))

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.api == "chat" else "/v1/completions"

    def headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self.request_id}
        if self.rank is not None:
            headers["X-data-parallel-rank"] = str(self.rank)
        return headers

    def settings(self) -> dict[str, object]:
        """The fields that steer the answer."""
        prompt = self.prompt
        stream_options = {"include_usage": True}
        if self.usage_per_chunk:
            stream_options["continuous_usage_stats"] = True
        usual: dict[str, object] = {
            "max_tokens": prompt.max_tokens,
            "temperature": prompt.temperature,
            "ignore_eos": True,
            "stream_options": stream_options,
        }
        if self.asks_logprobs:
            usual |= logprob_fields(self.api)
        if not (self.fields or prompt.body):
            return usual
        return {
            name: value
            for name, value in {**usual, **self.fields, **prompt.body}.items()
            if value is not None
        }

    def body(self) -> bytes:
        prompt, body = self.prompt, self.settings()
        body["model"], body["stream"] = self.model, True
        if self.cache_salt:
            body["cache_salt"] = self.cache_salt
        fillings: list[_Filling] = []
        if self.api == "chat":
            body["messages"] = self._messages(fillings)
        else:
            body["prompt"] = prompt.token_ids or self.prefixes.string(prompt.prefix, prompt.tail, fillings)
        # One copy of a long prefix. With more, the allocator returns pages and faults them in for every request.
        first, *rest = encode(body).split(_GAP)
        pieces: list[bytes | memoryview] = [first]
        for filling, after in zip(fillings, rest, strict=True):
            pieces += *filling, after
        return b"".join(pieces)

    def _messages(self, fillings: list[_Filling]) -> list[Message]:
        prompt, messages = self.prompt, list(self.prompt.messages)
        if prompt.system is not None:
            messages.insert(
                0, {"role": "system", "content": self.prefixes.string(prompt.system, "", fillings)}
            )
        if prompt.prefix or prompt.tail or not prompt.messages:
            content = self.prefixes.string(prompt.prefix, prompt.tail, fillings)
            messages.append({"role": "user", "content": content})
        return messages
