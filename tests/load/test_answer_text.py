from random import Random

import pytest

from alh.load.answer_text import is_degenerate, repeated_crc
from alh.workload import prose

PROSE = prose.passage(Random(0))


@pytest.mark.parametrize(
    ("text", "tokens", "loops", "is_one_token"),
    [
        ("!" * 40, 40, True, True),
        ("The" + " the" * 39, 40, True, True),
        ("\n" * 40, 40, True, True),
        ("", 40, True, True),
        ("好" * 4000, 4000, True, True),
        (" I am not sure." * 8, 40, True, False),
        (PROSE + "!" * 2000, 2100, True, False),
        (PROSE, 100, False, False),
        (PROSE * 2, 200, False, False),
        ("Yes.", 40, False, False),  # and then tokens that are not shown
        ("!!!!", 4, None, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_degenerate_text(text, tokens, loops, is_one_token):
    assert is_degenerate(text, tokens) is loops
    assert bool(loops and repeated_crc(text, tokens) is not None) == is_one_token


def test_a_token_has_one_hash_whatever_came_first_and_however_long_it_goes_on():
    assert repeated_crc("A" + " and" * 39, 40) == repeated_crc("So," + " and" * 23, 24)
    assert repeated_crc(" and" * 40, 40) != repeated_crc(" but" * 40, 40)
