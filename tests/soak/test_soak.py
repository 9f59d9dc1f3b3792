"""Whole soaks, through the command line."""

import json
import signal
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from alh.errors import NotReadyError, UsageError
from alh.launch.command import free_port
from alh.launch.target import Target
from alh.soak import run
from alh.soak.options import SoakOptions
from tests.command import ALH, alh
from tests.waiting import wait_until

SMALL = Path(__file__).with_name("small.yaml")
HOT = {f"type-0{index}" for index in range(5)}


def traffic_stored(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder}/run.sqlite?mode=ro", uri=True)) as db:
            return db.execute("SELECT count(*) FROM requests WHERE role = 'traffic'").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


@contextmanager
def soaking(folder):
    """A long soak that has stored some traffic, and the processes that it launched."""
    argv = [*ALH, "soak", "--hours", "1", "--workload", SMALL, "--out", folder, "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as soak:
        try:
            wait_until(lambda: traffic_stored(folder) >= 20)
            yield soak, psutil.Process(soak.pid).children(recursive=True)
        finally:
            soak.kill()


def test_a_healthy_server_passes_and_the_key_is_kept_nowhere(engine_url, tmp_path, monkeypatch):
    monkeypatch.setenv("ALH_API_KEY", "hunter2-hunter2")
    done = alh(
        "soak", "--url", f"{engine_url}/v1", "--workload", SMALL, "--duration", "3s", "--json", cwd=tmp_path
    )
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["verdict"], verdict["findings"]) == (0, "pass", [])
    assert verdict["requests"]["ok"] == sum(summary["requests"] for summary in verdict["types"].values())
    assert 2 < verdict["types"]["type-00"]["acceptance_length"] < 4.5
    assert 0.5 < verdict["types"]["type-00"]["cache_hit_rate"] < 0.9
    [folder] = (tmp_path / "runs").iterdir()
    assert traffic_stored(folder) == verdict["requests"]["sent"]
    assert (folder / "report.html").exists()
    assert b"hunter2" not in b"".join(
        [done.stderr.encode(), *(path.read_bytes() for path in folder.iterdir())]
    )
    assert json.loads(alh("analyze", folder, "--json").stdout) == verdict

    again = alh("soak", "--url", engine_url, "--out", folder)
    assert (again.returncode, again.stderr) == (
        2,
        f"alh: {folder} already holds a run; choose another --out\n",
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_a_verdict_and_ends_the_engine(tmp_path, number):
    with soaking(tmp_path) as (soak, engine):
        soak.send_signal(number)
        verdict = json.loads(soak.communicate()[0])
    assert verdict["requests"]["ok"] == traffic_stored(tmp_path) >= 20
    assert (soak.returncode, verdict["findings"]) == (3, [])
    assert engine
    assert not any(process.is_running() for process in engine)


def test_a_calling_program_gets_its_signal_handlers_back(tmp_path):
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(NotReadyError):
        run.soak(SoakOptions(target=Target(urls=(f"127.0.0.1:{free_port()}",)), duration_s=1, out=tmp_path))
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_an_engine_that_dies_in_mid_run_is_a_regression(tmp_path):
    with soaking(tmp_path) as (soak, engine):
        next(process for process in engine if "serve" in process.cmdline()).kill()
        verdict = json.loads(soak.communicate()[0])
    assert soak.returncode == 1
    assert any("exited with status 137" in finding["message"] for finding in verdict["findings"])
    assert json.loads(alh("analyze", tmp_path, "--json").stdout) == verdict


def test_an_engine_that_dies_at_start_shows_its_last_words(tmp_path):
    done = alh("soak", "--out", tmp_path, "--", "--no-such-flag")
    assert done.returncode == 3
    assert "before it was ready" in done.stderr
    assert "--no-such-flag" in done.stderr.partition("engine.log ends:")[2]


def test_a_server_that_is_down_leaves_no_empty_run(tmp_path):
    done = alh("soak", "--url", f"127.0.0.1:{free_port()}", "--out", tmp_path / "run")
    assert (done.returncode, list(tmp_path.iterdir())) == (3, [])
    assert "the connection was refused; is the server up at that address?" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hours 1 --duration 5s", "not both"),
        ("--hours nan", "the duration must be above 0"),
        ("--rate 0", "--rate must be above 0"),
        ("--fault stale", "stale-lookahead"),
        ("--engine vlm", "`embedded`, `vllm` or a YAML file"),
        ("--vllm nowhere", "--vllm nowhere does not exist"),
        ("--baseline nowhere", "does not exist"),
        ("--resume a --out b", "not both"),
        ("http://127.0.0.1:1", "put --url before its address"),
    ],
)
def test_wrong_usage_is_one_line(tmp_path, arguments, message):
    done = alh("soak", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["missing", "folder", "notes.txt"])
def test_a_baseline_that_is_no_run_is_refused_before_an_engine_is_looked_for(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("no log")
    target = Target(vllm=tmp_path / "nowhere")
    with pytest.raises(UsageError, match=f"{name}.*For --baseline, give the folder"):
        run.soak(SoakOptions(target=target, duration_s=1, baseline=tmp_path / name, out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.longest
def test_stale_lookahead_is_caught_live_and_a_replay_agrees_to_the_instant(tmp_path):
    argv = [*ALH, "soak", "--duration", "7m", "--fault", "stale-lookahead", "--out", tmp_path, "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as soak:
        try:
            assert "ALERT" in next(line for line in soak.stderr if "ALERT" in line or "a last look" in line)
        finally:
            soak.send_signal(signal.SIGINT)
        verdict = json.loads(soak.communicate()[0])
    findings = verdict["findings"]
    assert soak.returncode == 1
    assert {finding["signal"] for finding in findings} == {"acceptance_length"}, "hits and text are untouched"
    assert any(finding["prompt_type"] in HOT and finding["cache_damaged"] for finding in findings)
    assert json.loads(alh("analyze", tmp_path, "--json").stdout) == verdict
