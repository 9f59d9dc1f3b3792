import json
from urllib.request import Request, urlopen

import pytest

from alh.launch.target import Target
from tests.command import alh
from tests.conftest import ROOT, launched

pytestmark = [pytest.mark.reproduction, pytest.mark.timeout(1200)]


def cache_rot(url):
    done = alh("probe", "--url", url, "--check", "cache-rot", "--json")
    print(done.stderr, done.stdout)
    return json.loads(done.stdout)


def test_cache_rot_fails_on_an_affected_release_until_its_cache_is_reset(tmp_path):
    with launched(Target(vllm=ROOT / ".venv-vllm" / "0.22.1"), tmp_path) as url:
        for attempt in range(3):
            alh("soak", "--url", url, "--duration", "150s", "--out", tmp_path / f"traffic-{attempt}")
            if (aged := cache_rot(url))["findings"]:
                break
        assert aged["verdict"] == "regression"
        assert all(finding["current"] < finding["fresh_twin"] for finding in aged["findings"])

        urlopen(Request(f"{url}/reset_prefix_cache", method="POST")).close()
        assert cache_rot(url)["verdict"] == "inconclusive"  # nothing is cached, and asking warms it again
        assert cache_rot(url)["verdict"] == "pass"
