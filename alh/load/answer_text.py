"""What is kept of an answer's text: hashes, and whether it is right, blank, one token repeated or a short loop."""

import zlib
from typing import Any

from alh.server.completion import Completion
from alh.server.logprobs import trace_of
from alh.server.request import Request

_LEAST_TOKENS = 16
_TAIL_CHARACTERS = 240
_LEAST_REPEATS = 3  # in the tail
_OPENING_CHARACTERS = 16  # a fault in decoding leaves the first token right, since the prefill gives that


def figures_of(request: Request, completion: Completion) -> dict[str, Any]:
    """As fields of a record."""
    prompt, text = request.prompt, completion.text
    tokens = 0 if completion.calls_tools else completion.output_tokens or 0
    is_right, loops = prompt.is_answered_by(text), is_degenerate(text, tokens)
    trace = trace_of(completion, "".join(prompt.texts)) if request.asks_logprobs else None
    return {
        "text_crc": zlib.crc32(text.encode()),
        "answer_correct": is_right,
        "is_degenerate": loops,
        "repeated_crc": repeated_crc(text, tokens) if loops else None,
        "token_trace": trace and trace.pack(),
        "quotes_another": prompt.quotes_another(text) if prompt.other_answers and not is_right else None,
    }


def is_degenerate(text: str, tokens: int) -> bool | None:
    """None for an answer that is too short to tell."""
    if tokens < _LEAST_TOKENS:
        return None
    return not text.strip() or _period(text[max(len(text) // 2, len(text) - _TAIL_CHARACTERS) :]) > 0


def repeated_crc(text: str, tokens: int) -> int | None:
    """Of the token that makes up the whole text. It is the same whichever character the loop is entered at."""
    if not text.strip():
        return 0
    rest = text[min(_OPENING_CHARACTERS, len(text) // 2) :]
    period = _period(rest[:_TAIL_CHARACTERS])
    if period <= 0 or period > 1.5 * len(text) / tokens or rest[period:] != rest[:-period]:
        return None
    return zlib.crc32("".join(sorted(rest[:period])).encode())


def _period(text: str) -> int:
    """A text that repeats every n characters holds its own start again at n. -1 if it does not."""
    return text.find(text[: len(text) - len(text) // _LEAST_REPEATS], 1)
