import json

import pytest

from tests.command import alh

pytestmark = pytest.mark.vllm


def test_a_soak_of_real_vllm_passes_against_the_pinned_baseline(vllm_url, tmp_path, pytestconfig):
    baseline = pytestconfig.rootpath / "baselines/canary"
    done = alh(
        "soak", "--url", vllm_url, "--duration", "60s", "--baseline", baseline, "--out", tmp_path, "--json"
    )
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["findings"], verdict["requests"]["failed"]) == (0, [], 0)
    assert 2.7 < verdict["types"]["type-00"]["acceptance_length"] < 3.6
    assert verdict["types"]["type-00"]["cache_hit_rate"] > 0.8
