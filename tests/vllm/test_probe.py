import json

import pytest

from alh.launch.target import Target
from tests.command import alh
from tests.conftest import VLLM, launched

pytestmark = pytest.mark.vllm


def test_sampling_catches_the_wrong_text_of_the_cpu_build(vllm_url):
    """That build is right when greedy, and wrong with speculation at any temperature above 0."""
    done = alh("probe", "--url", vllm_url, "--json")
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    assert (checks["sampling"]["status"], checks["prefix-hits"]["status"]) == ("fail", "pass")
    assert checks["drafts"]["status"] == "pass"


def test_prefix_hits_passes_on_sliding_windows(tmp_path):
    with launched(Target(vllm=VLLM, model="canary-window"), tmp_path) as url:
        done = alh("probe", "--url", url, "--check", "prefix-hits")
    assert done.returncode == 0, done.stdout
