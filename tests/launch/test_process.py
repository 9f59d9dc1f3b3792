"""An engine never outlives alh, and its secrets never reach the log."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from alh.errors import NotReadyError, UsageError
from alh.launch.command import EngineCommand
from alh.launch.process import EngineProcess
from alh.launch.server import open_server
from alh.launch.target import Target
from alh.workload.spec import load_spec
from tests.fake_server import serving
from tests.waiting import wait_until

# One child in the engine's process group, and one that leaves it and loses its parent.
TREE = "sleep 600 & echo $!; (setsid sleep 600 & echo $!); echo $$; wait"


def command(*argv, **environment):
    return EngineCommand(argv=argv, environment={**os.environ, **environment}, url="http://127.0.0.1:1")


def tree_in(log):
    wait_until(lambda: log.exists() and len(log.read_text().split()) == 3)
    return [psutil.Process(int(pid)) for pid in log.read_text().split()]


def all_ended(processes):
    return not any(process.is_running() for process in processes)


def test_leaving_the_block_ends_the_whole_tree(tmp_path):
    with EngineProcess(command("sh", "-c", TREE), tmp_path / "log") as engine:
        tree = tree_in(tmp_path / "log")
        assert wait_until(engine.memory_bytes) > max(process.memory_info().rss for process in tree)
    assert all_ended(tree)


def test_killing_alh_ends_the_whole_tree(tmp_path):
    script = (
        "import sys, pathlib; from tests.launch.test_process import *;"
        "engine = EngineProcess(command('sh', '-c', TREE), pathlib.Path(sys.argv[1])); input()"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "log"], stdin=subprocess.PIPE, cwd=root
    ) as alh:
        tree = tree_in(tmp_path / "log")
        alh.kill()
    wait_until(lambda: all_ended(tree))


def test_an_engine_that_dies_takes_its_workers_with_it(tmp_path):
    with EngineProcess(command("sh", "-c", TREE), tmp_path / "log") as engine:
        tree = tree_in(tmp_path / "log")
        tree[-1].kill()
        assert wait_until(lambda: engine.exit_status) == 137
        assert all_ended(tree)


def test_secrets_reach_the_engine_but_not_its_log(tmp_path):
    echo = command(
        "sh", "-c", 'echo "$@" $HF_TOKEN', "-", "--api-key", "k1", "--draft-tokens", "5", HF_TOKEN="k2"
    )
    with EngineProcess(echo, tmp_path / "log") as engine:
        wait_until(lambda: engine.exit_status is not None)
    assert engine.log_tail() == ["--api-key [secret] --draft-tokens 5 [secret]"]
    assert echo.printable_argv[-4:] == ("--api-key", "[secret]", "--draft-tokens", "5")
    assert echo.endpoint.api_key == "k1"


async def launch(tmp_path, engine_file):
    (tmp_path / "engine.yaml").write_text(engine_file)
    async with open_server(Target(engine=str(tmp_path / "engine.yaml")), load_spec("canary"), tmp_path):
        pass


@pytest.mark.parametrize(
    ("engine_file", "message"),
    [
        (
            "command: sh -c 'echo out of memory; exit 7' {port}",
            r"(?s)status 7 before it was ready.*out of memory",
        ),
        ("command: no-such-program {port}", "cannot run no-such-program: No such file"),
        ("command: sh -c 'sleep 600' {port}\nready_timeout_s: 0.3", "was not ready after"),
    ],
)
async def test_an_engine_that_never_answers_is_explained(tmp_path, engine_file, message):
    with pytest.raises(NotReadyError, match=message):
        await launch(tmp_path, engine_file)


async def test_a_server_already_at_the_address_is_not_taken_for_the_engine(tmp_path):
    async with serving() as server:
        with pytest.raises(UsageError, match="already listens"):
            await launch(tmp_path, f"command: [sleep, 600]\nurl: {server.url}")
        assert not server.bodies
