import json
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from alh.errors import UsageError
from alh.model.records import Role
from alh.model.verdict import Outcome
from alh.report.files import ReportFiles, write_reports
from alh.run.analyze import analyze
from alh.run.export import export_log
from alh.run.inputs import keep_baseline
from tests.command import alh
from tests.store.sample_runs import store, traffic

HEALTHY = traffic()
COLLAPSED = traffic(accepted=lambda name, time_s: 0 if name == "a" and time_s > 300 else 26)


def judge(*paths, baseline=None, policy=None):
    return analyze(paths, baseline, policy, ReportFiles())


def test_a_regression_exits_1_with_every_report(tmp_path):
    run, out = store(tmp_path / "run", COLLAPSED), tmp_path / "new"
    done = alh("analyze", run, "--json", "--html", out / "h", "--junit", out / "j", "--markdown", out / "m")
    assert done.returncode == 1
    assert {finding["prompt_type"] for finding in json.loads(done.stdout)["findings"]} == {"a"}
    assert "<title>alh: regression</title>" in (out / "h").read_text()
    assert 'failures="3"' in (out / "j").read_text()
    assert (out / "m").read_text().startswith("## alh: regression")


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "parquet"])
def test_an_export_gives_the_runs_verdict(tmp_path, suffix):
    warm_up = [replace(request, role=Role.WARMUP, accepted_tokens=0) for request in COLLAPSED[1:50]]
    run = store(tmp_path, COLLAPSED + warm_up, workload={"watch": "--log"})
    export_log(run, tmp_path / f"all.{suffix}", all_roles=True)
    export_log(run, tmp_path / f"traffic.{suffix}")
    verdict, of_traffic = judge(run), judge(tmp_path / f"traffic.{suffix}")
    assert judge(tmp_path / f"all.{suffix}") == verdict
    assert (of_traffic.types, of_traffic.requests) == (verdict.types, verdict.requests)
    assert verdict.requests.sent == len(COLLAPSED)


def test_parts_of_a_run_give_the_verdict_of_the_whole(tmp_path):
    parts = [store(tmp_path / str(part), COLLAPSED[part::3]) for part in (2, 0, 1)]
    assert judge(*parts) == judge(store(tmp_path / "whole", COLLAPSED))


def test_a_run_is_judged_by_its_own_policy_unless_given_another(tmp_path):
    run = store(tmp_path, HEALTHY, workload={"policy": {"min_requests": 5000}})
    (tmp_path / "policy.yaml").write_text("policy: {min_requests: 1000}")
    assert judge(run).verdict is Outcome.INCONCLUSIVE
    assert judge(run, policy=str(tmp_path / "policy.yaml")).verdict is Outcome.PASS
    assert judge(run, policy="canary").verdict is Outcome.PASS


@pytest.mark.parametrize("as_log", [False, True])
def test_a_kept_baseline_is_replayed_after_the_original_is_gone(tmp_path, as_log):
    baseline = store(tmp_path / "good", HEALTHY)
    if as_log:
        export_log(baseline, baseline := baseline / "log.parquet")
    run = store(tmp_path / "worse", traffic(accepted=lambda name, time_s: 20))
    assert judge(run).verdict is Outcome.PASS
    compared = judge(run, baseline=baseline)
    keep_baseline(run, baseline)
    shutil.rmtree(tmp_path / "good")
    assert compared.verdict is Outcome.REGRESSION
    assert judge(run) == compared


def test_a_run_folder_gets_all_four_reports(tmp_path):
    run = store(tmp_path, HEALTHY)
    assert write_reports(run, judge(run)) == run / "report.html"
    assert json.loads((run / "verdict.json").read_text())["verdict"] == "pass"
    assert {"report.html", "junit.xml", "summary.md"} < {path.name for path in run.iterdir()}


@pytest.mark.parametrize("name", ["run.sqlite", "strict.yaml"])
def test_a_report_never_replaces_an_input(tmp_path, name):
    (policy := tmp_path / "strict.yaml").write_text("policy: {}")
    with pytest.raises(UsageError, match="would destroy the input"):
        analyze([store(tmp_path, HEALTHY)], None, str(policy), ReportFiles(junit=tmp_path / name))


def test_an_empty_log_is_inconclusive_and_a_bad_one_is_a_usage_error(tmp_path):
    (tmp_path / "log.csv").write_text("timestamp\n")
    assert judge(tmp_path / "log.csv").verdict is Outcome.INCONCLUSIVE
    (tmp_path / "log.csv").write_text("timestamp\nsoon\n")
    done = alh("analyze", tmp_path / "log.csv", "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "line 2, column `timestamp`" in done.stderr


def test_export_says_what_it_left_out_and_analyze_starts_without_slow_imports(tmp_path):
    run = store(tmp_path, [*HEALTHY, replace(HEALTHY[0], role=Role.SENTINEL)])
    assert "Left out 1 " in alh("export", run, "-o", tmp_path / "log.parquet").stderr
    command = [sys.executable, "-X", "importtime", "-m", "alh", "analyze", tmp_path / "log.parquet"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert {"pyarrow", "pandas", "matplotlib", "torch"}.intersection(imports) == {"pyarrow"}


@pytest.mark.parametrize(
    ("other", "why"),
    [({"model": "larger"}, "the model is"), ({"seed": 8, "prompts_digest": "8"}, "the seed is 8")],
)
def test_runs_whose_types_are_other_prompts_are_not_merged(tmp_path, other, why):
    with pytest.raises(UsageError, match=f"cannot be merged: {why}.*--baseline"):
        judge(store(tmp_path / "a", HEALTHY[:9]), store(tmp_path / "b", HEALTHY[9:20], **other))
