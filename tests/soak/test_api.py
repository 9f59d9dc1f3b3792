import asyncio
import signal
import threading

import pytest

from alh import api
from tests.fake_server import serving
from tests.soak.soaking import SMALL

pytestmark = pytest.mark.usefixtures("no_reports")
SHORT = {"duration_s": 1, "workload": SMALL, "rate": 60, "progress": False}


async def test_a_soak_passes_and_its_folder_gives_the_same_verdict(tmp_path):
    async with serving() as server:
        headers = {"X-Tenant": "blue"}
        verdict = await asyncio.to_thread(api.soak, url=server.url, headers=headers, out=tmp_path, **SHORT)
    api.assert_passed(verdict)
    assert verdict.requests.ok > 30
    assert {sent["X-Tenant"] for sent in server.headers} == {"blue"}
    assert api.analyze(str(tmp_path), junit=tmp_path / "again.xml") == verdict
    assert (tmp_path / "again.xml").read_text().count("<testcase") > 1


async def test_a_regression_fails_the_assertion_with_its_reason(tmp_path):
    async with serving(healthy_requests=3, then="refuse") as server:
        verdict = await asyncio.to_thread(api.soak, url=[server.url], out=tmp_path, **SHORT)
    with pytest.raises(AssertionError, match=r"(?s)^regression: .*no capacity"):
        api.assert_passed(verdict)


def test_too_little_evidence_fails_the_assertion(tmp_path):
    (tmp_path / "log.csv").write_text("timestamp\n1800000000\n")
    with pytest.raises(AssertionError, match=r"^inconclusive: "):
        api.assert_passed(api.analyze(tmp_path / "log.csv"))


def test_ctrl_c_reaches_the_caller_and_keeps_the_run(tmp_path):
    urls, ready, over = [], threading.Event(), threading.Event()

    async def serve_then_interrupt():
        async with serving() as server:
            urls.append(server.url)
            ready.set()
            await server.wait_for(60)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.to_thread(over.wait)

    threading.Thread(target=asyncio.run, args=[serve_then_interrupt()], daemon=True).start()
    ready.wait()
    with pytest.raises(KeyboardInterrupt):
        api.soak(url=urls, out=tmp_path, **SHORT | {"duration_s": 300})
    over.set()
    assert api.analyze(tmp_path).verdict is api.Outcome.INCONCLUSIVE


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"fault": "stale-lookahed"}, "stale-lookahead"),
        ({"engine_args": "--kv-blocks 9"}, "list"),
        ({"workload": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_wrong_usage_names_its_cause(tmp_path, wrong, cause):
    with pytest.raises(api.UsageError, match=cause):
        api.soak(out=tmp_path / "run", **SHORT | wrong)
