from itertools import accumulate

import pytest

from alh.plugin import prompt_types
from alh.plugin.prompt_types import OTHER, PromptTypes, SeenPrefixes, is_traffic, named_type


@pytest.mark.parametrize(
    "request_id, name, traffic",
    [
        (f"cmpl-alh.traffic.{'a.b é'.encode().hex()}.9f-0-1c", "a.b é", True),
        ("chatcmpl-alh.sentinel.61.9f", "a", False),
        ("1_chatcmpl-alh-type.support-bot.7d1e-22", "support-bot", True),
        ("cmpl-alh.traffic.ff.9f", None, True),  # not UTF-8
        (f"cmpl-alh-type.{'x' * 65}.1", None, True),
        ("cmpl-alh-type.=1+1.1", None, True),
        ("cmpl-0b5c", None, True),
    ],
)
def test_request_ids(request_id, name, traffic):
    assert (named_type(request_id), is_traffic(request_id)) == (name, traffic)


def classifier(salt=""):
    """Each character of a prompt is a block, and the text up to it is its hash."""
    seen, types = SeenPrefixes(), PromptTypes(block_tokens=1)

    def classify(prompt):
        hashes = [salt + prefix for prefix in accumulate(prompt)]
        return types.by_prefix(hashes, seen.add(hashes), [ord(block) for block in prompt])

    return classify


def test_types_that_share_a_header_are_told_apart_under_names_that_survive_a_restart():
    def names(classify):
        return [[classify(f"header{document}{tail}") for tail in "012345"] for document in ("AAAA", "BBBBBB")]

    first, second = names(classifier())
    assert first[:4] == [OTHER] * 4
    assert first[4] == first[5] and first[5].startswith("prefix-10-")
    assert second[4] == second[5] and second[5].startswith("prefix-12-")
    assert names(classifier("restarted")) == [first, second]


def test_a_conversation_stays_with_its_system_prompt():
    classify = classifier()
    name = [classify(f"system{user}") for user in "01234"][-1]
    assert name != OTHER
    assert {classify("system5" + "x" * turn) for turn in range(30)} == {name}


def test_the_number_of_types_is_bounded():
    classify, types = classifier(), PromptTypes(1)
    found = {classify(chr(1000 + prefix) + tail) for prefix in range(300) for tail in "012345"}
    assert len(found - {OTHER}) == prompt_types.MAX_PREFIX_TYPES
    named = [types.by_name(str(number)) for number in range(prompt_types.MAX_NAMED_TYPES + 1)]
    assert named[-2:] == [str(prompt_types.MAX_NAMED_TYPES - 1), OTHER]
    assert types.by_name("0") == "0"


def test_a_prefix_in_use_is_remembered_and_an_idle_one_is_not():
    seen = SeenPrefixes(generation_blocks=10)
    seen.add(["idle"])
    seen.add(["h1", "h2"])
    assert {seen.add(["h1", "h2", tail]) for tail in range(50)} == {2}
    assert seen.add(["idle"]) == 0
