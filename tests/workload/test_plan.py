from collections import Counter
from itertools import pairwise, takewhile
from random import Random
from statistics import mean, stdev

import pytest

from alh.workload.generated import GeneratedPlan
from alh.workload.plan import offsets_s
from alh.workload.prose import Pool
from alh.workload.spec import Arrivals, Stage, load_spec


@pytest.mark.parametrize("name", ["canary", "skewed-30k"])
def test_a_request_depends_on_the_seed_and_its_number_alone(name):
    spec = load_spec(name)
    one, again, other = GeneratedPlan(spec, 1), GeneratedPlan(spec, 1), GeneratedPlan(spec, 2)
    one.traffic(3)
    assert one.traffic(10**9) == again.traffic(10**9) != other.traffic(10**9)
    assert one.prompts_digest == again.prompts_digest != other.prompts_digest
    assert one.workload_digest == other.workload_digest


def test_five_long_types_carry_half_of_the_canarys_traffic():
    plan = GeneratedPlan(load_spec("canary"), 0)
    prompts = [plan.traffic(number) for number in range(3000)]
    counts = Counter(prompt.prompt_type for prompt in prompts)
    prefixes = {p.prompt_type: round(p.cacheable_share * p.text.count(" ")) for p in prompts}
    hot = plan.type_names[:5]
    assert len(counts) == 60
    assert sum(counts[name] for name in hot) / 3000 == pytest.approx(0.5, abs=0.03)
    assert all(900 <= n <= 1100 if name in hot else 350 <= n <= 900 for name, n in prefixes.items())
    assert len({prompt.text.count(" ") % 32 for prompt in prompts}) == 32, "lengths must vary within a block"


@pytest.mark.parametrize("tokens_per_word", [1.25, 2.0])
def test_prose_is_sized_in_the_servers_tokens(tokens_per_word):
    plan = GeneratedPlan(load_spec("skewed-30k"), 0, tokens_per_word)
    prompts = [plan.traffic(number) for number in range(20)]
    tokens = [prompt.text.count(" ") * tokens_per_word for prompt in prompts]
    assert mean(tokens) == pytest.approx(30_000, rel=0.03)
    assert mean(prompt.cacheable_share for prompt in prompts) == pytest.approx(0.9, abs=0.01)
    assert len({prompt.text[:5000] for prompt in prompts}) == 1
    assert len({prompt.text[-5000:] for prompt in prompts}) == 20


def test_a_types_prefix_is_shared_and_not_copied():
    plan = GeneratedPlan(load_spec("skewed-30k"), 0, 1.3)
    prompts = [plan.traffic(number) for number in range(50)]
    assert len({id(p.prefix) for p in prompts}) == len({p.prompt_type for p in prompts}) < 50
    assert all(len(p.prefix) > 6 * len(p.tail) for p in prompts)


def test_a_fresh_part_may_be_longer_than_the_pool():
    assert Pool(0).cut(Random(0), 200_000).count(" ") == pytest.approx(200_000, abs=15)


def test_arrivals_are_poisson_and_quiet_spells_are_quiet():
    stages = [Stage(duration_s=100, rate=50), Stage(duration_s=100, rate=0)]
    times = list(takewhile(lambda t: t < 300, offsets_s(Arrivals(stages=stages), seed=0)))
    gaps = [b - a for a, b in pairwise(times) if b < 100]
    assert not [t for t in times if 100 <= t < 200]
    assert len(times) == pytest.approx(10_000, rel=0.04)
    assert stdev(gaps) == pytest.approx(mean(gaps), rel=0.06)
