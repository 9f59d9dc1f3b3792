from itertools import islice
from os.path import commonprefix
from random import Random

import pytest

from alh.canary.vocabulary import TOKEN_IDS
from alh.errors import UsageError
from alh.workload.spec import Arrivals
from alh.workload.traces.prefixes import SeenBlocks
from alh.workload.traces.room import Room
from tests.workload.traces.samples import chat, counts, described, jsonl, outline, plan_of, prompts


def offsets(plan, count):
    return [planned.offset_s for planned in islice(plan.requests(), count)]


def with_prefixes(count=60):
    """Two system prompts behind an opening that all share, and one conversation."""
    rows = [outline(100 * n, [0, 1 + (n % 3 == 0), 100 + n], 1300) for n in range(count)]
    return rows + [
        outline(100 * count, [0, *range(10, 10 + turn), 90 + turn], 512 * turn + 600) for turn in range(1, 9)
    ]


def test_times_start_at_zero_and_are_sped_up_and_looped(tmp_path):
    path = jsonl(tmp_path, [outline(time, [1]) for time in (9000, 10_000, 9900, 12_000)])
    assert offsets(plan_of(path, loop=False), 9) == [0, 1, 1, 3]
    assert offsets(plan_of(path, speed=2), 6) == [0, 0.5, 0.5, 1.5, 2, 2.5]
    assert offsets(plan_of(path, spec={"arrivals": Arrivals(rate=1, pattern="steady")}), 2) == [0.5, 1.5]
    assert offsets(plan_of(path, spec={"arrivals": Arrivals(clients=2)}), 2) == [None, None]


def test_a_trace_without_times_is_a_closed_loop(tmp_path):
    for rows in ([chat("Hello")], [outline(5, [1]), outline(5, [2])]):
        plan = plan_of(jsonl(tmp_path, rows))
        assert (plan.spec.arrivals.clients, offsets(plan, 3)) == (8, [None] * 3)


def test_a_type_is_a_prefix_where_many_part_ways(tmp_path):
    path = jsonl(tmp_path, with_prefixes())
    assert counts(described(path)) == {"prefix-00": 40, "prefix-01": 20, "other": 8}
    assert plan_of(path, max_types=1).type_names == ["prefix-00", "other"]
    rows = [chat(f"Question {n}", system=f"You are agent {n % 2}.") for n in range(9)] + [chat("Hi")]
    assert counts(described(jsonl(tmp_path, rows))) == {"prefix-00": 5, "prefix-01": 4, "(mixed)": 1}


def test_labels_past_the_limit_are_pooled(tmp_path):
    found = counts(described(jsonl(tmp_path, [chat("Hi", category=n) for n in range(100)])))
    assert (len(found), found["(mixed)"]) == (33, 68)


@pytest.mark.parametrize(("content", "context"), [("prose", None), ("prose", 2048), ("canary", 4096)])
def test_the_cacheable_share_is_what_the_text_really_repeats_in_every_pass(tmp_path, content, context):
    rows = with_prefixes(18)
    plan = plan_of(jsonl(tmp_path, rows), Room(context_tokens=context), content)
    sent = [prompt.text for index in range(len(plan.type_names)) for prompt in plan.sentinels(index)[:1]]
    replayed = prompts(plan, 2 * len(rows))
    for prompt in replayed:
        words = prompt.text.count(" ")
        repeated = max(commonprefix([prompt.text, earlier]).count(" ") for earlier in sent)  # noqa: RUF071
        assert prompt.cacheable_share * words == pytest.approx(repeated, abs=20)
        assert words + prompt.max_tokens < (context or 5000)
        sent.append(prompt.text)
    # A type's prefix stays, and the rest is new, so each pass has the hit rate of the first.
    shares = [prompt.cacheable_share for prompt in replayed]
    assert shares[: len(rows)] == shares[len(rows) :]
    assert any("scaled to" in notice for notice in plan.notices) == bool(context)


def test_lengths_are_in_the_servers_tokens(tmp_path):
    rows = [outline(n, list(range(n + 1)), 16 * n + 9, chat_id=n) for n in (20, 200)]
    sent = prompts(plan_of(jsonl(tmp_path, rows), Room(tokens_per_word=1.3)), 2)
    assert [1.3 * prompt.text.count(" ") for prompt in sent] == pytest.approx([329, 3209], abs=20)


def test_the_canary_gets_its_own_words_and_the_seed_fixes_them(tmp_path):
    path = jsonl(tmp_path, with_prefixes(6))
    same, again, other = (plan_of(path, Room(context_tokens=4096), "canary", seed) for seed in (1, 1, 2))
    assert prompts(same, 9) == prompts(again, 9) != prompts(other, 9)
    assert same.prompts_digest == again.prompts_digest != other.prompts_digest
    assert same.workload_digest == other.workload_digest
    assert all(f" {word}" in TOKEN_IDS for prompt in prompts(same, 14) for word in prompt.text.split())
    assert len({prompt.text for prompt in same.sentinels(0)}) == 12


def test_a_change_to_the_file_changes_the_digest(tmp_path):
    before = plan_of(jsonl(tmp_path, [chat("a"), chat("b")])).prompts_digest
    assert plan_of(jsonl(tmp_path, [chat("a"), chat("c")])).prompts_digest != before


def test_real_prompts_repeat_in_a_loop_and_those_too_long_are_left_out(tmp_path):
    rows = [chat(f"{n} " * 300) for n in range(14)] + [chat("x" * 20_000), chat("Hi", max_tokens=9000)]
    plan = plan_of(jsonl(tmp_path, rows), Room(1.3, context_tokens=4096))
    sent = prompts(plan, 30)
    # The first twelve were sent before the traffic, as sentinels.
    assert [prompt.cacheable_share for prompt in sent] == [1] * 12 + [0] * 3 + [1] * 15
    assert 3900 < sent[14].max_tokens < 4096
    assert "1 of the trace's first 16 requests are left out and 1 get a lower" in plan.notices[0]
    with pytest.raises(UsageError, match="raise the server's --max-model-len"):
        plan_of(jsonl(tmp_path, rows[14:15]), Room(1.3, context_tokens=4096))


def test_a_hit_is_expected_only_once_settled_and_until_it_may_be_evicted(tmp_path):
    document, others = [1, 2, 3, 4], [outline(3000, list(range(10, 30)))]
    rows = [outline(time, document) for time in (0, 0, 2000)] + others + [outline(9000, document)]
    sent = prompts(plan_of(jsonl(tmp_path, rows), Room(cache_tokens=16_000, block_tokens=16)), 5)
    assert [round(prompt.cacheable_share, 1) for prompt in sent] == [0, 1, 1, 0, 1]
    assert [round(prompt.expected_hit_share, 1) for prompt in sent] == [0, 0, 1, 0, 0]


def test_seen_blocks_forget_only_what_has_long_been_unused():
    seen, rng = SeenBlocks(limit=100), Random(0)
    seen.add([1, 2])
    hits = {seen.add([1, *(rng.getrandbits(60) for _ in range(9))]) for _ in range(50)}
    assert (hits, seen.add([1, 2]), seen.has_forgotten) == ({1}, 1, True)
