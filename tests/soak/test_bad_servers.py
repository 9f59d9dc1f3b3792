"""Servers that go wrong in the middle of a run never pass, and never keep it from ending."""

import asyncio
from itertools import count

import pytest

from alh.errors import UsageError
from alh.launch.target import Target
from alh.model.records import EventKind
from alh.model.verdict import Outcome, Signal
from alh.soak import watchdog
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from alh.store.run import StoredRun
from tests.fake_server import event, serving, streaming
from tests.soak.soaking import SMALL, analyzed, options_for, stored

pytestmark = pytest.mark.usefixtures("no_reports")

WORKLOAD = SMALL.read_text() + "  stall_s: 1\n"


async def soak_fake(tmp_path, **settings):
    (tmp_path / "workload.yaml").write_text(WORKLOAD)
    async with serving(**settings) as server:
        options = SoakOptions(
            target=Target(urls=(server.url,)),
            duration_s=2,
            workload=str(tmp_path / "workload.yaml"),
            out=tmp_path / "run",
        )
        return (await asyncio.to_thread(soak, options)).verdict


@pytest.mark.parametrize("healthy_requests", [5, 60], ids=["in the warm-up", "under load"])
async def test_a_server_that_hangs_is_a_stall(tmp_path, healthy_requests):
    verdict = await soak_fake(tmp_path, healthy_requests=healthy_requests, then="hang")
    assert [finding.signal for finding in verdict.findings] == [Signal.STALL]
    assert any("requests unanswered" in note for note in verdict.notes)


@pytest.mark.parametrize("then", ["refuse", "die"])
async def test_a_server_that_fails_every_request_is_a_regression(tmp_path, then):
    verdict = await soak_fake(tmp_path, healthy_requests=3, then=then)
    assert (verdict.verdict, verdict.requests.ok) == (Outcome.REGRESSION, 0)
    assert {finding.signal for finding in verdict.findings} == {Signal.ERRORS}


async def test_prompts_that_the_server_rejects_are_wrong_usage_and_no_regression(tmp_path):
    with pytest.raises(UsageError, match=r"type-00.*the prompt is too long"):
        await soak_fake(tmp_path, healthy_requests=3, then="reject")


def hanging_in_traffic(requests):
    """An `answer` that never comes for these of the traffic's requests, counted from 0."""
    numbers = count()

    async def answer(request, _):
        if request.headers.get("X-Request-Id", "").startswith("alh.traffic") and next(numbers) in requests:
            await asyncio.Future()

    return answer


async def test_a_hang_near_the_end_is_a_stall_without_waiting_out_the_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_LEAST_STALL_SHARE", 0.01)
    (tmp_path / "workload.yaml").write_text(SMALL.read_text() + "  stall_s: 60\n")
    async with serving(answer=hanging_in_traffic(range(10, 10**6))) as server:
        options = options_for(server, tmp_path / "run", workload=str(tmp_path / "workload.yaml"))
        verdict = (await asyncio.to_thread(soak, options)).verdict
    [stall] = verdict.findings
    assert stall.signal is Signal.STALL
    assert stall.current < 60
    assert analyzed(tmp_path / "run") == verdict
    assert EventKind.HUNG in [event.kind for event in StoredRun(tmp_path / "run").events()]


async def test_a_server_that_drips_tokens_cannot_hold_the_run_open(tmp_path, monkeypatch):
    async def drip(response):
        while True:
            await response.write(event(choices=[{"text": " word"}]))
            await asyncio.sleep(0.05)

    async def answer(request, body):
        if request.headers.get("X-Request-Id", "").startswith("alh.traffic") and next(numbers) >= 10:
            return await streaming(then=drip)(request, body)
        return None

    numbers = count()
    monkeypatch.setattr(watchdog, "DRAIN_S", 0.5)
    (tmp_path / "workload.yaml").write_text(
        SMALL.read_text().replace("{ clients: 4 }", "{ rate: 40, max_in_flight: 5 }")
    )
    async with serving(answer=answer) as server:
        options = options_for(server, tmp_path / "run", workload=str(tmp_path / "workload.yaml"), rate=None)
        verdict = (await asyncio.to_thread(soak, options)).verdict
    assert (verdict.verdict, verdict.requests.ok) == (Outcome.INCONCLUSIVE, 10)
    assert verdict.requests.unsent == len(stored(tmp_path / "run", "unsent")) > 10
    assert any("ended with 5 requests unanswered" in note for note in verdict.notes)
