"""What is kept of an answer's text: hashes, and whether it is right, blank, one token repeated or a short loop."""

import zlib
from typing import Any

from alh.canary.oracle import allowed_steps, recited_records, words_of
from alh.server.completion import Completion
from alh.server.logprobs import trace_of
from alh.server.request import Request

_LEAST_TOKENS = 16
_LEAST_BLOCK_TOKENS = 16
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
    } | (_step_figures(completion) if is_right and not prompt.answer_runs_on else {})


def _step_figures(completion: Completion) -> dict[str, Any]:
    """Of a canary's right answer. A draft that the engine cut short makes for more steps, and is no fault."""
    counts, text = completion.speculation, completion.text
    if not (counts and counts.steps and counts.histogram):
        return {}
    if counts.drafted != counts.steps * (draft_tokens := len(counts.histogram) - 1):
        return {}
    # With one token left to compute, vLLM may pad the prefill with drafts, and count it as a step.
    prompt_tokens, cached = completion.prompt_tokens or 0, completion.cached_tokens
    may_be_padded = (
        prompt_tokens % _LEAST_BLOCK_TOKENS == 1 if cached is None else prompt_tokens - cached == 1
    )
    allowed = allowed_steps(words_of(text), draft_tokens) + may_be_padded
    return {
        "allowed_steps": allowed,
        "recited_records": recited_records(text) if counts.steps > allowed else None,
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
