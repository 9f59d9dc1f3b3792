"""A case is a prompt, the features that it is sent with, and its place in a schedule. Here it becomes a request."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from random import Random

from alh.canary import ADAPTER_MARKS
from alh.canary.oracle import allowed_steps
from alh.canary.vocabulary import IS, TOKEN_IDS
from alh.fuzz.oracles import Json
from alh.fuzz.player import DRAIN, ON_HEADERS, ON_SENDING
from alh.fuzz.prompts import CanaryPrefix, ListPrefix, Prefix, Text

_COLOURS = ("red", "green", "blue")
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": _COLOURS}},
    "required": ["colour"],
    "additionalProperties": False,
}
_SCHEMA_TOKENS = 48
_TEMPLATE_TOKENS = 256  # of room, for a chat template and a tool


class Feature(StrEnum):
    CHAT = "chat"
    TOKEN_IDS = "token-ids"
    UNSTREAMED = "unstreamed"
    SALT = "salt"
    STOP = "stop"
    N = "n"
    MIN_TOKENS = "min-tokens"
    PENALTIES = "penalties"
    LOGPROBS = "logprobs"
    SAMPLING = "sampling"
    JSON_SCHEMA = "json-schema"
    TOOLS = "tools"
    LORA = "lora"
    CANCEL = "cancel"
    RESET = "reset"  # of the prefix cache, in place of a request


CONSTRAINED = frozenset({Feature.JSON_SCHEMA, Feature.TOOLS})
MOVES_LOGITS = frozenset({Feature.SAMPLING, Feature.N, Feature.PENALTIES})
# Older releases make no drafts for a request with some of the others.
_ALWAYS_DRAFTED = frozenset({Feature.CHAT, Feature.TOKEN_IDS, Feature.SALT})


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is known of the server that is being fuzzed."""

    model: str
    is_canary: bool
    longest_words: int  # of a prompt
    tokens_per_word: float = 1.0
    block_tokens: int = 16
    chunk_tokens: tuple[int, ...] = (512, 1024, 2048)  # where a prefill may be split
    cache_tokens: int | None = None
    draft_tokens: int | None = None  # only where the drafter is the canary's
    counts_steps: bool = True  # else chunks stand in for them
    counts_usage: bool = True
    adapters: tuple[str, ...] = ()
    reset_route: str = ""
    body: Mapping[str, object] = field(default_factory=dict)  # laid over each request's; None removes a field

    def prefix(self, seed: int, words: int) -> Prefix:
        return (CanaryPrefix if self.is_canary else ListPrefix)(seed, words)


@dataclass(frozen=True)
class Case:
    text: Text
    max_tokens: int
    features: frozenset[Feature] = frozenset()
    dice: int = 0  # seeds each feature's values, which so stay the same when another is taken away
    wait: int = DRAIN
    salt: str = "salt"

    def without(self, features: frozenset[Feature]) -> "Case":
        return replace(self, features=self.features - features)

    def rng(self, feature: Feature) -> Random:
        return Random(f"{self.dice}/{feature}")


def request_of(case: Case, subject: Subject, trusts_answer: bool = True) -> Json:
    """As the player takes it."""
    has = case.features.__contains__
    if has(Feature.RESET):
        return {"wait": case.wait, "path": subject.reset_route, "body": {}}
    if has(Feature.LORA):
        mark = ADAPTER_MARKS.get(_adapter(case, subject)) if subject.is_canary else None
        trusts_answer &= mark is not None
        answer = tuple(mark if mark and word == IS else word for word in case.text.answer)
        case = replace(case, text=replace(case.text, answer=answer))
    is_chat = has(Feature.CHAT) or has(Feature.TOOLS)
    body = _body(case, subject, is_chat)
    tokens = round(len(case.text.prompt) * subject.tokens_per_word) + _TEMPLATE_TOKENS * has(Feature.TOOLS)
    request = {
        "wait": case.wait,
        "path": "/v1/chat/completions" if is_chat else "/v1/completions",
        "body": body,
        "expect": _expected(case, subject, body, trusts_answer),
        "room_tokens": (tokens + body["max_tokens"] + 2 * subject.block_tokens) * body.get("n", 1),
    }
    if has(Feature.CANCEL):
        stages = (ON_SENDING, ON_HEADERS, 1, 2, case.max_tokens // 4) if body["stream"] else (ON_SENDING,)
        request["hang_up"] = case.rng(Feature.CANCEL).choice(stages)
    if not has(Feature.TOOLS):
        # Another model's chat template, or an adapter, makes it another prompt.
        way = f"{body['model']}/{is_chat and not subject.is_canary}"
        request["cache"] = {
            "prompt": zlib.crc32("".join((way, *case.text.prompt)).encode()),
            "prefix": f"{way}/{case.text.prefix}",
            "prefix_tokens": int(case.text.prefix_words * (1 if subject.is_canary else 0.9)),
        }
    return request


def _body(case: Case, subject: Subject, is_chat: bool) -> Json:
    has, prompt = case.features.__contains__, "".join(case.text.prompt)
    body: Json = {"model": subject.model, "max_tokens": case.max_tokens, "temperature": 0, "ignore_eos": True}
    body["stream"] = not has(Feature.UNSTREAMED)
    body |= subject.body
    body["stream_options"] = {"include_usage": True} if body["stream"] else None
    for feature in Feature:
        if has(feature):
            body |= _fields(feature, case, subject, is_chat)
    if is_chat:
        body["messages"] = [{"role": "user", "content": prompt}]
    else:
        body["prompt"] = [TOKEN_IDS[word] for word in case.text.prompt] if has(Feature.TOKEN_IDS) else prompt
    return {name: value for name, value in body.items() if value is not None}


def _fields(feature: Feature, case: Case, subject: Subject, is_chat: bool) -> Json:
    """Mild enough to leave the canary's answer as it is."""
    rng = case.rng(feature)
    constrained: Json = {"max_tokens": _SCHEMA_TOKENS, "ignore_eos": None}
    match feature:
        case Feature.SALT:
            return {"cache_salt": case.salt}
        case Feature.STOP:
            return {"stop": [_stop(case)]}
        case Feature.N:
            return {"n": rng.randint(2, 3), "temperature": 0.3}  # vLLM refuses several greedy choices
        case Feature.MIN_TOKENS:
            words = len(_answer(case).split())
            return {"min_tokens": rng.randint(1, words) if Feature.STOP not in case.features else words // 2}
        case Feature.PENALTIES:
            return {"presence_penalty": 0.05, "frequency_penalty": 0.01}
        case Feature.LOGPROBS:
            top = rng.randint(0, 4)
            return {"logprobs": True, "top_logprobs": top} if is_chat else {"logprobs": top}
        case Feature.SAMPLING:
            return {"temperature": 0.4, "top_p": rng.choice((None, 0.9)), "seed": rng.choice((None, 7))}
        case Feature.JSON_SCHEMA:
            schema = {"name": "pick", "schema": _SCHEMA}
            return constrained | {"response_format": {"type": "json_schema", "json_schema": schema}}
        case Feature.TOOLS:
            tool = {"type": "function", "function": {"name": "pick", "parameters": _SCHEMA}}
            return constrained | {"tools": [tool], "tool_choice": tool | {"function": {"name": "pick"}}}
        case Feature.LORA:
            return {"model": _adapter(case, subject)}
    return {}


def _adapter(case: Case, subject: Subject) -> str:
    return case.rng(Feature.LORA).choice(subject.adapters)


def _stop(case: Case) -> str:
    """A word of the answer, two of them, or a piece that starts and ends inside a token."""
    rng = case.rng(Feature.STOP)
    at = rng.randrange(case.max_tokens)
    words = case.text.answer[at : min(at + rng.randint(1, 2), case.max_tokens)]
    return "".join(words)[1:-1] if len(words) > 1 and rng.random() < 0.5 else "".join(words)


def _answer(case: Case) -> str:
    whole = "".join(case.text.answer[: case.max_tokens])
    return whole.partition(_stop(case))[0] if Feature.STOP in case.features else whole


def _expected(case: Case, subject: Subject, body: Json, trusts_answer: bool) -> Json:
    has, choices = case.features.__contains__, body.get("n", 1)
    expect: Json = {}
    is_known = trusts_answer and not case.features & CONSTRAINED
    is_whole = subject.is_canary and is_known and not has(Feature.STOP)
    if subject.counts_usage:
        most = body["max_tokens"] * choices
        expect["output_tokens"] = [most if is_whole else 0, most]
    if case.features & CONSTRAINED:
        return expect | {"json": [{"colour": colour} for colour in _COLOURS]}
    if not subject.is_canary:
        if is_known and not case.features & {*MOVES_LOGITS, Feature.CHAT, Feature.STOP}:
            expect["start_of"] = _answer(case)
        return expect
    expect["prompt_tokens"] = len(case.text.prompt)
    if is_known:
        expect |= {"text": _answer(case), "finish_reason": "length" if is_whole else "stop"}
    if is_whole and has(Feature.LOGPROBS):
        expect["logprobs"] = True
    # The head knows no adapter's mark.
    if is_whole and subject.draft_tokens and choices == 1 and not has(Feature.LORA):
        steps = allowed_steps(case.text.answer[: case.max_tokens], subject.draft_tokens)
        expect |= {"steps": steps, "draft_tokens": subject.draft_tokens}
        if not subject.counts_steps and case.features <= _ALWAYS_DRAFTED:
            expect["by_chunks"] = True
    return expect
