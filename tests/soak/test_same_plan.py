"""A restart and a resumption fit the stored workload again, and must arrive at the same prompts."""

from types import SimpleNamespace

import pytest
from msgspec.json import decode, encode
from msgspec.structs import replace

from alh.soak.resumption import as_first_fitted
from alh.workload.generated import GeneratedPlan
from alh.workload.sizing import fit_to_cache, fit_to_context
from alh.workload.spec import load_spec


@pytest.mark.parametrize("name", ["agentic", "canary", "kv-pressure", "skewed-30k"])
@pytest.mark.parametrize(
    ("content", "context", "tokens_per_word"), [("canary", 4096, 1.0), ("prose", 2048, 1.27)]
)
def test_every_shipped_workload_fits_to_itself(name, content, context, tokens_per_word):
    def plan_for(spec, cache_tokens):
        fitted = fit_to_cache(fit_to_context(spec, context, tokens_per_word)[0], cache_tokens)[0]
        return GeneratedPlan(fitted, 0, tokens_per_word)

    spec = replace(load_spec(name), content=content)
    first = plan_for(spec, 30_000)
    stored = SimpleNamespace(workload=decode(encode(first.spec.storable())))
    again = plan_for(as_first_fitted(spec, stored), 35_000)
    assert (again.spec, again.prompts_digest) == (first.spec, first.prompts_digest)
