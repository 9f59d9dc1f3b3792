"""Servers that go wrong in the middle of a run never pass, and never keep it from ending."""

import asyncio
from pathlib import Path

import pytest

from alh.analysis.verdict import Outcome, Signal
from alh.errors import UsageError
from alh.launch.target import Target
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from tests.fake_server import serving

WORKLOAD = Path(__file__).with_name("small.yaml").read_text() + "  stall_s: 1\n"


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
