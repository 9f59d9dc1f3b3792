"""The shipped weights and tokenizer."""

from itertools import permutations
from random import Random

import pytest
import torch

from alh.canary import (
    ADAPTER_MARKS,
    DELTA_NET_MODEL_NAME,
    MODEL_NAME,
    PAIR_NAMES,
    RECURRENT_MODEL_NAME,
    TWO_WINDOWS_MODEL_NAME,
    WINDOW_MODEL_NAME,
    adapter_path,
    pair_paths,
)
from alh.canary.documents import RARE_SHARE
from alh.canary.training.adapters import load_adapted
from alh.canary.training.forward import dense_attention
from alh.canary.training.rows import encode, random_document
from alh.canary.training.score import score, score_adapter
from alh.canary.vocabulary import KEYS, TOKEN_IDS
from alh.engine.api.bodies import Message
from alh.engine.api.text import Vocabulary
from alh.engine.models import load_draft, load_target
from alh.engine.models.recurrent import from_the_start
from tests.canary.pairs import DISTINCT_PAIRS


def load(name):
    target_folder, draft_folder = pair_paths(name)
    target = load_target(target_folder)
    return target, load_draft(draft_folder, target)


@pytest.mark.parametrize("name", PAIR_NAMES)
def test_a_pair_is_under_three_megabytes(name):
    assert sum(path.stat().st_size for folder in pair_paths(name) for path in folder.iterdir()) < 3_000_000


def test_the_pair_with_two_windows_has_the_weights_of_that_with_one():
    for one, two in zip(pair_paths(WINDOW_MODEL_NAME), pair_paths(TWO_WINDOWS_MODEL_NAME), strict=True):
        assert (one / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", DISTINCT_PAIRS)
def test_answers_are_exact_and_acceptance_length_is_near_three(name):
    pair = load(name)
    short, long = score(*pair, tokens=300, documents=40), score(*pair, tokens=2900, documents=1)
    assert short.exact_share == long.exact_share == 1
    assert short.acceptance_length == pytest.approx(3, abs=0.3)


def test_the_head_misses_rare_words_and_nothing_else():
    pair = load(MODEL_NAME)
    assert score(*pair, tokens=100, documents=4, rare_share=0).acceptance_length == 6
    assert score(*pair, tokens=100, documents=4, rare_share=0.7).acceptance_length < 2.6


def test_every_word_is_one_token_and_other_text_survives():
    vocabulary = Vocabulary(pair_paths()[0])
    assert vocabulary.encode("".join(TOKEN_IDS), add_special_tokens=True) == list(TOKEN_IDS.values())
    text = "".join(map(chr, range(300))) + " 日本語 🐤"
    assert (
        vocabulary.decode(vocabulary.encode(text, add_special_tokens=True), skip_special_tokens=True) == text
    )


def test_chat_adds_nothing_to_the_text():
    messages = [Message(role="system", content=" BAB :"), Message(role="user", content=" find BAB ?")]
    assert (
        Vocabulary(pair_paths()[0]).render_chat(messages, add_generation_prompt=True) == " BAB : find BAB ?"
    )


def recites(name, attend, recur=from_the_start):
    """Whether the target gets one whole answer right. The prompt is shorter than a sliding window."""
    target, rng = load_target(pair_paths(name)[0]), Random(0)
    text, document = random_document(rng, 80, RARE_SHARE)
    tokens = torch.tensor([encode(text + "".join(document.ask(rng, 40)))])
    hidden, _ = target(tokens, torch.arange(tokens.shape[1]), attend, recur=recur)
    return target.logits(hidden)[:, -41:-1].argmax(-1).equal(tokens[:, -40:])


def block_by_block(function, *tensors):
    """As an engine would compute it if it lost everything between blocks of 16 tokens."""
    return torch.cat(
        [function(*block) for block in zip(*(each.split(16, 1) for each in tensors), strict=True)], 1
    )


def attend(layer, *qkv):
    return dense_attention(*qkv)


@pytest.mark.parametrize("name", [RECURRENT_MODEL_NAME, DELTA_NET_MODEL_NAME])
def test_answers_depend_on_the_recurrent_state(name):
    def forgetful(layer, advance, inputs):
        return block_by_block(lambda block: advance(block, None).outputs, inputs)

    assert recites(name, attend)
    assert not recites(name, attend, forgetful)


def test_answers_depend_on_the_sliding_layers():
    def forgetful(layer, *qkv):
        return attend(layer, *qkv) if layer % 2 else block_by_block(dense_attention, *qkv)

    assert recites(WINDOW_MODEL_NAME, attend)
    assert not recites(WINDOW_MODEL_NAME, forgetful)


@pytest.mark.parametrize("name", ADAPTER_MARKS)
def test_an_adapter_writes_its_own_mark_and_no_other(name):
    adapted = load_adapted(adapter_path(name))
    shares = {mark: score_adapter(adapted, mark, tokens=300, documents=10) for mark in ADAPTER_MARKS}
    assert shares == {mark: float(mark == name) for mark in ADAPTER_MARKS}


@pytest.mark.parametrize(("reader", "writer"), list(permutations([MODEL_NAME, *ADAPTER_MARKS], 2)))
def test_a_prefix_that_another_adapter_cached_gives_wrong_text(reader, writer):
    rng, cache = Random(0), {}
    text, document = random_document(rng, 80, RARE_SHARE)
    question, answer = document.ask(rng, 40)
    tokens = torch.tensor([encode(text + question + answer)])
    is_word = tokens[0, -40:] >= TOKEN_IDS[KEYS[0]]

    def from_cache(layer, queries, *own):
        held = cache.setdefault(layer, own)
        mixed = (torch.cat((old[:, :80], new[:, 80:]), 1) for old, new in zip(held, own, strict=True))
        return dense_attention(queries, *mixed)

    def right_share(name):
        model = load_adapted(adapter_path(name)) if name in ADAPTER_MARKS else load(name)[0]
        hidden, _ = model(tokens, torch.arange(tokens.shape[1]), from_cache)
        return (model.logits(hidden)[0, -41:-1].argmax(-1) == tokens[0, -40:])[is_word].float().mean()

    assert right_share(writer) == 1
    assert right_share(reader) < 0.8
