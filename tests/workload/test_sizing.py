from statistics import mean

import pytest
from msgspec.structs import replace

from alh.errors import UsageError
from alh.workload.generated import GeneratedPlan
from alh.workload.sizing import fit_to_cache, fit_to_context
from alh.workload.spec import load_spec
from tests.workload.plans import first, whole_text


@pytest.mark.parametrize("name", ["canary", "skewed-30k", "agentic", "kv-pressure"])
@pytest.mark.parametrize("context", [512, 1024, 8192])
def test_a_workload_shrinks_to_a_short_context_and_says_so(name, context):
    spec, notice = fit_to_context(load_spec(name), context, 1.3)
    prompts = first(GeneratedPlan(spec, 0, 1.3), 200)
    longest = max(whole_text(prompt).count(" ") * 1.3 + prompt.max_tokens for prompt in prompts)
    if (name, context) == ("canary", 8192):
        assert (spec, notice) == (load_spec(name), None)
    else:
        assert 0.5 * context < longest < context
        assert f"context of {context:,}" in notice
    assert fit_to_context(spec, context, 1.3) == (spec, None)


def test_a_context_with_no_room_is_refused():
    with pytest.raises(UsageError, match="no room"):
        fit_to_context(load_spec("skewed-30k"), 128, 1.3)


def test_canary_documents_shrink_to_the_keys_there_are():
    spec, _ = fit_to_context(replace(load_spec("skewed-30k"), content="canary"), 131_072, 1)
    assert 2900 < spec.tokens.longest_prompt <= 2976


@pytest.mark.parametrize(("context", "cache"), [(4096, 131_072), (32_768, 700_000)])
def test_kv_pressure_outgrows_the_cache_that_the_server_reports(context, cache):
    spec, notices = fit_to_cache(fit_to_context(load_spec("kv-pressure"), context, 1)[0], cache)
    plan = GeneratedPlan(spec, 0)
    assert plan.prefix_tokens == pytest.approx(1.5 * cache, rel=0.1)
    hot = plan.type_names[: spec.types.hot]
    unshared = mean(
        (prompt.tail if prompt.prompt_type in hot else prompt.text).count(" ") + prompt.max_tokens
        for prompt in first(plan, 200)
    )
    assert spec.arrivals.clients * unshared == pytest.approx(1.3 * cache, rel=0.15)
    assert len(notices) == 2
    assert fit_to_cache(spec, 2 * cache) == (spec, []), "a resumed run keeps its numbers"


def test_a_cache_of_unknown_size_is_a_notice():
    spec, [notice] = fit_to_cache(load_spec("kv-pressure"), None)
    assert spec == load_spec("kv-pressure")
    assert "does not report" in notice
