"""The chart's Indexed Job: its manifest, and its pods' script run by a real shell around a stand-in for alh."""

import os
import subprocess

import pytest

from tests.deploy.test_manifests import assert_alh_takes, rendered
from tests.waiting import wait_until

SOAK = {"url": "http://staging:8000", "shards": 2, "existingClaim": "shared"}
# Leaves behind what alh does: a store, and resume.json until the run has finished.
STAND_IN = """#!/bin/sh
echo "$@" >> "$FOLDER.calls"
[ "$1" = analyze ] && exit 1
folder=${2#*=}
mkdir -p "$folder"
trap 'touch "$folder/interrupted"; exit 3' TERM
touch "$folder/resume.json" "$folder/run.sqlite"
while [ "$ENDING" = never ]; do sleep 0.05; done
[ "$ENDING" = 1 ] && rm "$folder/resume.json"
exit "$ENDING"
"""


@pytest.fixture(scope="module")
def job():
    return rendered(soak=SOAK)["CronJob"]["spec"]["jobTemplate"]["spec"]


def test_each_shard_is_an_index_and_only_a_verdict_fails_the_job(job):
    assert (job["completionMode"], job["completions"], job["parallelism"]) == ("Indexed", 2, 2)
    assert job["podFailurePolicy"]["rules"][-1]["onExitCodes"]["values"] == [1, 2, 3]
    pod = job["template"]["spec"]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "shared"}
    variables = {variable["name"]: variable for variable in pod["containers"][0]["env"]}
    assert "job-completion-index" in variables["SHARD"]["valueFrom"]["fieldRef"]["fieldPath"]
    assert (variables["SHARDS"]["value"], variables["FOLDER"]["value"]) == ("2", "/data/$(JOB_NAME)")


def test_shards_need_a_disk_to_share():
    with pytest.raises(AssertionError, match=r"soak\.shards needs soak\.existingClaim"):
        rendered(soak=SOAK | {"existingClaim": ""})


def test_a_new_pod_resumes_its_shard_and_the_first_merges_them(job, tmp_path):
    [container] = job["template"]["spec"]["containers"]
    (tmp_path / "alh").write_text(STAND_IN)
    (tmp_path / "alh").chmod(0o755)
    folder = tmp_path / "job"

    def pod(shard, ending):
        variables = {"SHARD": str(shard), "SHARDS": "2", "FOLDER": str(folder), "ENDING": str(ending)}
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.Popen([*container["command"], *container["args"]], env=variables | path)

    with pod(1, "never") as evicted:
        wait_until((folder / "shard-1" / "run.sqlite").exists)
        evicted.terminate()
    assert (evicted.returncode, (folder / "shard-1" / "interrupted").exists()) == (75, True)
    assert [pod(1, ending).wait() for ending in (137, 2, 1, "never")] == [75, 2, 0, 0]
    assert pod(0, 1).wait() == 1, "the merged verdict is the job's"

    calls = [line.split() for line in (tmp_path / "job.calls").read_text().splitlines()]
    starts = [call[1].partition("=")[0] for call in calls[:-1]]
    assert starts == ["--out", "--resume", "--resume", "--resume", "--out"]
    assert calls[1][1:4] == [f"--resume={folder}/shard-1", "--shard=1/2", f"--wait-for={folder}/shard-0"]
    assert calls[-1][:3] == ["analyze", f"{folder}/shard-0", f"{folder}/shard-1"]
    assert_alh_takes(calls[1])
