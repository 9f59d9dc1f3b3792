"""The real engine without its server, and canary prompts as token ids."""

from random import Random

import pytest
import torch

from alh.canary.documents import RARE_SHARE, Corpus
from alh.canary.vocabulary import TOKEN_IDS
from alh.engine.build import build_engine
from alh.engine.options import Options
from alh.engine.request import Request

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def engine_with(*faults, **options):
    return build_engine(Options(**{"kv_blocks": 400, "faults": frozenset(faults)} | options))


def step(engine):
    chunks = engine.scheduler.schedule()
    engine.scheduler.update(chunks, engine.runner.execute(chunks))


def generate(engine, prompts, max_tokens=20, **fields):
    requests = [Request(list(prompt), max_tokens, **fields) for prompt in prompts]
    for request in requests:
        engine.scheduler.add(request)
    while engine.scheduler.has_work:
        step(engine)
    return requests


def token_ids(text):
    return [TOKEN_IDS[f" {word}"] for word in text.split()]


def canary_prompts(type_tokens, types, seed=0, answer_tokens=20):
    """A prompt of each type named in `types`, and their right answers."""
    corpus, rng = Corpus(seed, 24, type_tokens, RARE_SHARE), Random(seed)
    prompts, answers = [], []
    for index in types:
        document = corpus.document(index, rng, rng.randint(10, 40))
        question, answer = document.ask(rng, answer_tokens)
        prompts.append(token_ids(corpus.prefix(index) + document.tail + question))
        answers.append(token_ids(answer))
    return prompts, answers
