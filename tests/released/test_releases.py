"""What each release offered, and what it stored, still works. Never edit a release's folder."""

import csv
import json
import shutil
from pathlib import Path

import msgspec
import pytest

from alh import api
from alh.run.export import export_log
from alh.workload.spec import load_spec
from tests.released.interface import interface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.txt"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def holds(now, then):
    """Fields may have been added."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return now == then


def test_this_version_or_an_earlier_one_is_on_record():
    assert "0.1.0" in [folder.name for folder in RELEASES]


def test_nothing_has_left_the_interface(release):
    assert set((release / "interface.txt").read_text().splitlines()) - interface() == set()


def test_workload_files_load(release):
    specs = {path.stem: load_spec(str(path)) for path in (release / "workloads").glob("*.yaml")}
    assert (specs["skewed-30k"].types.count, specs["canary"].arrivals.clients) == (60, 4)


def test_a_stored_run_opens_whole(release):
    export_log(release / "run", release / "again.csv", all_roles=True)
    then, now = rows(release / "requests.csv"), rows(release / "again.csv")
    assert len(then) > 100
    assert [old for new, old in zip(now, then, strict=True) if not holds(new, old)] == []


@pytest.mark.parametrize("source", ["run", "requests.csv"])
def test_a_stored_run_and_its_log_give_their_verdict_and_serve_as_a_baseline(release, source):
    then = json.loads((release / "run/verdict.json").read_text())
    policy = release / "workloads/stored.yaml"
    now = msgspec.to_builtins(api.analyze(release / source, baseline=release / source, policy=policy))
    assert holds(now, {key: then[key] for key in ("verdict", "requests", "types", "findings")})
