"""`alh watch` as a process."""

import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from alh.cli.watch import watch
from alh.errors import UsageError
from tests.command import ALH
from tests.waiting import wait_until
from tests.watch.watching import stored


def test_sigterm_gives_a_verdict_and_a_report(engine_url, tmp_path):
    argv = [*ALH, "watch", "--url", engine_url, "--interval", "100ms", "--out", tmp_path, "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: stored(tmp_path, "SELECT 1 FROM scrapes WHERE spec_steps >= 0"))
        finally:
            process.terminate()
        verdict = json.loads(process.communicate()[0])
    assert (process.returncode, verdict["verdict"]) == (3, "inconclusive"), "an idle engine shows nothing"
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "exactly one of"),
        ("--url 127.0.0.1:1 --log x", "exactly one of"),
        ("--url http://me:hunter2@127.0.0.1:1", "ALH_API_KEY"),
        ("--prometheus http://me:hunter2@127.0.0.1:1", "ALH_PROMETHEUS_TOKEN"),
        ("--prometheus 127.0.0.1:1?token=hunter2", "ALH_PROMETHEUS_TOKEN"),
        ("--prometheus 127.0.0.1:1 --match a}=b", "not the name of a Prometheus label"),
        ("--log x --since 7d", "--since goes with --prometheus"),
        ("--log x --workload canary", "--workload goes with --url"),
        ("--url 127.0.0.1:1 --heal", "--heal goes with --workload"),
        ("--log x --interval 1ms", "from 50ms to 1h"),
        ("--log nowhere/x", "does not exist"),
    ],
)
def test_wrong_usage_names_its_cause_and_no_secret(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(watch)
    with pytest.raises(UsageError, match=message) as raised:
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert "hunter2" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_a_log_that_may_not_be_read_yet_is_left_to_the_watch(tmp_path, monkeypatch):
    (log := tmp_path / "requests.jsonl").touch()
    monkeypatch.setattr("os.access", lambda *_: False)  # a file's mode would not stop root
    followed = []
    monkeypatch.setattr("alh.watch.run.watch", lambda options, _: followed.append(options.log))
    monkeypatch.setattr(sys.modules[watch.__module__], "finish", lambda *_: None)
    app = typer.Typer()
    app.command()(watch)
    assert CliRunner().invoke(app, ["--log", str(log)], catch_exceptions=False).exit_code == 0
    assert followed == [log]
