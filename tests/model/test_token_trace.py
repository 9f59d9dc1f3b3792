import base64

import pytest

from alh.model.token_trace import Token, TokenTrace, divergence


def trace(text, steps=(), prompt="p", logprob=-0.5, margins=()):
    margins = dict(margins)
    tokens = [Token(letter, logprob, margins.get(at, 3.0)) for at, letter in enumerate(text)]
    return TokenTrace.of(prompt, tokens, steps).pack()


def test_a_fork_at_a_near_tie_is_rounding_and_one_at_a_wide_margin_is_damage():
    near = divergence(trace("abcd", margins={2: 0.06}), trace("abxy", margins={2: 0.12}))
    assert (near.common_share, near.margin_nats) == (0.5, pytest.approx(0.12, abs=0.001))
    assert not near.is_damage(0.3)
    assert divergence(trace("abcd", margins={2: 1.0}), trace("abxy", margins={2: 0.1})).is_damage(0.3)


def test_a_fork_is_excused_by_the_rounding_that_came_before_it_unless_it_is_gross():
    first = trace("abcd", margins={2: 1.0})
    assert not divergence(first, trace("abxy", logprob=-1.0, margins={2: 0.1})).is_damage(0.3)
    assert divergence(first, trace("abcd", logprob=-3.0)).is_damage(0.3)


def test_a_tie_that_a_repetition_penalty_has_moved_is_still_a_tie():
    penalised = trace("abcd", margins={0: -0.8, 2: 1.5})
    assert not divergence(penalised, trace("abxy", margins={0: -0.8, 2: -1.45})).is_damage(0.3)
    assert divergence(trace("abcd", margins={2: 1.5}), trace("abxy", margins={2: -1.5})).is_damage(0.3)


@pytest.mark.parametrize(
    ("steps", "extra"), [((1, 3, 1, 3), 0), ((1, 3, 4), 0), ((1, 1, 2, 4), 1), ((), None)]
)
def test_only_steps_that_end_before_the_fork_are_counted_whichever_answer_is_first(steps, extra):
    first, second = trace("abcdefgh", (1, 3, 4)), trace("abcdwxyz", steps)
    assert divergence(first, second).extra_steps == extra
    assert divergence(second, first).extra_steps == (extra and -extra)


def test_a_trace_holds_no_text_and_the_same_token_never_has_the_same_hash():
    hashes = [TokenTrace.unpack(trace("aaaa", prompt=prompt)).rows["hash"].tolist() for prompt in "pq"]
    assert len({*hashes[0], *hashes[1]}) == 8
    assert b"aaa" not in base64.b64decode(trace("aaaa"))


@pytest.mark.parametrize("cell", [None, "", "not base64", "AAAA", "é"])
def test_a_cell_that_is_no_trace_is_compared_with_nothing(cell):
    assert divergence(trace("ab"), cell) is None
