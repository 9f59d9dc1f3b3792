"""Every fault of the embedded engine is caught by its check, and every healthy engine passes them all.

`stale-drafts` leaves the text right, so no outside check can see it; the scheduler's tests prove it instead.
"""

import json
from contextlib import contextmanager

import pytest

from alh.launch.target import Target
from alh.probes.result import SAFE_IN_PRODUCTION, CheckName, Status
from alh.probes.run import ProbeOptions, probe
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from tests.canary.pairs import DISTINCT_PAIRS
from tests.command import alh
from tests.conftest import launched

pytestmark = pytest.mark.slow

# One long, hot prefix among shorter ones takes the damage of either fault.
WORKLOAD = """
content: canary
api: completions
types: {count: 4, hot: 1, hot_share: 0.5}
tokens: {shared: 30, hot_type: [700, 700], cold_type: [100, 600], fresh: [20, 40], output: 24}
arrivals: {clients: 4, pause_s: 0.04}
sentinels: {hot_prompts: 4, cold_prompts: 0}
policy: {min_requests: 1, warn_only: [time_to_first_token, time_per_output_token]}
"""


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "workload.yaml").write_text(WORKLOAD)
    return str(tmp_path / "workload.yaml")


@contextmanager
def engine(tmp_path, model, *arguments):
    with launched(Target(model=model, engine_args=arguments), tmp_path) as url:
        yield Target(urls=(url,))


def statuses(verdict):
    return {name: result.status for name, result in verdict.checks.items()}


@pytest.mark.parametrize("model", DISTINCT_PAIRS)
def test_a_healthy_engine_passes_every_check(tmp_path, workload, model):
    with engine(tmp_path, model, "--max-num-seqs", "16", "--kv-blocks", "200") as target:
        # Two warm-up sends put each type in the cache. Known answers would push it out of one so small.
        (warming := tmp_path / "warm.yaml").write_text(
            WORKLOAD.replace("cold_prompts", "known_answers: 0, cold_prompts")
        )
        soaked = soak(SoakOptions(target=target, workload=str(warming), duration_s=1, out=tmp_path / "run"))
        checks = *SAFE_IN_PRODUCTION, CheckName.PREEMPTION
        verdict = probe(ProbeOptions(target=target, workload=workload, checks=checks))
    assert soaked.verdict.findings == []
    assert statuses(verdict) == dict.fromkeys(checks, Status.PASS), verdict.checks


@pytest.mark.parametrize(
    ("fault", "model", "hits"),
    [
        ("eagle-drop-spiral", "canary-window", "hit 0 / 0 / 0"),
        ("sparse-retention", "canary-recurrent", "hit 0 / 0 / "),
    ],
)
def test_a_cache_that_misses_fails_the_probe_and_stops_a_soak_before_its_traffic(
    tmp_path, fault, model, hits
):
    with engine(tmp_path, model, "--fault", fault) as target:
        probed = alh("probe", "--url", *target.urls, "--check", "prefix-hits", "--json")
        soaked = soak(SoakOptions(target=target, duration_s=3600, out=tmp_path / "run")).verdict
    [finding] = json.loads(probed.stdout)["findings"]
    assert (probed.returncode, finding["signal"]) == (1, "cache_hit_rate")
    assert hits in finding["message"]
    assert ([finding.signal for finding in soaked.findings], soaked.requests.sent) == (["cache_hit_rate"], 0)


@pytest.mark.parametrize("fault", ["stale-lookahead", "nan-draft"])
def test_cache_rot_finds_a_damaged_prefix(tmp_path, workload, fault):
    with engine(tmp_path, "canary", "--fault", fault, "--block-size", "8") as target:
        for attempt in range(12):
            soak(SoakOptions(target=target, workload=workload, duration_s=12, out=tmp_path / str(attempt)))
            verdict = probe(ProbeOptions(target=target, workload=workload))
            if verdict.findings:
                break
    assert statuses(verdict) == {
        "answers": "pass",
        "cache-rot": "fail",
        "drafts": "pass",
        "prefix-hits": "pass",
        "sampling": "pass",
    }
    assert all(finding.cache_damaged and finding.current < finding.fresh_twin for finding in verdict.findings)


def test_step_time_fails_against_a_much_faster_baseline(tmp_path):
    with engine(tmp_path, "canary", "--max-num-seqs", "40") as target:
        earlier = {
            "status": "pass",
            "message": "",
            "figures": {"greedy_step_s": 1e-6, "sampled_step_s": 3600},
        }
        verdict = json.loads(alh("probe", "--url", *target.urls, "--check", "sampling", "--json").stdout)
        (tmp_path / "before.json").write_text(json.dumps(verdict | {"checks": {"step-time": earlier}}))
        done = alh(
            "probe", "--url", *target.urls, "--check", "step-time", "--baseline", tmp_path / "before.json"
        )
    assert done.returncode == 1
    assert "a greedy step takes" in done.stdout
    assert "a sampled step takes" not in done.stdout
