import asyncio

import pytest

from alh.soak.run import soak
from tests.copying_server import Copier, spoiling
from tests.fake_server import serving
from tests.soak.soaking import SMALL, analyzed, options_for, stored

pytestmark = pytest.mark.usefixtures("no_reports")

WORKLOAD = SMALL.read_text().replace("known_answers: 0", "known_answers: 8")


async def soak_of(copier, tmp_path, more=""):
    (workload := tmp_path / "workload.yaml").write_text(WORKLOAD + more)
    async with serving(answer=copier.answer) as server:
        options = options_for(server, tmp_path / "run", workload=str(workload), rate=None)
        return (await asyncio.to_thread(soak, options)).verdict


async def test_cancelled_requests_are_on_hot_prefixes_and_count_as_neither_traffic_nor_errors(tmp_path):
    verdict = await soak_of(copier := Copier(), tmp_path, "cancel_share: 0.2\n")
    cancelled = stored(tmp_path / "run", "cancelled", "prompt_type")
    assert set(cancelled) - {"(known answers)"} <= {"type-00", "type-01"}
    assert copier.hang_ups > cancelled.count("(known answers)") == 4
    assert (verdict.requests.sent, verdict.requests.failed) == (len(stored(tmp_path / "run")), 0)
    assert not [finding for finding in verdict.findings if finding.signal in ("errors", "stall")]


async def test_a_share_of_zero_cancels_nothing(tmp_path):
    await soak_of(copier := Copier(), tmp_path, "cancel_share: 0\n")
    assert copier.hang_ups == 0


async def test_text_that_a_cancellation_corrupts_is_put_down_to_it_live_and_in_a_replay(tmp_path):
    verdict = await soak_of(spoiling(lambda copier, _: copier.hang_ups, copies=False), tmp_path)
    assert "a cancellation corrupts the text" in verdict.findings[0].message
    assert analyzed(tmp_path / "run").findings == verdict.findings
