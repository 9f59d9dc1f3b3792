"""Fits a workload to a server: its tokenizer, which alh never loads, and its context limit."""

from random import Random

from msgspec.structs import replace

from alh.canary.vocabulary import COMMON_WORDS
from alh.errors import UsageError
from alh.workload import prose
from alh.workload.spec import Spec

_QUESTION_WORDS = 32
_TEMPLATE_TOKENS = 64
_MARGIN = 0.94  # tokens per word is a mean, and single prompts stray from it
_MIN_PROMPT_TOKENS = 64


def sample_text(content: str, context_tokens: int | None) -> str:
    """Text to have the server count. It fits the context even at one token for each byte, twice over."""
    words = max(24, min(1200, (context_tokens or 4096) // 20))
    return filler_text(content, Random(0), words)


def filler_text(content: str, rng: Random, words: int) -> str:
    """Exactly `words` words in the workload's own language, for where only the length matters."""
    if content == "canary":
        return "".join(rng.choices(COMMON_WORDS, k=words))
    written: list[str] = []
    while len(written) < words:
        written += prose.passage(rng).split(" ")
    return " " + " ".join(written[:words])


def fit_to_context(spec: Spec, context_tokens: int | None, tokens_per_word: float) -> tuple[Spec, str | None]:
    """The spec, scaled down if it has to be, and a notice that says so."""
    if context_tokens is None or spec.prompts:
        return spec, None
    lengths = spec.tokens
    room = _MARGIN * (context_tokens - lengths.output - _TEMPLATE_TOKENS - _QUESTION_WORDS * tokens_per_word)
    if lengths.longest_prompt <= room:
        return spec, None
    if room < _MIN_PROMPT_TOKENS:
        raise UsageError(
            f"the model's context of {context_tokens:,} tokens leaves no room for a prompt and "
            f"{lengths.output:,} output tokens; lower `tokens.output` or raise the server's --max-model-len"
        )
    factor = room / lengths.longest_prompt
    notice = (
        f"Prompts of up to {lengths.longest_prompt:,} tokens were scaled to {factor:.0%} of their length, "
        f"to fit the model's context of {context_tokens:,}."
    )
    return replace(spec, tokens=lengths.scaled(factor)), notice
