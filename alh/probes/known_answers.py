"""Prompts with one near-certain answer, so that a changed answer is the server's doing and not chance."""

from dataclasses import replace
from random import Random

from alh.canary import documents
from alh.probes.context import ProbeContext
from alh.workload import prose
from alh.workload.prompt import Prompt
from alh.workload.spec import is_canary

_PASSAGE_WORDS = 40
_LEAST_REPEATS = 4
_CANARY_TOKENS = 2800  # it was trained on little more


def known_answer_prompts(
    context: ProbeContext, count: int, prompt_tokens: int, output_tokens: int
) -> list[Prompt]:
    """No two share a prefix. They go as plain completions, since a chat model may comment instead of going on."""
    write = _recital if is_canary(context.fit.server.model.id) else _repetition
    prompts = (write(context, number, prompt_tokens, output_tokens) for number in range(count))
    return [replace(prompt, api="completions") for prompt in prompts]


def longest_known_answer_tokens(context: ProbeContext) -> int:
    return _CANARY_TOKENS if is_canary(context.fit.server.model.id) else context.context_tokens


def _recital(context: ProbeContext, number: int, prompt_tokens: int, output_tokens: int) -> Prompt:
    rng = Random(f"{context.fit.plan.seed}/certain/{number}")
    corpus = documents.Corpus(rng.getrandbits(32), 0, [prompt_tokens], documents.RARE_SHARE)
    question, answer = corpus.document(0, rng, 0).ask(rng, output_tokens)
    return Prompt("certain", number, corpus.prefix(0) + question, output_tokens, answer=answer)


def _repetition(context: ProbeContext, number: int, prompt_tokens: int, output_tokens: int) -> Prompt:
    """A passage several times over, cut off in the middle: any language model carries on repeating it."""
    words = prose.passage(Random(f"{context.fit.plan.seed}/certain/{number}")).split()[:_PASSAGE_WORDS]
    # Prose is the unit of `tokens_per_word` wherever the model is not the canary.
    length = max(int(prompt_tokens / context.fit.tokens_per_word), _LEAST_REPEATS * len(words))
    endless = [f" {words[index % len(words)]}" for index in range(length + output_tokens)]
    text, answer = "".join(endless[:length]), "".join(endless[length:])
    return Prompt("certain", number, text, output_tokens, answer=answer, answer_runs_on=True)
