"""A launched engine that crashes is a finding, and is launched again if that was asked for."""

import json
import sys
from pathlib import Path

import pytest

from alh.errors import UsageError
from alh.launch.target import Target
from alh.model.verdict import Evidence
from alh.soak.options import SoakOptions
from alh.soak.run import soak
from tests.soak.soaking import SMALL, analyzed, stored

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.mark.parametrize(("crashes", "ends_early"), [(1, False), (9, True)], ids=["once", "in a loop"])
def test_a_crashed_engine_is_restarted_up_to_the_limit(tmp_path, crashes, ends_early):
    (tmp_path / "crashes").write_text("x" * crashes)
    engine = {
        "command": [sys.executable, "-m", "tests.soak.crashing_engine", "{port}", str(tmp_path / "crashes")],
        "environment": {"PYTHONPATH": str(Path(__file__).parents[2])},
    }
    (tmp_path / "engine.yaml").write_text(json.dumps(engine))
    folder, target = tmp_path / "run", Target(engine=str(tmp_path / "engine.yaml"))
    options = SoakOptions(
        target=target,
        duration_s=600 if ends_early else 3,
        rate=10,
        workload=str(SMALL),
        max_restarts=1,
        out=folder,
    )
    verdict = soak(options).verdict

    [crash] = [finding for finding in verdict.findings if finding.evidence is Evidence.ENGINE]
    assert "exited with status 7" in crash.message
    notes = " ".join(verdict.notes)
    assert notes.count("The engine restarted") == 1
    assert ("more than --max-restarts" in notes) == ends_early
    assert (folder / "engine.log").read_text().count("out of memory") == 1 + ends_early
    numbers = stored(folder)
    assert len(numbers) == len(set(numbers)) > 5
    assert ends_early or numbers == list(range(len(numbers)))
    assert analyzed(folder) == verdict


def test_only_a_launched_engine_can_be_restarted(tmp_path):
    with pytest.raises(UsageError, match="--max-restarts is for an engine that alh launches"):
        soak(SoakOptions(target=Target(urls=("127.0.0.1:1",)), duration_s=1, max_restarts=1, out=tmp_path))
