import asyncio

import pytest
from aiohttp import web

from alh.errors import UsageError
from alh.launch.target import Target
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from alh.workload.traces import sample, source
from tests.fake_server import serving
from tests.soak.soaking import analyzed, options_for
from tests.workload.traces.samples import chat, jsonl


async def test_real_prompts_arrive_as_written_and_are_not_stored_even_when_refused(tmp_path):
    async def refuse_some(_, body):
        if "odd_field" in body:
            return web.json_response({"error": {"message": f"cannot take {body}"}}, status=400)
        return None

    rows = [chat(f"Confidential {n}", top_p=0.5, max_tokens=7) for n in range(30)]
    jsonl(tmp_path, [chat("Confidential too", extra={"odd_field": 1}), *rows])
    (workload := tmp_path / "load.yaml").write_text(
        "trace: {path: trace.txt, loop: false}\npolicy: {min_requests: 10}"
    )
    async with serving(answer=refuse_some) as server:
        options = SoakOptions(
            target=Target(urls=(server.url,)), duration_s=300, workload=str(workload), out=tmp_path / "run"
        )
        verdict = (await asyncio.to_thread(soak, options)).verdict
    assert (verdict.verdict, verdict.requests.sent, verdict.requests.failed) == ("pass", 31, 1)
    traffic = [body for body in server.bodies if "top_p" in body]
    assert sorted(str(body["messages"]) for body in traffic) == sorted(str(row["messages"]) for row in rows)
    assert all(body["max_tokens"] == 7 and "ignore_eos" not in body for body in traffic)
    assert not any(b"Confidential" in file.read_bytes() for file in options.out.iterdir())


async def test_a_bad_row_far_into_a_trace_keeps_the_run_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_CHECK_S", -1)
    monkeypatch.setattr(sample, "_MOST_REQUESTS", 5)
    trace = jsonl(tmp_path, [*(chat(f"Question {n}") for n in range(30)), {"messages": 5}])
    async with serving() as server:
        options = options_for(
            server, tmp_path / "run", workload=str(trace), rate=None, clients=1, duration_s=60
        )
        with pytest.raises(UsageError, match=r"line 31 .* `alh analyze .*run` judges the run so far"):
            await asyncio.to_thread(soak, options)
    verdict = analyzed(tmp_path / "run")
    assert (verdict.verdict, verdict.requests.ok) == ("inconclusive", 30)
