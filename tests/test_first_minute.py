"""What a new user is told to type is a real command."""

import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer.main
from typer.testing import CliRunner

from alh.cli import commands, next_steps
from alh.launch.target import Target
from alh.model.verdict import Outcome
from alh.server.access import Access
from alh.soak.options import SoakOptions
from tests.conftest import ROOT

ALH = typer.main.get_command(commands())
URL = "http://127.0.0.1:8000"


def all_commands(command=ALH, name="alh"):
    yield pytest.param(name, command, id=name)
    for word, child in getattr(command, "commands", {}).items():
        yield from all_commands(child, f"{name} {word}")


def parsed(line):
    """As typer reads it, with nothing run."""
    words, command = shlex.split(line, comments=True)[1:], ALH
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context(command.name, words).params


@pytest.mark.parametrize(("name", "command"), list(all_commands()))
def test_each_help_has_an_example_that_parses_and_fits_a_line(name, command):
    examples = re.findall(r"^Example: (.*)", inspect.cleandoc(command.help), re.MULTILINE)
    shown = CliRunner().invoke(commands(), [*name.split()[1:], "--help"], env={"COLUMNS": "80"}).output
    assert examples
    for example in examples:
        assert example.startswith(f"{name} ")
        assert parsed(example)
        assert example in re.sub(r"\x1b\[[\d;]*m", "", shown)


def test_a_wrong_example_would_be_noticed():
    with pytest.raises(Exception, match="--hours"):
        parsed(f"alh probe --url {URL} --hours 1")


@pytest.mark.parametrize("outcome", Outcome)
@pytest.mark.parametrize(
    "target",
    [
        Target(urls=(URL,), model="my model"),
        Target(urls=(f"{URL}/?key=hunter2",), access=Access(headers=("X-Key: hunter2",))),
        Target(faults=("stale-lookahead",), engine_args=("--api-key", "hunter2")),
    ],
    ids=["up", "guarded", "launched"],
)
def test_the_next_command_parses_and_holds_no_secret(tmp_path, outcome, target):
    verdict = SimpleNamespace(verdict=outcome)
    options = SoakOptions(target=target, duration_s=90, workload="my prompts.txt", rate=2.5, out=tmp_path)
    steps = [next_steps.after_soak(verdict, options)]
    steps += [next_steps.after_probe(verdict, target)] * bool(target.urls)
    found = [parsed(step.partition(": ")[2]) for step in steps]
    assert found[0]["workload"] == "my prompts.txt"
    assert (found[0].get("baseline") is not None) == (outcome is Outcome.PASS)
    assert "hunter2" not in str(steps)


def test_analyze_ends_with_its_verdict_and_the_next_command():
    log = ROOT / "tests/released/0.1.0/requests.csv"
    *_, verdict, step = CliRunner().invoke(commands(), ["analyze", str(log)]).stdout.splitlines()
    assert verdict.startswith("INCONCLUSIVE: ")
    assert list(map(Path, parsed(step[step.index("alh analyze") :])["inputs"])) == [log]


@pytest.mark.parametrize(("typed", "offered"), [("alh pro", "probe"), ("alh soak --basel", "--baseline")])
def test_the_shell_completes_commands_and_flags(typed, offered):
    asking = {"_ALH_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert CliRunner().invoke(commands(), env=asking, prog_name="alh").output.split() == [offered]
