"""No word of a server's is kept once it has been sent a user's own text, and no key goes astray."""

import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from alh.errors import NotReadyError
from alh.launch.process import EngineProcess
from alh.model.records import Role
from alh.server.metrics import read_metrics
from alh.workload.spec import load_spec
from tests.fake_server import client_of, event, serving, streaming
from tests.launch.test_process import command
from tests.load.wiring import PROMPT, SMALL, fitted
from tests.waiting import wait_until

SECRET = "Our merger with Initech is not yet public."
ERROR = {"error": {"message": f"cannot render {SECRET}", "type": "InternalServerError"}}
WORKLOADS = {
    "prompt file": "prompts: {files: [prompt.txt]}",
    "real trace": "trace: {path: trace.jsonl}",
    "extra body": f"tokens: {{hot_type: 100}}\nextra_body: {{traffic: {{documents: [{{text: {SECRET}}}]}}}}",
}


def answering(status, body):
    async def answer(*_):
        return web.json_response(body, status=status)

    return answer


def raw(data):
    async def answer(request, _):
        request.transport.write(data.encode())
        request.transport.close()
        return web.Response()

    return answer


@pytest.fixture(params=WORKLOADS)
def spec(request, tmp_path):
    (tmp_path / "prompt.txt").write_text(SECRET)
    (tmp_path / "trace.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": SECRET}]}))
    (tmp_path / "workload.yaml").write_text(WORKLOADS[request.param])
    return load_spec(str(tmp_path / "workload.yaml"))


async def test_an_error_is_only_its_status_and_type_whichever_request_it_answers(spec):
    answers = [
        (answering(500, ERROR), "HTTP 500 (InternalServerError)"),
        (answering(400, {"detail": SECRET, "type": SECRET}), "HTTP 400"),
        (streaming(event(**ERROR)), "error in the stream (InternalServerError)"),
        (streaming(f"event: error\ndata: {SECRET}\n\n".encode()), "error in the stream"),
        (streaming(f"data: {SECRET}\n\n".encode()), "unreadable event"),
        (streaming(event(usage={"prompt_tokens": SECRET})), "unreadable event"),
        (raw(f"{SECRET}\r\n\r\n"), "the answer is not well-formed HTTP"),
        (raw("HTTP/1.1 200 Initech\r\nInitech: a"), "the server closed the connection"),
        (raw(f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{SECRET}\r\n"), "the answer"),
    ]
    async with serving() as server, fitted(server, spec=spec) as (_, client):
        for server.answer, start in answers:
            error = (await client.send(PROMPT, Role.PROBE)).error
            assert error.startswith(start)
            assert "Initech" not in error


async def test_an_error_before_the_run_is_withheld_too_but_keeps_its_hint(spec):
    async with serving(answer=answering(500, {"error": f"bad template in {SECRET}"})) as server:
        with pytest.raises(NotReadyError, match="HTTP 500; for a model with no chat template"):
            await fitted(server, spec=spec).__aenter__()


async def test_generated_prompts_keep_the_servers_words():
    async with serving() as server, fitted(server, spec=load_spec(str(SMALL))) as (_, client):
        server.answer = answering(500, {"error": {"message": "out of memory"}})
        assert (await client.send(PROMPT, Role.TRAFFIC)).error == "HTTP 500: out of memory"


@pytest.mark.parametrize(("status", "error"), [(400, "prompt refused (HTTP 400)"), (500, "HTTP 500")])
async def test_a_real_prompt_that_is_refused_is_told_from_a_failure(status, error):
    async with serving(answer=answering(status, SECRET)) as server, client_of(server, []) as client:
        assert (await client.send(replace(PROMPT, users_own=True), Role.TRAFFIC)).error == error


def test_an_engines_log_keeps_a_tracebacks_shape_and_none_of_its_words(tmp_path):
    prefix = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:67]"
    frame = f'{prefix}   File "{__file__}", line 3, in step'
    lines = [
        f"INFO prompt: {SECRET}",
        frame,
        '  File "/Initech.py", line 1, in f',
        f"{prefix} KeyError: {SECRET}",
    ]
    script = 'echo ready; until [ -e "$GO" ]; do sleep 0.01; done; printf "%s\\n" "$@"'
    go = tmp_path / "go"
    with EngineProcess(command("sh", "-c", script, "-", *lines, GO=str(go)), tmp_path / "log") as engine:
        wait_until(engine.log_tail)
        engine.withhold_messages()
        go.touch()
        wait_until(lambda: engine.exit_status is not None)
    ready, _, *rest = engine.log_tail()
    assert (ready, rest) == ("ready", [frame, f"{prefix} KeyError"])


async def test_each_replica_gets_only_its_own_key(monkeypatch):
    async with serving() as named, serving() as other:
        monkeypatch.setenv("OPENAI_API_KEY", "hunter2")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{named.url}/v1")
        named.metrics = lambda: web.Response(status=307, headers={"Location": f"{other.url}/metrics"})
        async with fitted(named, other):
            pass
    assert {headers["Authorization"] for headers in named.headers} == {"Bearer hunter2"}
    assert {headers.get("Authorization") for headers in other.headers} == {None}


async def test_a_401_says_which_variable_to_set():
    async with serving(key="hunter2") as server, client_of(server, []) as client:
        transport = client.transport
        [scrape] = (await read_metrics(transport.session, transport.endpoint, transport.clock)).scrapes
        assert "set ALH_API_KEY" in scrape.error
        assert "set ALH_API_KEY" in (await client.send(PROMPT, Role.SENTINEL)).error
