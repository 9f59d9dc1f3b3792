"""Fits a workload to a server: its tokenizer, which alh never loads, its context limit and its cache."""

import math
from random import Random

from msgspec.structs import replace

from alh.canary.documents import MAX_DOCUMENT_TOKENS
from alh.canary.vocabulary import COMMON_WORDS
from alh.errors import UsageError
from alh.workload import prose
from alh.workload.conversations import turn_tokens
from alh.workload.lengths import MAX_TYPES, SHORT_OUTPUT_TOKENS, Lengths, longest, mean, scaled
from alh.workload.spec import MAX_IN_FLIGHT, Spec

TEMPLATE_TOKENS = 64
_QUESTION_WORDS = 32
_MARGIN = 0.94  # tokens per word is a mean, and single prompts stray from it
_MIN_PROMPT_TOKENS = 64
_SMALLEST_GROWTH = 1 / 32  # below this share of their length, conversations lose turns instead
_BISECTIONS = 20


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


def room_tokens(context_tokens: int, tokens_per_word: float) -> float:
    """For a prompt's written parts and its output together."""
    return _MARGIN * (context_tokens - TEMPLATE_TOKENS - _QUESTION_WORDS * tokens_per_word)


def fit_to_context(spec: Spec, context_tokens: int | None, tokens_per_word: float) -> tuple[Spec, str | None]:
    """The spec, scaled down if it has to be, and a notice that says so."""
    if context_tokens is None:
        return spec, None
    room = room_tokens(context_tokens, tokens_per_word)
    if conversations := spec.conversations:
        limit = max(1, min(conversations.max_tokens, int(room)))
        spec = replace(spec, conversations=replace(conversations, max_tokens=limit))
    if spec.prompts:
        return spec, None
    most_prompt = MAX_DOCUMENT_TOKENS * tokens_per_word if spec.content == "canary" else math.inf

    def fits(factor: float) -> bool:
        tokens = _scaled(spec.tokens, factor)
        if tokens.longest_prompt > min(most_prompt, room - longest(tokens.output)):
            return False
        if not conversations or factor < _SMALLEST_GROWTH:
            return True
        # Of turns of the mean length. The rare longer conversation ends early, at `max_tokens`.
        growth = longest(conversations.turns) * (mean(tokens.fresh) + mean(tokens.output) + turn_tokens(spec))
        return min(tokens.longest_prefix + growth, conversations.max_tokens) <= room

    if fits(1):
        return spec, None
    factor, too_large = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (factor + too_large) / 2
        factor, too_large = (middle, too_large) if fits(middle) else (factor, middle)
    fitted = _scaled(spec.tokens, factor)
    if fitted.longest_prompt < _MIN_PROMPT_TOKENS:
        raise UsageError(
            f"the model's context of {context_tokens:,} tokens leaves no room for a prompt and "
            f"{longest(fitted.output):,} output tokens; lower `tokens.output` or raise the server's "
            "--max-model-len"
        )
    what = "Prompts" if fitted.output == spec.tokens.output else "Prompts and outputs"
    return replace(spec, tokens=fitted), (
        f"{what} were scaled to {factor:.0%} of their length, to fit the model's context of {context_tokens:,}."
    )


def fit_to_cache(spec: Spec, cache_tokens: int | None) -> tuple[Spec, list[str]]:
    """The spec with the numbers of types and clients that its `fill_cache` keys ask for, and notices."""
    types, arrivals, tokens = spec.types, spec.arrivals, spec.tokens
    if not (types.fill_cache or arrivals.fill_cache):
        return spec, []
    if not cache_tokens:
        return spec, [
            "The server does not report the size of its cache, so `fill_cache` has no effect and the cache may "
            "never fill. Set `types.count` and `arrivals.clients` to suit it."
        ]
    # The size varies a little between starts, and runs should stay comparable.
    size = float(f"{cache_tokens:.2g}")
    own_tokens = mean(tokens.cold_type)
    notices = []
    if types.fill_cache:
        count = min(max(math.ceil(types.fill_cache * size / max(own_tokens, 1)), types.hot), MAX_TYPES)
        types = replace(types, count=count, fill_cache=None)
        notices.append(
            f"{count:,} types take {count * own_tokens / cache_tokens:.1f} times the cache of "
            f"{cache_tokens:,} tokens."
        )
    if arrivals.fill_cache:
        # A hot type's prefix is shared by the requests in flight; a cold one's seldom is.
        each = sum(types.shares[types.hot :]) * own_tokens + mean(tokens.fresh) + mean(tokens.output)
        clients = min(max(math.ceil(arrivals.fill_cache * size / each), 2), MAX_IN_FLIGHT)
        arrivals = replace(arrivals, clients=clients, fill_cache=None)
        notices.append(
            f"The requests of {clients:,} clients take {clients * each / cache_tokens:.1f} times the cache. The "
            f"server preempts only if it may run over {int(cache_tokens / each):,} at once (--max-num-seqs)."
        )
    return replace(spec, types=types, arrivals=arrivals), notices


def _scaled(tokens: Lengths, factor: float) -> Lengths:
    return replace(
        tokens.with_prompts_scaled(factor), output=scaled(tokens.output, factor, SHORT_OUTPUT_TOKENS)
    )
