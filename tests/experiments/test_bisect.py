"""`alh bisect`, with small shell commands as the test."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from alh.cli import commands
from alh.errors import UsageError
from alh.experiments.bisect.revisions import Span, git, release_span
from alh.experiments.bisect.run import BisectOptions, bisect
from alh.experiments.bisect.search import Mark, Tried, conclude, next_revision

RELEASES = "0.9.0,0.21.0,0.22.1,0.23.0,0.24.0,0.30.0,0.32.0"
FIXED_AT_23 = "case {rev} in 0.9.0|0.21.0|0.22.1) exit 1;; esac"


def over_releases(folder, script, **changes):
    options = BisectOptions(
        good="0.32.0", bad="0.9.0", releases=RELEASES, command=("sh", "-c", script), out=folder
    )
    return bisect(replace(options, **changes))


@pytest.mark.parametrize("skipped", [(), (3,), (2, 3, 4), (1, 5, 6), range(1, 8)])
@pytest.mark.parametrize("change", range(1, 9))
def test_the_range_is_the_least_that_the_skips_allow(change, skipped):
    span, trials = Span(list("012345678"), is_good_older=True), []
    while revision := next_revision(span, {trial.revision: trial.mark for trial in trials}):
        mark = (
            Mark.SKIPPED if int(revision) in skipped else Mark.BAD if int(revision) >= change else Mark.GOOD
        )
        trials.append(Tried(revision=revision, mark=mark, reason="", log=""))
    low = max(at for at in range(change) if at not in skipped)
    high = min(at for at in range(change, 9) if at not in skipped)
    assert conclude(span, trials).candidates == span.revisions[low + 1 : high + 1]
    assert len(trials) <= 5 + len(skipped)


def test_releases_are_in_the_order_of_their_numbers(tmp_path):
    for name in ("0.10.0", "0.10.0rc1", "0.9.2", "0.10.0.post1", "0.11.0", "0.8.0", "sources"):
        (tmp_path / name).mkdir()
    span = release_span("0.11", "0.9.2", str(tmp_path))
    assert span == Span(["0.9.2", "0.10.0rc1", "0.10.0", "0.10.0.post1", "0.11.0"], is_good_older=False)


def test_it_finds_a_fix_where_the_good_release_is_the_newer(tmp_path):
    arguments = [
        "bisect",
        "--good",
        "0.32.0",
        "--bad",
        "0.9.0",
        "--releases",
        RELEASES,
        "--out",
        str(tmp_path),
    ]
    done = CliRunner().invoke(commands(), [*arguments, "--json", "--", "sh", "-c", FIXED_AT_23])
    assert (done.exit_code, json.loads(done.stdout)["change"]) == (0, "0.23.0")


def test_a_release_that_is_inconclusive_or_does_not_install_gives_a_range(tmp_path):
    found = over_releases(
        tmp_path, f"[ {{rev}} = 0.23.0 ] && exit 3; {FIXED_AT_23}", setup="[ {rev} != 0.24.0 ]"
    )
    assert (found.change, found.candidates) == (None, ["0.23.0", "0.24.0", "0.30.0"])


def test_ends_that_are_not_as_given_blame_nothing(tmp_path):
    found = over_releases(tmp_path, "exit 1")
    assert (found.verdict, found.candidates) == ("inconclusive", [])
    assert "0.32.0 was given as good, but is bad" in found.summary


def test_an_interrupted_search_resumes_and_repeats_no_finished_trial(tmp_path):
    calls, flag, out = tmp_path / "calls", tmp_path / "flag", tmp_path / "out"
    stop = f"[ {{rev}} = 0.23.0 ] && [ ! -e {flag} ] && touch {flag} && kill -INT $PPID && exec sleep 600"
    script = f"echo {{rev}} >> {calls}; {stop}; {FIXED_AT_23}"
    assert over_releases(out, script).verdict == "inconclusive"
    assert over_releases(out, script).change == "0.23.0"
    assert calls.read_text().split() == ["0.9.0", "0.32.0", "0.23.0", "0.23.0", "0.22.1"]
    with pytest.raises(UsageError, match="another command"):
        over_releases(out, "true")


def test_it_finds_a_commit_and_leaves_the_checkout_as_it_was(tmp_path):
    (repository := tmp_path / "repository").mkdir()
    git(repository, "init")
    commits = []
    for number in range(6):
        (repository / "number").write_text(str(number))
        git(repository, "add", ".")
        git(
            repository,
            "-c",
            "user.name=a",
            "-c",
            "user.email=a@example.com",
            "commit",
            "--no-gpg-sign",
            "-m.",
        )
        commits.append(git(repository, "rev-parse", "HEAD"))
    (repository / "number").write_text("unsaved")
    command = ("sh", "-c", "[ $(cat number) -lt 2 ]")
    found = bisect(
        BisectOptions(good="HEAD~5", bad="HEAD", repository=repository, command=command, out=tmp_path / "out")
    )
    assert (found.verdict, found.change) == ("regression", commits[2])
    assert (repository / "number").read_text() == "unsaved"
