"""A run that was killed or interrupted can be judged, and finished."""

import asyncio
import json
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import asynccontextmanager, chdir
from dataclasses import replace
from itertools import takewhile

import msgspec
import pytest

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.launch.target import Target
from alh.model.records import Shard
from alh.server.access import Access
from alh.soak import resumption
from alh.soak.options import SoakOptions
from alh.soak.phases import Phases
from alh.soak.run import resume, soak
from alh.store.run import StoredRun, claim_folder
from alh.workload.plan import offsets_s
from alh.workload.spec import Arrivals
from tests.command import ALH
from tests.fake_server import serving
from tests.soak.soaking import SMALL, analyzed, options_for, stored
from tests.waiting import until
from tests.workload.traces.samples import jsonl

pytestmark = pytest.mark.usefixtures("no_reports")


def only_resume(folder, **changes):
    return SoakOptions(duration_s=600, out=folder, **changes)


@asynccontextmanager
async def running(*arguments, cwd):
    process = await asyncio.create_subprocess_exec(
        *ALH, "soak", "--json", *map(str, arguments), cwd=cwd, stdout=subprocess.PIPE
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_a_run_survives_a_kill_and_then_ctrl_c_and_ends_with_its_whole_plan_sent(tmp_path):
    folder, traffic, holding = tmp_path / "run", [], True

    async def answer(request, body):
        """Holds the first request, so that one is surely in flight at the kill."""
        if request.headers.get("X-Request-Id", "").startswith("alh.traffic"):
            traffic.append(body["prompt"])
            if holding and len(traffic) == 1:
                await asyncio.Future()

    shutil.copy(SMALL, tmp_path / "mine.yaml")
    async with serving(answer=answer) as server:
        arguments = [
            "--url",
            server.url,
            "--workload",
            "mine.yaml",
            "--rate",
            20,
            "--duration",
            "6s",
            "--seed",
            3,
        ]
        async with running(*arguments, "--out", "run", cwd=tmp_path):
            await until(lambda: len(stored(folder)) >= 15)
        holding, kept, answered = False, stored(folder), len(traffic)
        assert answered > len(kept) >= 15 and 0 not in kept
        killed = analyzed(folder)
        assert (killed.verdict, killed.requests.ok) == ("inconclusive", len(kept))
        assert "is unfinished" in killed.summary
        baseline = stored(folder, "sentinel", "sweep").count(0)

        async with running("--resume", ".", cwd=folder) as process:
            await until(lambda: len(stored(folder)) >= len(kept) + 15)
            process.send_signal(signal.SIGINT)
            interrupted = json.loads((await process.communicate())[0])
        assert (process.returncode, "interrupted" in interrupted["summary"]) == (3, True)
        assert msgspec.json.decode(msgspec.json.encode(analyzed(folder))) == interrupted

        verdict = (await asyncio.to_thread(resume, only_resume(folder))).verdict

    planned = len(list(takewhile(lambda offset_s: offset_s < 6, offsets_s(Arrivals(rate=20), 3))))
    assert stored(folder) == list(range(planned))
    sends = Counter(traffic)
    assert len(sends) == planned
    assert sends[traffic[0]] == 2
    assert {sends[prompt] for prompt in traffic[1 : len(kept) // 2]} == {1}
    assert stored(folder, "sentinel", "sweep").count(0) == baseline
    assert (verdict.verdict, verdict.requests.ok, verdict.findings) == ("pass", planned, [])
    assert any("resumed after a gap" in note for note in verdict.notes)
    assert analyzed(folder) == verdict
    with pytest.raises(UsageError, match="has finished"):
        resume(only_resume(folder))


@pytest.fixture
async def interrupted(tmp_path, monkeypatch):
    """A server, and the folder of a soak of it that was interrupted at once."""

    async def interrupt(_):
        raise asyncio.CancelledError

    shutil.copy(SMALL, tmp_path / "mine.yaml")
    async with serving() as server:
        target = Target(urls=(server.url,), access=Access(headers=("X-Tenant: hunter2",)))
        outlets = OutletOptions(webhook_url=f"{server.url}/hunter2")
        options = options_for(
            server, tmp_path / "run", target=target, workload="mine.yaml", outlets=outlets, seed=4
        )
        with monkeypatch.context() as patch, chdir(tmp_path):
            patch.setattr(Phases, "run", interrupt)
            await asyncio.to_thread(soak, options)
        yield server, options


async def test_secrets_are_not_stored_and_are_asked_for_again(interrupted):
    _, options = interrupted
    assert not any(b"hunter2" in path.read_bytes() for path in options.out.iterdir())
    with pytest.raises(UsageError, match="give --header again for X-Tenant"):
        resume(only_resume(options.out))
    verdict = (await asyncio.to_thread(resume, replace(options, outlets=OutletOptions()), {"seed"})).verdict
    assert verdict.verdict == "pass"
    assert any("--webhook was not stored" in note for note in verdict.notes)


def test_a_secret_among_the_engines_arguments_must_be_given_again(tmp_path):
    options = SoakOptions(target=Target(engine_args=("--api-key", "hunter2")), duration_s=1, out=tmp_path)
    resumption.save(options, "canary")
    assert "hunter2" not in (tmp_path / "resume.json").read_text()
    with pytest.raises(UsageError, match=r"give them again after --: --api-key \[secret\]"):
        resumption.restored(only_resume(tmp_path), ()).__enter__()
    with resumption.restored(options, ()) as (restored, _):
        assert restored == options


async def test_what_would_make_it_another_run_is_refused_and_loses_nothing(interrupted, tmp_path):
    server, options = interrupted
    events = StoredRun(options.out).events()

    async def refused(message, given=options, chosen=()):
        with pytest.raises(UsageError, match=message):
            await asyncio.to_thread(resume, given, chosen)

    await refused("--seed is not as it was", replace(options, seed=0), {"seed"})
    await refused("--hours or --duration is not", replace(options, duration_s=600), {"duration_s"})
    await refused("--rate is not", replace(options, rate=1))
    await refused("--shard is not", replace(options, shard=Shard(1, 2)))
    await refused("--url is not", replace(options, target=Target(urls=(f"{server.url}/other",))))
    await refused("holds no run to resume", only_resume(tmp_path / "nowhere"))
    with pytest.raises(UsageError, match="holds an unfinished run; --resume it"):
        soak(options)
    with claim_folder(options.out, resume=True):
        await refused("another run is using")
    server.card = {"id": "other"}
    await refused("the model is 'other', not 'fake'")
    server.card, server.context = {}, 300
    await refused("the workload differs in `tokens`")
    (tmp_path / "mine.yaml").write_text(SMALL.read_text().replace("count: 4", "count: 5"))
    await refused("mine.yaml has changed")
    (options.out / "resume.json").write_text("{")
    await refused("cannot read .*resume.json")
    assert StoredRun(options.out).events() == events
    assert not (tmp_path / "nowhere").exists()


async def test_a_run_from_before_rows_were_converted_goes_on_with_the_requests_that_it_began(
    tmp_path, monkeypatch
):
    async def interrupt(_):
        raise asyncio.CancelledError

    trace = jsonl(tmp_path, [{"prompt": f"Question {n}", "output_tokens": 5} for n in range(4)])
    async with serving() as server:
        options = options_for(server, tmp_path / "run", workload=str(trace), duration_s=0.5)
        with monkeypatch.context() as patch:
            patch.setattr(Phases, "run", interrupt)
            await asyncio.to_thread(soak, replace(options, literal_trace=True))
        saved = json.loads((file := options.out / "resume.json").read_text())
        del saved["options"]["literal_trace"], saved["workload"]["trace"]["literal"]
        file.write_text(json.dumps(saved))
        await asyncio.to_thread(resume, only_resume(options.out))
    assert {body["max_tokens"] for body in server.bodies if "output_tokens" in body} == {256}
