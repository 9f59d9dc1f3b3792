import json
import math
from collections import Counter
from itertools import islice, pairwise, takewhile
from random import Random
from statistics import mean, median, stdev

import msgspec
import pytest

from alh.errors import UsageError
from alh.server.request import Request
from alh.workload import lengths
from alh.workload.lengths import Distribution
from alh.workload.plan import offsets_s
from alh.workload.spec import Arrivals, Spec, Stage
from tests.workload.plans import first, plan_of


@pytest.mark.parametrize(
    ("types", "shares"),
    [
        ("{weights: [6, 3, 1]}", [0.6, 0.3, 0.1]),
        ("{count: 3, zipf: 1}", [6 / 11, 3 / 11, 2 / 11]),
        ("{count: 2, zipf: 0}", [0.5, 0.5]),
        ("{count: 3, hot: 1, hot_share: 0.8}", [0.8, 0.1, 0.1]),
    ],
)
def test_types_get_their_shares(types, shares):
    plan = plan_of(f"types: {types}")
    counts = Counter(prompt.prompt_type for prompt in first(plan, 2000))
    assert [counts[name] / 2000 for name in plan.type_names] == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize(
    ("name", "stddev", "middle"),
    [("normal", 20, 100), ("lognormal", 100, 100 / math.sqrt(2)), ("exponential", None, 100 * math.log(2))],
)
def test_a_distribution_has_its_shape_and_keeps_its_bounds(name, stddev, middle):
    rng = Random(0)
    wide = Distribution(distribution=name, mean=100, stddev=stddev, min=0, max=100_000)
    drawn = [lengths.draw(wide, rng) for _ in range(10_000)]
    assert (mean(drawn), median(drawn), stdev(drawn)) == pytest.approx((100, middle, stddev or 100), rel=0.06)
    narrow = Distribution(distribution=name, mean=100, stddev=stddev, min=96, max=105)
    counts = Counter(lengths.draw(narrow, rng) for _ in range(5000))
    assert sorted(counts) == list(range(96, 106))
    assert max(counts.values()) < 650, "the tails must not pile up on the bounds"


def test_outputs_vary_in_traffic_and_stay_short_in_sentinels():
    plan = plan_of("{content: canary, tokens: {shared: 100, output: [100, 103]}}")
    prompts = first(plan, 50)
    assert {prompt.max_tokens for prompt in prompts} == {100, 101, 102, 103}
    assert all(prompt.answer.count(" ") == prompt.max_tokens for prompt in prompts)
    assert {prompt.max_tokens for prompt in plan.sentinels(0)} == {40}


@pytest.mark.parametrize(("pattern", "spread"), [("steady", 0), ("poisson", 1), ("bursty", 2)])
def test_a_pattern_sets_the_spread_of_gaps_and_keeps_the_rate(pattern, spread):
    times = list(islice(offsets_s(Arrivals(rate=50, pattern=pattern), 0), 20_000))
    gaps = [b - a for a, b in pairwise(times)]
    assert mean(gaps) == pytest.approx(1 / 50, rel=0.04)
    assert stdev(gaps) / mean(gaps) == pytest.approx(spread, abs=0.1)


@pytest.mark.parametrize("pattern", ["steady", "poisson", "bursty"])
def test_short_stages_keep_their_rates(pattern):
    stages = Stage(duration_s=1, rate=0.5), Stage(duration_s=1, rate=0), Stage(duration_s=1, rate=2)
    times = takewhile(lambda t: t < 12_000, offsets_s(Arrivals(stages=stages, pattern=pattern), 0))
    counts = Counter(int(time % 3) for time in times)
    assert [counts[second] / 4000 for second in range(3)] == pytest.approx([0.5, 0, 2], rel=0.1)


def test_the_command_line_replaces_the_pace_and_keeps_the_limits():
    arrivals = Arrivals(clients=4, pause_s=1, fill_cache=2, timeout_s=9)
    assert arrivals.overridden(5, None) == Arrivals(rate=5, timeout_s=9)
    assert arrivals.overridden(None, None) is arrivals


def test_without_a_warm_up_a_types_first_request_is_not_cacheable():
    cold = "{content: canary, types: {count: 3, hot: 1}, warmup: {sends_per_type: 0}, sentinels: %s}"
    plan = plan_of(cold % "{hot_prompts: 0, cold_prompts: 0}")
    assert not list(plan.warmups())
    cached = {}
    for prompt in first(plan, 40):
        cached.setdefault(prompt.prompt_type, []).append(
            round(prompt.cacheable_share * prompt.text.count(" "))
        )
    assert [counts[0] for counts in cached.values()] == [0, 30, 30]
    assert all(min(counts[1:]) >= 60 for counts in cached.values())
    assert min(prompt.cacheable_share for prompt in first(plan_of(cold % "{}"), 40)) > 0.5


def test_sampling_reaches_traffic_and_leaves_sentinels_greedy():
    plan = plan_of(
        "{content: canary, sampling: {temperature: 0.7, top_k: 5}, extra_body: {traffic: {ignore_eos: null, x: [1]}}}"
    )
    [traffic], sentinel = first(plan, 1), plan.sentinels(0)[0]
    sent, fixed = (json.loads(Request("m", "chat", prompt).body()) for prompt in (traffic, sentinel))
    assert (sent["temperature"], sent["top_k"], sent["x"], "ignore_eos" in sent) == (0.7, 5, [1], False)
    assert (fixed["temperature"], fixed["ignore_eos"], {"top_k", "x"} & fixed.keys()) == (0, True, set())
    assert sentinel.answer


@pytest.mark.parametrize(
    ("option", "checked"),
    [
        ("sampling: {top_p: 0.9, seed: 1}", True),
        ("extra_body: {traffic: {priority: 1}}", True),
        ("sampling: {temperature: 0.1}", False),
        ("sampling: {repetition_penalty: 1.2}", False),
        ("extra_body: {traffic: {stop: [' see']}}", False),
    ],
)
def test_an_answer_is_expected_only_where_nothing_can_change_it(option, checked):
    plan = plan_of(f"content: canary\n{option}")
    assert {prompt.answer is not None for prompt in (*first(plan, 1), next(plan.warmups()))} == {checked}


def test_extra_values_are_neither_stored_nor_hashed():
    text = "extra_body: {all: {key: %s, ignore_eos: null}, traffic: {auth: {token: %s}}}"
    plan, other = plan_of(text % ("hunter2", "hunter2")), plan_of(text % ("a", "b"))
    stored = plan.spec.storable()
    assert "hunter2" not in json.dumps(stored)
    assert msgspec.convert(stored, Spec).extra_body.all == {"key": "(hidden)", "ignore_eos": None}
    assert plan.prompts_digest == other.prompts_digest


def test_each_option_makes_another_workload():
    options = ["{}", "types: {zipf: 1}", "types: {zipf: 2}", "sampling: {temperature: 1}"]
    options += ["conversations: {turns: 2}", "extra_body: {traffic: {a: 1}}"]
    assert len({plan_of(option).workload_digest for option in options}) == len(options)


def test_too_much_prefix_text_is_refused_before_it_is_written():
    with pytest.raises(UsageError, match="limit of 50,000,000"):
        plan_of("tokens: {shared: 2000000}")
