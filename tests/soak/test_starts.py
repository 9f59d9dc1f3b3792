"""A folder is taken up again, wherever the last start was killed and whatever the clock has done since."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from alh.errors import UsageError
from alh.model.records import EventKind
from alh.server import clock
from alh.soak import resumption
from alh.soak.options import SoakOptions
from alh.soak.phases import Phases
from alh.soak.run import resume, soak
from alh.store.run import StoredRun, claim_folder
from alh.workload.spec import Spec
from tests.fake_server import serving
from tests.soak.soaking import SMALL, analyzed, options_for
from tests.workload.traces.samples import jsonl, outline

pytestmark = pytest.mark.usefixtures("no_reports")


async def start_and_stop(options, monkeypatch):
    async def interrupt(*_):
        raise asyncio.CancelledError

    with monkeypatch.context() as patch:
        patch.setattr(Phases, "_send_traffic", interrupt)
        await asyncio.to_thread(soak, options)


async def resumed(folder):
    return (await asyncio.to_thread(resume, SoakOptions(duration_s=1, out=folder))).verdict


@pytest.mark.parametrize("script", ["", "PRAGMA journal_mode=WAL; BEGIN; CREATE TABLE run (info)"])
async def test_a_kill_before_the_first_commit_leaves_the_folder_free(tmp_path, script):
    async with serving() as server:
        options = options_for(server, tmp_path, duration_s=0.3)
        resumption.save(options, "fake")
        with closing(sqlite3.connect(tmp_path / "run.sqlite")) as db:
            db.executescript(script)
        with pytest.raises(UsageError, match="start it again with --out"):
            await resumed(tmp_path)
        assert (await asyncio.to_thread(soak, options)).verdict.requests.ok


def test_a_file_that_cannot_be_read_is_never_taken_for_a_free_one(tmp_path):
    (tmp_path / "run.sqlite").write_text("damaged" * 100)
    with pytest.raises(UsageError, match="already holds a run"), claim_folder(tmp_path):
        pass


async def test_a_journal_that_a_kill_left_is_rolled_back(tmp_path, monkeypatch):
    async with serving() as server:
        await start_and_stop(options_for(server, tmp_path / "run"), monkeypatch)
    events = StoredRun(tmp_path / "run").events()
    with closing(sqlite3.connect(tmp_path / "run" / "run.sqlite")) as db:
        db.executescript("PRAGMA cache_size=1; BEGIN; INSERT INTO events (message) VALUES (zeroblob(999999))")
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert StoredRun(tmp_path / "killed").events() == events


@pytest.mark.parametrize("jump_s", [-86400 * 400, 86400 * 400])
async def test_a_clock_that_jumped_between_two_starts_blinds_nothing(tmp_path, monkeypatch, jump_s):
    async with serving() as server:
        await start_and_stop(options_for(server, tmp_path), monkeypatch)
        jumped = SimpleNamespace(time=lambda: time.time() + jump_s, monotonic=time.monotonic)
        monkeypatch.setattr(clock, "time", jumped)
        server.healthy_requests, server.then = len(server.bodies) + 30, "refuse"
        verdict = await resumed(tmp_path)
    assert "errors" in {finding.signal for finding in verdict.findings}
    assert analyzed(tmp_path) == verdict
    kinds = [event.kind for event in StoredRun(tmp_path).events()]
    assert kinds.index(EventKind.INTERRUPTED) < kinds.index(EventKind.RESUMED)


async def test_an_untouched_workload_that_another_release_read_otherwise_still_resumes(tmp_path, monkeypatch):
    shutil.copy(SMALL, workload := tmp_path / "mine.yaml")
    async with serving() as server:
        await start_and_stop(
            options_for(server, tmp_path, workload=str(workload), duration_s=0.3), monkeypatch
        )
        saved = json.loads((tmp_path / "resume.json").read_text())
        saved["workload"]["tokens"]["output"] = 0o24
        (tmp_path / "resume.json").write_text(json.dumps(saved))
        assert (await resumed(tmp_path)).requests.ok


@pytest.mark.parametrize("is_trace", [False, True])
async def test_a_run_from_before_a_setting_existed_resumes(tmp_path, monkeypatch, is_trace):
    def storable_without_it(spec):
        settings = storable(spec)
        del settings["policy"]["minimum_effect"]["preemptions"]
        return settings

    storable, folder = Spec.storable, tmp_path / "run"
    workload = jsonl(tmp_path, [outline(n, [1, n + 2], output=2) for n in range(9)]) if is_trace else SMALL
    async with serving() as server:
        with monkeypatch.context() as patch:
            patch.setattr(Spec, "storable", storable_without_it)
            await start_and_stop(options_for(server, folder, workload=str(workload), duration_s=0.3), patch)
        monkeypatch.setattr(resumption, "_is_untouched", lambda _: False)
        assert (await resumed(folder)).requests.ok
