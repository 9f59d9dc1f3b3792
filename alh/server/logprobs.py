"""Asks for logprobs and reads them, in the two forms of OpenAI's API."""

import math
from collections.abc import Iterable

import msgspec

from alh.model.token_trace import Token, TokenTrace
from alh.server.chunks import ChunkPart
from alh.server.completion import Completion

_TOP = 2  # the token that was picked, and its rival


class _Entry(ChunkPart):
    token: str
    logprob: float
    top_logprobs: "tuple[_Entry, ...]" = ()


class _Logprobs(ChunkPart):
    content: list[_Entry] | None = None  # a chat's; the rest are a completion's
    tokens: tuple[str, ...] = ()
    token_logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[dict[str, float], ...] = ()


_decode = msgspec.json.Decoder(_Logprobs).decode


def logprob_fields(api: str) -> dict[str, object]:
    return {"logprobs": True, "top_logprobs": _TOP} if api == "chat" else {"logprobs": _TOP}


def trace_of(completion: Completion, prompt: str) -> TokenTrace | None:
    """None unless every token has its logprobs: with some left out, equal answers would seem to fork."""
    try:
        chunks = [tokens for raw in completion.logprobs if (tokens := _tokens(_decode(raw)))]
    except (ValueError, RecursionError):
        return None
    tokens = [token for chunk in chunks for token in chunk]
    if not tokens or len(tokens) != (completion.output_tokens or len(tokens)):
        return None
    return TokenTrace.of(prompt, tokens, _step_tokens(completion, [len(chunk) for chunk in chunks]))


def _tokens(logprobs: _Logprobs) -> list[Token]:
    if logprobs.content is not None:
        return [
            _token(own.token, own.logprob, ((top.token, top.logprob) for top in own.top_logprobs))
            for own in logprobs.content
        ]
    rows = zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    return [_token(text, logprob, top.items()) for text, logprob, top in rows]


def _token(text: str, logprob: float, top: Iterable[tuple[str, float]]) -> Token:
    """Parts of characters all read alike, and so hide their rival. That is taken for a tie."""
    rival = max((its for other, its in top if other != text), default=-math.inf)
    return Token(text, logprob, logprob - rival if rival > -math.inf else 0.0)


def _step_tokens(completion: Completion, chunk_tokens: list[int]) -> list[int]:
    """The tokens of each step, from the prefill on; none if chunks have merged."""
    counts = completion.speculation
    if counts and counts.accepted_by_step and len(chunk_tokens) - 1 <= len(counts.accepted_by_step):
        steps = [1, *(accepted + 1 for accepted in counts.accepted_by_step)]
        if sum(steps) >= sum(chunk_tokens):  # the server leaves out steps that had no draft
            return steps
    have_merged = chunk_tokens[0] > 1 or (
        counts is not None
        and (
            len(chunk_tokens) - 1 < (counts.steps or 0)
            or sum(chunk_tokens) - len(chunk_tokens) > (counts.accepted or 0)
        )
    )
    return [] if have_merged else chunk_tokens
