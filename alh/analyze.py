"""Judges stored runs and request logs with the detector that judges live ones, and writes the reports."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from alh.analysis.baseline import Baseline
from alh.analysis.detector import Detector
from alh.analysis.policy import Policy
from alh.analysis.verdict import Verdict
from alh.batch import Batch
from alh.errors import UsageError
from alh.records import Event, EventKind, RunInfo
from alh.report.junit import render_junit
from alh.report.markdown import render_markdown
from alh.report.timeline import Timeline
from alh.settings_file import read_settings
from alh.store.inputs import Input, merged, open_input, refuse_overwriting, refuse_repeats
from alh.store.run import FILE_NAME, StoredRun
from alh.store.shards import shards_among
from alh.store.whole_file import whole_file
from alh.workload.spec import load_spec

# Not plain `baseline`, which may be a run of the user's own.
_KEPT_RUN = Path("baseline-copy")
_KEPT_LOG = Path("baseline-copy.log")


@dataclass(frozen=True)
class ReportFiles:
    html: Path | None = None
    junit: Path | None = None
    markdown: Path | None = None


class _PolicySection(msgspec.Struct, frozen=True):
    policy: Policy  # required, so that a misspelt section is not taken for the default


def analyze(
    paths: Sequence[Path], baseline_path: Path | None, policy: Policy | None, files: ReportFiles
) -> Verdict:
    """The policy and the baseline default to those that the first stored run had."""
    inputs = [open_input(path) for path in paths]
    refuse_repeats(paths)
    shards = shards_among(inputs)
    runs = shards.runs if shards else [source for source in inputs if isinstance(source, StoredRun)]
    run = runs[0] if runs else None
    if run:
        policy = policy or _stored_policy(run)
        baseline_path = baseline_path or kept_baseline(run.folder)
    policy = policy or Policy()
    outputs = [path for path in (files.html, files.junit, files.markdown) if path]
    refuse_repeats(outputs)
    for output in outputs:
        refuse_overwriting(output, [*paths, baseline_path] if baseline_path else paths)

    baseline = load_baseline(baseline_path, run.info if run else None) if baseline_path else None
    detector, timeline = Detector(policy, baseline), Timeline()
    # Before the records are read, since a run that is still going may finish in the meantime.
    remarks = [*(shards.remarks() if shards else ()), *_unfinished(runs)]
    for batch in _followed_by(shards.batches() if shards else merged(inputs), remarks):
        detector.feed(batch)
        if files.html:
            timeline.feed(batch)
    verdict = detector.verdict()
    judged_by = {"inputs": [str(path) for path in paths], "policy": policy}
    if baseline_path:
        judged_by["baseline"] = str(baseline_path)
    _write(files, verdict, timeline, inputs, {"analysis": judged_by})
    return verdict


def _unfinished(runs: Sequence[StoredRun]) -> Iterator[tuple[EventKind, str]]:
    for run in runs:
        # Of a single interrupted run, its own records say so.
        says_so = len(runs) == 1 and _last_stop(run) is EventKind.INTERRUPTED
        if not (run.is_finished() or says_so):
            what = f"Shard {shard}" if (shard := run.info.shard) and shard.count > 1 else "The run"
            yield (
                EventKind.INCOMPLETE,
                f"{what} in {run.folder} is unfinished: it is still going, or `alh soak --resume` finishes it.",
            )


def _last_stop(run: StoredRun) -> EventKind | None:
    kinds = (event.kind for event in reversed(run.events()))
    return next((kind for kind in kinds if kind in (EventKind.INTERRUPTED, EventKind.RESUMED)), None)


def _followed_by(batches: Iterable[Batch], remarks: Sequence[tuple[EventKind, str]]) -> Iterator[Batch]:
    now = None
    for batch in batches:
        now = now if batch.is_empty else batch.last_moment
        yield batch
    if remarks and now is not None:
        yield Batch.of(Event(observed_at=now, kind=kind, message=message) for kind, message in remarks)


def load_policy(name_or_file: str) -> Policy:
    """Of a shipped workload or a YAML file, which needs no other section."""
    path = Path(name_or_file)
    return read_settings(path, _PolicySection).policy if path.is_file() else load_spec(name_or_file).policy


def load_baseline(path: Path, current: RunInfo | None) -> Baseline:
    source = open_input(path)
    return Baseline.of(source.batches(), source.info, current)


def keep_baseline(folder: Path, path: Path) -> Path:
    """Copies a baseline into a run's folder, so that the run replays the same wherever it is moved."""
    source = open_input(path)
    if isinstance(source, StoredRun):
        (folder / _KEPT_LOG).unlink(missing_ok=True)
        source.copy_to(folder / _KEPT_RUN)
        return folder / _KEPT_RUN
    (folder / _KEPT_RUN / FILE_NAME).unlink(missing_ok=True)
    with whole_file(folder / _KEPT_LOG) as copy:
        try:
            original = path.open("rb")
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        with original:
            shutil.copyfileobj(original, copy)
    return folder / _KEPT_LOG


def write_reports(folder: Path, verdict: Verdict) -> Path:
    """Writes every report of a stored run into its folder, and returns the path of the HTML one."""
    _save(folder / "verdict.json", msgspec.json.format(msgspec.json.encode(verdict)).decode() + "\n")
    run, timeline = StoredRun(folder), Timeline()
    for batch in run.batches():
        timeline.feed(batch)
    html = folder / "report.html"
    _write(ReportFiles(html, folder / "junit.xml", folder / "summary.md"), verdict, timeline, [run], {})
    return html


def _stored_policy(run: StoredRun) -> Policy:
    try:
        return msgspec.convert(run.info.workload.get("policy", {}), Policy)
    except msgspec.ValidationError as error:
        raise UsageError(f"cannot use the policy stored in {run.folder} ({error}); give --policy") from None


def kept_baseline(folder: Path) -> Path | None:
    return next((p for p in (folder / _KEPT_RUN / FILE_NAME, folder / _KEPT_LOG) if p.is_file()), None)


def _write(
    files: ReportFiles,
    verdict: Verdict,
    timeline: Timeline,
    inputs: Sequence[Input],
    settings: dict[str, object],
) -> None:
    if files.junit:
        _save(files.junit, render_junit(verdict))
    if files.markdown:
        _save(files.markdown, render_markdown(verdict))
    if files.html:
        from alh.report.html import render_html  # matplotlib takes half a second to import

        runs = [source.info for source in inputs if source.info]
        _save(files.html, render_html(verdict, timeline, runs, settings))


def _save(path: Path, text: str) -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))
