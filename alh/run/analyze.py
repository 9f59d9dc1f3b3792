"""Judges stored runs and request logs with the detector that judges live ones, and writes the reports."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import msgspec

from alh.analysis.baseline import Baseline
from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.files.settings import read_settings
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, RunInfo
from alh.model.verdict import Verdict
from alh.report.files import ReportFiles, write_files
from alh.report.timeline import Timeline
from alh.run.inputs import (
    Input,
    RequestLog,
    kept_baseline,
    merged,
    open_input,
    refuse_overwriting,
    refuse_repeats,
    refuse_unlike,
    with_vllm_logs_joined,
)
from alh.run.shards import shards_among
from alh.store.run import StoredRun
from alh.workload.spec import load_spec


class _PolicySection(msgspec.Struct, frozen=True):
    policy: Policy  # required, so that a misspelt section is not taken for the default


def analyze(
    paths: Sequence[Path],
    baseline_path: Path | None,
    policy_name: str | None,
    files: ReportFiles,
    slos: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> Verdict:
    """The policy and the baseline default to those that the first stored run had."""
    policy = load_policy(policy_name) if policy_name else None
    inputs = [open_input(path, columns) for path in paths]
    refuse_repeats(paths)
    shards = shards_among(inputs)
    runs = shards.runs if shards else [source for source in inputs if isinstance(source, StoredRun)]
    refuse_unlike(runs)
    run = runs[0] if runs else None
    if run:
        policy = policy or stored_policy(run)
        baseline_path = baseline_path or kept_baseline(run.folder)
    policy = (policy or Policy()).with_slos(slos)
    outputs = [path for path in (files.html, files.junit, files.markdown) if path]
    refuse_repeats(outputs)
    for output in outputs:
        refuse_overwriting(output, [Path(name) for name in (*paths, baseline_path, policy_name) if name])

    baseline = load_baseline(baseline_path, run.info if run else None, columns) if baseline_path else None
    detector = Detector(policy, baseline, is_soak=any(run.info.is_soak for run in runs))
    timeline = Timeline()
    # Before the records are read, since a run that is still going may finish in the meantime.
    remarks = [*(shards.remarks() if shards else ()), *_unfinished(runs)]
    batches = shards.batches() if shards else merged(with_vllm_logs_joined(inputs))
    for batch in _followed_by(batches, chain(remarks, _hidden_by_clocks(inputs, policy, detector))):
        detector.feed(batch)
        if files.html:
            timeline.feed(batch)
    verdict = detector.verdict()
    judged_by = {"inputs": [str(path) for path in paths], "policy": policy}
    if baseline_path:
        judged_by["baseline"] = str(baseline_path)
    described = [source.info for source in inputs if source.info]
    write_files(files, verdict, timeline, described, {"analysis": judged_by})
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


def _hidden_by_clocks(
    inputs: Sequence[Input], policy: Policy, by_time: Detector
) -> Iterator[tuple[EventKind, str]]:
    """Files that were joined out of order look just like a clock that stepped back, so both readings must pass."""
    for log in inputs:
        if isinstance(log, RequestLog) and (first := next(batches := log.as_written(), None)):
            if by_time.verdict().findings:
                return
            by_place = Detector(policy)
            for batch in chain([first], batches):
                by_place.feed(batch)
            if findings := by_place.verdict().findings:
                yield (
                    EventKind.INCOMPLETE,
                    f"The times in {log.path} go back, and in the file's order it shows a regression in "
                    f"{findings[0].signal}. If a clock jumped, judge it with `alh watch --log`; if not, sort it.",
                )


def _last_stop(run: StoredRun) -> EventKind | None:
    kinds = (event.kind for event in reversed(run.events()))
    return next((kind for kind in kinds if kind in (EventKind.INTERRUPTED, EventKind.RESUMED)), None)


def _followed_by(batches: Iterable[Batch], remarks: Iterable[tuple[EventKind, str]]) -> Iterator[Batch]:
    """`remarks` is not read until the batches have been."""
    now = None
    for batch in batches:
        now = now if batch.is_empty else batch.last_moment
        yield batch
    if now is not None:
        yield Batch.of(Event(observed_at=now, kind=kind, message=message) for kind, message in remarks)


def load_policy(name_or_file: str) -> Policy:
    """Of a shipped workload or a YAML file, which needs no other section."""
    path = Path(name_or_file)
    return read_settings(path, _PolicySection).policy if path.is_file() else load_spec(name_or_file).policy


def load_baseline(path: Path, current: RunInfo | None, columns: Sequence[str] = ()) -> Baseline:
    try:
        source = open_input(path, columns)
        return Baseline.of(source.batches(), source.info, current)
    except UsageError as error:
        raise UsageError(
            f"{error}. For --baseline, give the folder of an earlier soak of this model and workload, or a request log"
        ) from None


def stored_policy(run: StoredRun) -> Policy:
    try:
        return msgspec.convert(run.info.workload.get("policy", {}), Policy)
    except msgspec.ValidationError as error:
        raise UsageError(f"cannot use the policy stored in {run.folder} ({error}); give --policy") from None
