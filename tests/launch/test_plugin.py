import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from alh.errors import UsageError
from alh.launch.plugin import PluginSetup
from alh.model.records import EventKind
from alh.plugin import reports
from alh.plugin.reports import (
    ACTIVE,
    FAILED,
    NOT_NEEDED,
    UNKNOWN_RELEASE,
    AuditTotals,
    EngineReport,
    LayerDamage,
)
from alh.plugin.settings import Settings

PATCHED = {"lookahead": (ACTIVE, "")}


def report(setup, *engines, expected=None):
    """Write what an engine's processes would."""
    folder = Settings.from_environment(setup.environment({})).reports
    reports.save_json(folder, reports.EXPECTED_ENGINES, expected or len(engines))
    for engine in engines:
        engine.save(folder)


def engine(outcomes=PATCHED, rank=0, workers=None, **rest):
    return EngineReport(rank, outcomes, workers or [outcomes], **rest)


@pytest.fixture
def setup(tmp_path):
    return PluginSetup(tmp_path, ["lookahead"], request_log=False, kv_audit=True)


def test_an_unknown_patch_is_refused_with_the_choices(tmp_path):
    with pytest.raises(UsageError, match=r"'lookahed'.*lookahead, hybrid-eagle"):
        PluginSetup(tmp_path, ["lookahed"], False, False)


def test_a_python_without_alh_finds_the_plugin_and_nothing_else(tmp_path):
    setup = PluginSetup(tmp_path / "12:00", [], False, False)
    environment = setup.environment({})
    script = """
import importlib.metadata, importlib.util, json
(entry,) = importlib.metadata.entry_points(group="vllm.general_plugins")
entry.load()()  # inert, so it needs no vLLM
print(json.dumps([entry.name, importlib.util.find_spec("alh") is None]))
"""
    output = subprocess.check_output([sys.executable, "-S", "-c", script], env=environment, cwd=tmp_path)
    assert json.loads(output) == ["alh_vllm_plugin", True]
    assert {path.name[:15] for path in Path(environment["PYTHONPATH"]).iterdir()} == {"alh_vllm_plugin"}


def test_the_users_variables_are_kept(setup):
    assert "VLLM_PLUGINS" not in setup.environment({})
    assert setup.environment({"VLLM_PLUGINS": ""})["VLLM_PLUGINS"] == "alh_vllm_plugin"
    environment = setup.environment({"PYTHONPATH": "/mine", "VLLM_PLUGINS": "theirs", "HOME": "/home/me"})
    assert environment["PYTHONPATH"].split(os.pathsep)[0] == "/mine"
    assert environment["VLLM_PLUGINS"] == "theirs,alh_vllm_plugin"
    assert environment["HOME"] == "/home/me"


def test_a_patch_left_in_the_shell_does_not_reach_an_unpatched_run(tmp_path):
    environment = PluginSetup(tmp_path, [], False, True).environment({"ALH_PATCHES": "auto"})
    assert Settings.from_environment(environment).patches == ()


def test_every_rank_and_worker_confirms(setup):
    report(setup, engine(workers=[PATCHED, PATCHED]), engine(rank=1, workers=[PATCHED, PATCHED]))
    assert setup.confirm() == (("lookahead",), [])


@pytest.mark.parametrize(
    "engines, expected, complaint",
    [
        ([], 1, "did not load in the engine"),
        ([engine()], 2, "only 1 of 2 data-parallel ranks"),
        ([engine(workers=[PATCHED, None])], 1, "not active in worker 1"),
        ([engine(), engine(rank=1, workers=[{}])], 2, "rank 1: lookahead is not active in worker 0"),
        ([engine(), engine({"lookahead": (NOT_NEEDED, "")}, rank=1)], 2, "on data-parallel rank 1"),
        ([engine({"lookahead": (FAILED, "no hook")})], 1, "lookahead failed: no hook"),
        ([engine({"lookahead": (UNKNOWN_RELEASE, "a fork")})], 1, "lookahead was not applied: a fork"),
        ([engine(stopped={"kv-audit": "no tensor"})], 1, "kv-audit stopped: no tensor"),
    ],
)
def test_anything_less_stops_the_run(setup, engines, expected, complaint):
    report(setup, *engines, expected=expected)
    with pytest.raises(UsageError, match=complaint):
        setup.confirm()


def test_an_earlier_start_in_the_same_folder_confirms_nothing(setup, tmp_path):
    report(setup, engine())
    with pytest.raises(UsageError):
        PluginSetup(tmp_path, ["lookahead"], False, False).confirm()


def test_a_patch_that_is_not_needed_is_a_notice_and_no_label(setup):
    report(setup, engine({"lookahead": (NOT_NEEDED, "this is 0.32.0")}))
    assert setup.confirm() == ((), ["Patch lookahead is not needed: this is 0.32.0."])


def test_damage_is_told_once_for_each_kind_and_rank(setup):
    audit = AuditTotals(watched_blocks=40, comparisons=1200)
    report(setup, engine(audit=audit), engine(rank=1, audit=audit))
    assert setup.new_events(1.0) == []
    assert setup.audit_summary() == "KV audit: 80 cached blocks watched, 2,400 comparisons, none changed."

    damaged = AuditTotals(40, 1300, 2, {"layers.4": LayerDamage(True, 2, [0])})
    report(setup, engine(audit=audit), engine(rank=1, audit=damaged))
    (event,) = setup.new_events(2.0)
    assert (event.observed_at, event.kind) == (2.0, EventKind.KV_DAMAGED)
    assert (
        event.message
        == "Cached KV blocks were overwritten on data-parallel rank 1: 2 in draft layer layers.4."
    )
    assert setup.new_events(3.0) == []
    assert setup.audit_summary().endswith("2 changed: 2 in draft layer layers.4 on data-parallel rank 1.")


def test_an_audit_that_saw_nothing_or_stopped_says_so(setup):
    report(setup, engine())
    assert "nothing was checked" in setup.audit_summary()
    report(setup, engine(audit=AuditTotals(1, 1), stopped={"kv-audit": "no tensor"}))
    assert [event.kind for event in setup.new_events(0.0)] == [EventKind.NOTICE]
    assert setup.audit_summary().endswith("It stopped early.")
