"""The search on servers of known capacity, and whole sweeps of a scripted one."""

import asyncio
import json

import msgspec
import numpy as np
import pytest

from alh import api
from alh.errors import UsageError
from alh.experiments.bench import Sent
from alh.experiments.measured import Measured
from alh.experiments.sweep.result import conclude
from alh.experiments.sweep.search import next_clients, next_rate
from alh.experiments.sweep.step import Step, judge_step
from alh.model.policy import Policy
from alh.model.verdict import RequestCounts
from alh.workload.spec import Arrivals
from tests.analysis.soaks import verdict_of
from tests.experiments.scripted import queued, workload_in
from tests.fake_server import serving
from tests.store.sample_runs import store

PERFORMANCE = verdict_of(queued(1, 10, 1, 0.1)).performance


def step(served_rps, rate=None, clients=None, meets=True, client_limit=None):
    return Step(
        load=f"{rate or clients}",
        rate_rps=rate,
        clients=clients,
        meets_slos=meets,
        problems=[] if meets or client_limit else ["It is slow."],
        client_limit=client_limit,
        requests=RequestCounts(sent=1, ok=1, failed=0),
        performance=msgspec.structs.replace(PERFORMANCE, requests_per_s=served_rps),
        acceptance_length=None,
        cache_hit_rate=None,
        run="",
    )


def searched(slots, service_s, meets):
    scouts, steps = [], []
    while clients := next_clients(scouts, 1000):
        scouts.append(step(min(clients, slots) / service_s, clients=clients))
    while rate := next_rate(scouts, steps):
        steps.append(step(rate, rate=rate, meets=meets(rate)))
    return conclude(steps, scouts, None, ["ttft_p99=1s"], 0, [], None)


@pytest.mark.parametrize("share", [2, 0.9, 0.5, 0.05])
@pytest.mark.parametrize(("slots", "service_s"), [(4, 0.1), (20, 3), (200, 0.5)])
def test_the_search_lands_just_below_the_capacity(slots, service_s, share):
    most = slots / service_s
    result = searched(slots, service_s, lambda rate: rate <= share * most)
    assert 0.95 <= result.capacity_rps / (min(share, 1) * most) <= 1
    assert result.verdict == "pass" and len(result.steps) <= 12


def test_a_search_that_meets_nothing_ends_and_says_so():
    result = searched(4, 0.1, lambda _: False)
    assert (result.verdict, result.capacity_rps) == ("regression", None)
    assert result.summary.startswith("No load meets ttft_p99=1s")


def test_where_alh_is_the_limit_the_capacity_is_a_lower_bound():
    held_back = step(15, rate=20, meets=False, client_limit="alh was the limit.")
    result = conclude([step(10, rate=10), held_back], [], None, [], 0, [], None)
    assert "at least 10 requests/s" in result.summary and "alh was the limit" in result.summary
    assert conclude([held_back], [], None, [], 0, [], None).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("rate", "late_s", "meets", "words"),
    [(32, 0, True, ""), (44, 0, False, "keep up"), (20, 0.5, False, "alh")],
)
def test_a_step_tells_an_overload_from_chance_and_from_a_late_client(tmp_path, rate, late_s, meets, words):
    records = [
        msgspec.structs.replace(r, due_at=r.timestamp - late_s) for r in queued(rate, 10 * rate, 4, 0.1)
    ]
    measured = Measured.read(store(tmp_path, records))
    judged = judge_step(
        measured, Arrivals(rate=rate), Sent(len(records), 10, 0.1), Policy(), may_overload=True
    )
    assert judged.meets_slos is meets
    assert words in " ".join([*judged.problems, judged.client_limit or ""])


async def swept(tmp_path, server, **arguments):
    usual = {
        "out": tmp_path / "out",
        "workload": workload_in(tmp_path),
        "duration_s": 0.01,
        "progress": False,
    }
    return await asyncio.to_thread(api.sweep, url=server.url, **usual | arguments)


async def test_each_step_has_fresh_tails_and_enough_requests_for_its_percentile(tmp_path):
    async with serving() as server:
        result = await swept(tmp_path, server, clients=[4, 1], slo="ttft_p95=1h")
    assert result.verdict == "pass" and result.capacity_rps == max(each.served_rps for each in result.steps)
    assert [each.clients for each in result.steps] == [1, 4]
    assert all(each.performance.ttft_s.count >= 40 and each.performance.chunk_gap_s for each in result.steps)
    prompts = [body["prompt"] for body in server.bodies[-result.requests.sent :]]
    assert len(set(prompts)) == len(prompts)
    first, second = (Measured.read(tmp_path / each.run).requests for each in result.steps)
    assert np.max(first.observed_at) <= np.min(second.timestamp)
    out = tmp_path / "out"
    assert json.loads((out / "sweep.json").read_text())["capacity_rps"] == result.capacity_rps
    assert "against throughput" in (out / "report.html").read_text()
    assert "4 clients" in (out / "summary.md").read_text()


async def test_an_impossible_slo_ends_the_search_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("alh.report.html.render_page", lambda _: "")
    async with serving() as server:
        result = await swept(tmp_path, server, slo="latency_p99=0.001ms")
    assert (result.verdict, result.capacity_rps, len(result.steps)) == ("regression", None, 1)
    assert "No load meets latency_p99=0.001ms, not even 1 client" in result.summary


@pytest.mark.parametrize("arguments", [{"rates": [0]}, {"rates": [1], "clients": [1]}, {"slo": "speed=1s"}])
def test_bad_loads_are_refused_before_anything_starts(tmp_path, arguments):
    with pytest.raises(UsageError):
        api.sweep(out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()
