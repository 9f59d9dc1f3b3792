"""What a workload adds to the body of a request: sampling parameters, and fields that alh does not know."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

_Penalty = Annotated[float, Meta(ge=-2, le=2)]

_OUTPUT_LENGTH = "set `tokens.output`"
_ONE_ANSWER = "alh reads one streamed answer, and its usage"
_RESERVED: tuple[tuple[tuple[str, ...], str], ...] = (
    (("model",), "use --model"),
    (("prompt", "messages"), "set `prompts`"),
    (("max_tokens", "max_completion_tokens"), _OUTPUT_LENGTH),
    (("stream", "stream_options", "n", "best_of", "echo", "use_beam_search"), _ONE_ANSWER),
)
# These would spoil the answers that sentinels and probes expect.
_STEERING = frozenset(
    {
        "allowed_token_ids", "bad_words", "grammar", "guided_choice", "guided_grammar", "guided_json",
        "guided_regex", "json_schema", "logit_bias", "min_tokens", "response_format", "stop", "stop_token_ids",
        "structured_outputs", "tool_choice", "truncate_prompt_tokens",
    }
)  # fmt: skip
# With any of these, an answer may end before `max_tokens` despite `ignore_eos`.
_ENDING = frozenset(
    {
        "ebnf", "functions", "grammar", "json_schema", "regex", "repetition_detection", "response_format", "stop",
        "stop_regex", "stop_token_ids", "structural_tag", "structured_outputs", "tools",
    }
)  # fmt: skip
_NEUTRAL = frozenset({"cache_salt", "ignore_eos", "logprobs", "metadata", "priority", "top_logprobs", "user"})
_MASK = "(hidden)"


def may_end_answer(fields: Mapping[str, object]) -> bool:
    return any(value and (name in _ENDING or name.startswith("guided_")) for name, value in fields.items())


class Sampling(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """For traffic alone. What is not given is not sent, except the temperature."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None

    @property
    def is_greedy(self) -> bool:
        penalised = (
            self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1)
        )
        return not (self.temperature or penalised)


class ExtraBody(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sent as written; null removes a field. Any value may be a secret, so no message here quotes one."""

    all: dict[str, Any] = {}
    traffic: dict[str, Any] = {}  # and its warm-up

    def __post_init__(self) -> None:
        for name in (*self.all, *self.traffic):
            for names, advice in _RESERVED:
                if name in names:
                    raise ValueError(f"alh sets `{name}` itself: {advice}")
            if name in Sampling.__struct_fields__:
                raise ValueError(f"`{name}` goes under `sampling`")
        if steering := sorted(_STEERING & self.all.keys()):
            raise ValueError(
                f"`{steering[0]}` would change what sentinels and probes answer; put it under `extra_body.traffic`"
            )
        try:
            msgspec.json.encode(self)
        except (TypeError, UnicodeEncodeError):
            raise ValueError("a key or a value cannot be sent as JSON; put it in quotes") from None

    @property
    def keeps_answers(self) -> bool:
        """A field that alh does not know may change them."""
        return self.traffic.keys() <= _NEUTRAL

    @property
    def holds_text(self) -> bool:
        return _holds_text([self.all, self.traffic])

    def masked(self) -> "ExtraBody":
        return ExtraBody(all=_masked(self.all), traffic=_masked(self.traffic))


def _holds_text(value: object) -> bool:
    """Token ids are text too, so only a flag is taken to be none."""
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, bool | None)


def _masked(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value if isinstance(value, bool | None) else _MASK for name, value in fields.items()}
