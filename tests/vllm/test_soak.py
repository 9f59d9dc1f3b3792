import json

import pytest
import yaml

from tests.command import alh
from tests.conftest import ROOT

pytestmark = pytest.mark.vllm


def test_a_soak_of_real_vllm_passes_against_the_pinned_baseline(vllm_url, tmp_path):
    workload = yaml.safe_load((ROOT / "workloads/canary.yaml").read_text())
    workload["sentinels"] = {"cold_prompts": 0}  # their baseline would take longer than the traffic
    workload["policy"]["min_requests"] = 100  # for slow machines
    (tmp_path / "canary.yaml").write_text(yaml.safe_dump(workload))
    done = alh(
        *("soak", "--url", vllm_url, "--duration", "45s", "--workload", tmp_path / "canary.yaml"),
        *("--baseline", ROOT / "baselines/canary", "--out", tmp_path / "run", "--json"),
    )
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["findings"], verdict["requests"]["failed"]) == (0, [], 0)
    assert any("paired by prompt: acceptance length" in note for note in verdict["notes"])
    assert 2.7 < verdict["types"]["type-00"]["acceptance_length"] < 3.6
    assert verdict["types"]["type-00"]["cache_hit_rate"] > 0.8
