from alh.store.run import StoredRun
from alh.workload.generated import GeneratedPlan
from alh.workload.spec import load_spec
from tests.conftest import ROOT


def test_the_pinned_baseline_holds_the_prompts_that_the_canary_workload_sends():
    pinned = StoredRun(ROOT / "baselines/canary").info
    assert pinned.prompts_digest == GeneratedPlan(load_spec("canary"), seed=0).prompts_digest, (
        "run `make baseline`"
    )
