"""Prompts with one near-certain answer, so that a changed answer is the server's doing and not chance."""

from itertools import cycle, islice
from random import Random

from msgspec.structs import replace

from alh.canary import documents
from alh.probes.context import ProbeContext
from alh.workload import prose
from alh.workload.prompt import Prompt
from alh.workload.sizing import filler_text
from alh.workload.spec import is_canary

_PASSAGE_WORDS = 40
_CUE_WORDS = 8
_LEAST_REPEATS = 4
_CANARY_TOKENS = 2800  # it was trained on little more


def known_answer_prompts(
    context: ProbeContext, count: int, prompt_tokens: int, output_tokens: int
) -> list[Prompt]:
    """No two share a prefix. They go as plain completions, since a chat model may comment instead of going on."""
    write = _recital if is_canary(context.fit.server.model.id) else _repetition
    rngs = (Random(f"{context.fit.plan.seed}/certain/{number}") for number in range(count))
    return [
        replace(write(context, rng, prompt_tokens, output_tokens), prompt_id=number)
        for number, rng in enumerate(rngs)
    ]


def marked_prompts(context: ProbeContext, count: int, prompt_tokens: int, output_tokens: int) -> list[Prompt]:
    """New to any server, and each with an answer that is like no other's.

    Every other answer stands only at its prompt's start, which a hit takes from the cache. Weak models cannot
    reach so far back, so the rest have theirs all along.
    """
    writers = [_recital] if is_canary(context.fit.server.model.id) else [_far_list, _endless_list]
    rng = Random()
    prompts = [write(context, rng, prompt_tokens, output_tokens) for write in islice(cycle(writers), count)]
    return [
        replace(prompt, prompt_id=number, other_answers=[p.answer or "" for p in prompts if p is not prompt])
        for number, prompt in enumerate(prompts)
    ]


def longest_known_answer_tokens(context: ProbeContext) -> int:
    return _CANARY_TOKENS if is_canary(context.fit.server.model.id) else context.context_tokens


def _recital(context: ProbeContext, rng: Random, prompt_tokens: int, output_tokens: int) -> Prompt:
    corpus = documents.Corpus(rng.getrandbits(32), 0, [prompt_tokens], documents.RARE_SHARE)
    question, answer = corpus.document(0, rng, 0).ask(rng, output_tokens)
    return Prompt(
        "certain", None, corpus.prefix(0) + question, output_tokens, answer=answer, api="completions"
    )


def _repetition(context: ProbeContext, rng: Random, prompt_tokens: int, output_tokens: int) -> Prompt:
    return _endless(context, prose.passage(rng).split()[:_PASSAGE_WORDS], prompt_tokens, output_tokens)


def _endless_list(context: ProbeContext, rng: Random, prompt_tokens: int, output_tokens: int) -> Prompt:
    return _endless(context, prose.random_words(rng, _PASSAGE_WORDS), prompt_tokens, output_tokens)


def _endless(context: ProbeContext, words: list[str], prompt_tokens: int, output_tokens: int) -> Prompt:
    """The words several times over, cut off in the middle: any language model carries on repeating them."""
    # Prose is the unit of `tokens_per_word` wherever the model is not the canary.
    length = max(int(prompt_tokens / context.fit.tokens_per_word), _LEAST_REPEATS * len(words))
    endless = [f" {words[index % len(words)]}" for index in range(length + output_tokens)]
    return _continued("".join(endless[:length]), "".join(endless[length:]), output_tokens)


def _far_list(context: ProbeContext, rng: Random, prompt_tokens: int, output_tokens: int) -> Prompt:
    """A list, then other text, then the list's first words."""
    words = [f" {word}" for word in prose.random_words(rng, _CUE_WORDS + output_tokens)]
    filler_words = max(int(prompt_tokens / context.fit.tokens_per_word) - 2 * len(words) - _CUE_WORDS, 1)
    listed, cue = "".join(words), "".join(words[:_CUE_WORDS])
    text = f"List:{listed}\nList:{listed}\n{filler_text('prose', rng, filler_words)}\n\nList:{cue}"
    return _continued(text, listed.removeprefix(cue), output_tokens)


def _continued(text: str, answer: str, output_tokens: int) -> Prompt:
    return Prompt("certain", None, text, output_tokens, answer=answer, answer_runs_on=True, api="completions")
