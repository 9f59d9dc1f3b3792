from itertools import accumulate, islice
from os.path import commonprefix
from statistics import mean

import pytest

from alh.workload.conversations import crowding_notices, spacing_notices
from alh.workload.generated import GeneratedPlan
from tests.workload.plans import first, plan_of, spec_of, whole_text

TALK = "types: {count: 3}\nconversations: {turns: [2, 6], concurrent: 5}\n"


@pytest.mark.parametrize("api", ["chat", "completions"])
@pytest.mark.parametrize("content", ["prose", "canary"])
def test_cacheable_is_what_an_unlimited_cache_would_hit(api, content):
    plan = plan_of(f"{TALK}api: {api}\ncontent: {content}")
    seen = [whole_text(prompt) for prompt in plan.warmups()]
    size, chance = (len, 16) if content == "prose" else (lambda text: text.count(" "), 3)
    shares = []
    for prompt in first(plan, 80):
        text = whole_text(prompt)
        hit = max(size(commonprefix([text, earlier])) for earlier in seen)  # noqa: RUF071 (these are no paths)
        assert 0 <= hit - round(prompt.cacheable_share * size(text)) <= chance
        seen.append(text + (prompt.answer or " something else"))
        shares.append(prompt.cacheable_share)
    assert max(shares) > 0.8


def test_a_turn_repeats_the_last_one_and_its_answer():
    plan = plan_of(TALK + "content: canary")
    prompts = first(plan, 100)
    pairs = [(a, b) for a, b in zip(prompts, prompts[5:], strict=False) if b.messages]
    assert len(pairs) > 60
    for before, after in pairs:
        added = [{"role": "user", "content": before.text}, {"role": "assistant", "content": before.answer}]
        assert list(after.messages) == [*before.messages, *added]
        assert after.system is before.system
    assert max(len(prompt.messages) for prompt in prompts) == 10


def test_a_sampled_reply_is_not_counted_as_cached():
    greedy, sampled = (
        first(plan_of(f"{TALK}content: canary\nsampling: {{temperature: {temperature}}}"), 30)
        for temperature in (0, 1)
    )
    assert list(map(whole_text, greedy)) == list(map(whole_text, sampled))
    lost = {
        round((a.cacheable_share - b.cacheable_share) * whole_text(a).count(" "))
        for a, b in zip(greedy, sampled, strict=True)
    }
    assert lost == {0, 40}


def test_a_turn_can_be_written_without_those_before_it():
    late = next(islice(plan_of(TALK).requests(), 57, None))
    assert (late.number, late.lane) == (57, 2)
    assert late.write() == first(plan_of(TALK), 58)[-1]


def test_the_mix_of_turns_is_the_same_at_the_start_as_later():
    plan = plan_of("{conversations: {turns: [1, 12], concurrent: 1000}, types: {count: 1}}")
    opening, later = (
        mean(len(planned.write().messages) for planned in islice(plan.requests(), start, start + 1000))
        for start in (0, 20_000)
    )
    assert opening == pytest.approx(later, rel=0.1)


def test_a_conversation_ends_before_it_outgrows_its_limit():
    plan = plan_of("{content: canary, conversations: {turns: 50, max_tokens: 500}}")
    assert 400 < max(whole_text(p).count(" ") + p.max_tokens for p in first(plan, 100)) <= 500


@pytest.mark.parametrize(
    ("cache_tokens", "least", "most"), [(600, 0, 0), (1900, 20, 180), (10_000, 200, 300)]
)
def test_a_history_is_expected_to_hit_only_where_a_cache_of_that_size_holds_it(cache_tokens, least, most):
    spec = spec_of(TALK + "content: canary")
    prompts = first(GeneratedPlan(spec, 0, cache_tokens=cache_tokens), 300)
    cache, histories = {}, 0  # of words, least recently used first
    for prompt in prompts:
        words = (whole_text(prompt) + prompt.answer).split()
        keys = list(accumulate(words, lambda key, word: hash((key, word))))
        expected = round(prompt.expected_hit_share * whole_text(prompt).count(" "))
        assert all(key in cache for key in keys[:expected])
        histories += expected > 0
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        cache = dict.fromkeys(list(cache)[-cache_tokens:])
    assert least <= histories <= most
    assert bool(crowding_notices(spec, cache_tokens)) == (most == 0)


@pytest.mark.parametrize(("arrivals", "lanes"), [("{clients: 3}", 12), ("{rate: 2.5}", 25)])
def test_more_load_opens_more_conversations(arrivals, lanes):
    plan = plan_of(f"conversations: {{turns: 4}}\narrivals: {arrivals}")
    assert len({planned.lane for planned in islice(plan.requests(), 100)}) == lanes
    assert not spacing_notices(plan.spec)
    [notice] = spacing_notices(spec_of(f"{TALK}arrivals: {arrivals}"))
    assert f"about {lanes}" in notice
