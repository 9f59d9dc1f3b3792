import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alh.canary import pair_paths
from alh.canary.documents import MAX_DOCUMENT_TOKENS, MIN_PREFIX_TOKENS, Corpus
from alh.canary.vocabulary import COMMON_WORDS, RARE_WORDS
from alh.errors import UsageError


def recite(prompt, tokens):
    """The answer, worked out from the prompt's text alone."""
    found = re.findall(r"( ([A-Z]+) :(?: [a-z]+){4,10} see ([A-Z]+) \.)", prompt)
    records = {key: (text, pointer) for text, key, pointer in found}
    assert len(records) == len(found) == prompt.count(":")
    key, answer = re.search(r" find ([A-Z]+) \?$", prompt)[1], ""
    while answer.count(" ") < tokens:
        text, key = records[key]
        answer += text
    return " " + " ".join(answer.split()[:tokens])


@st.composite
def part_lengths(draw):
    prefix = draw(st.integers(MIN_PREFIX_TOKENS, 60) | st.integers(MIN_PREFIX_TOKENS, MAX_DOCUMENT_TOKENS))
    room = MAX_DOCUMENT_TOKENS - prefix
    return draw(st.integers(0, prefix)), prefix, draw(st.integers(0, room) | st.just(room))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(part_lengths(), st.integers(1, 200), st.integers())
def test_lengths_are_exact_and_the_answer_follows_from_the_text(lengths, output, seed):
    shared, prefix, fresh = lengths
    corpus, rng = Corpus(seed, shared, [prefix], 0.4), Random(seed)
    document = corpus.document(0, rng, fresh)
    question, answer = document.ask(rng, output)
    assert corpus.prefix(0).count(" ") == prefix
    assert document.tail.count(" ") == fresh
    assert answer == recite(corpus.prefix(0) + document.tail + question, output)


def test_types_share_the_shared_part_and_no_more():
    corpus = Corpus(1, 130, [400, 500], 0.4)
    first, second = corpus.prefix(0).split(), corpus.prefix(1).split()
    assert first[:130] == second[:130]
    assert first[130:138] != second[130:138]


def test_the_seed_decides_the_text():
    first, again, other = (Corpus(seed, 50, [200], 0.4).prefix(0) for seed in (1, 1, 2))
    assert first == again != other


def test_fresh_parts_differ_within_their_first_tokens():
    corpus = Corpus(0, 130, [400], 0.4)
    starts = {tuple(corpus.document(0, Random(n), 40).tail.split()[:8]) for n in range(1000)}
    assert len(starts) == 1000


def test_pointers_lead_from_the_fresh_part_into_the_shared_one():
    corpus = Corpus(0, 60, [200], 0.4)
    document = corpus.document(0, Random(0), 60)
    key = " " + document.tail.split()[0]
    for _ in document.records:
        key = document.records[key][-2]
    assert corpus.prefix(0).partition(f"{key} :")[0].count(" ") < 60


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_rare_share(share):
    words = [" " + word for word in Corpus(0, 0, [2900], share).prefix(0).split()]
    rare, common = (sum(word in kind for word in words) for kind in (RARE_WORDS, COMMON_WORDS))
    assert rare / (rare + common) == pytest.approx(share, abs=0.03)


def test_lengths_past_the_limits_are_refused():
    with pytest.raises(UsageError, match=r"at most 2,976 tokens \(248 keys\)"):
        Corpus(0, 10**9, [2 * 10**9], 0.4)
    with pytest.raises(UsageError, match="at most 2,976 tokens"):
        Corpus(0, 100, [2900], 0.4).document(0, Random(0), 77)
    with pytest.raises(UsageError, match="at least 17 tokens"):
        Corpus(0, 8, [16], 0.4)


def test_an_unknown_pair_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match="alh ships canary"):
        pair_paths("parrot")
