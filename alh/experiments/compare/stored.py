"""Compares soaks that have been stored."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from alh.errors import UsageError
from alh.experiments.bench import load_name
from alh.experiments.compare.logs import compare_logs
from alh.experiments.compare.page import page_of
from alh.experiments.compare.result import Comparison, compare_at, conclude
from alh.experiments.measured import Measured
from alh.experiments.trial import claim_empty_folder
from alh.report.page_files import write_page
from alh.run.analyze import load_policy, stored_policy
from alh.run.inputs import refuse_repeats
from alh.store.run import StoredRun, is_run
from alh.workload.spec import Arrivals

_BLOCKS = 12


def compare_runs(
    folders: Sequence[Path],
    policy_name: str | None,
    slos: Sequence[str],
    out: Path | None,
    columns: Sequence[str] = (),
) -> Comparison:
    """The first is the reference, and has the policy unless one is named. Reports are written only into `out`."""
    if len(folders) < 2:
        raise UsageError("compare takes two or more runs, or --url twice, or --arms, or --draft-tokens")
    if any(path.exists() and not (path.is_dir() or is_run(path)) for path in folders):
        refuse_repeats(folders)
        return _written(compare_logs(folders, policy_name, slos, columns, _BLOCKS), out)
    first, *others = stored = [StoredRun(folder) for folder in folders]
    refuse_repeats(folders)
    for other in others:
        if reason := _why_unlike(first, other):
            raise UsageError(f"cannot compare {other.folder} with {first.folder}: {reason}")
    policy = load_policy(policy_name) if policy_name else stored_policy(first)
    runs = [Measured.read(folder, policy_name, policy.with_slos(slos).slos) for folder in folders]
    names = [str(run.folder) for run in stored]
    arms = compare_at(load_name(_arrivals(first)), names, runs, policy, _BLOCKS, policy.false_alarm_rate)
    notes = [f"The run in {run.folder} is unfinished." for run in stored if not run.is_finished()]
    return _written(conclude(arms, policy, first.info.seed, notes, None), out)


def _written(comparison: Comparison, out: Path | None) -> Comparison:
    if out:
        with claim_empty_folder(out):
            write_page(out, page_of(comparison))
    return comparison


def _why_unlike(first: StoredRun, other: StoredRun) -> str | None:
    ours, theirs = first.info, other.info
    if not (ours.is_soak and theirs.is_soak):
        return "a watch does not know its prompts, so they cannot be paired. Use `alh analyze --baseline`"
    if ours.model != theirs.model:
        return f"they ran different models, {theirs.model!r} and {ours.model!r}"
    if ours.workload_digest != theirs.workload_digest:
        return "their workloads differ in content, API, types or lengths. Soak both with the same --workload"
    if ours.prompts_digest != theirs.prompts_digest:
        if ours.seed != theirs.seed:
            return f"their seeds are {theirs.seed} and {ours.seed}, so no prompt is in both. Give both one --seed"
        return "their prompts differ, so a prompt file changed, or the model's tokenizer or context, or alh"
    loads = [
        (each.cycle, each.pattern, each.clients, each.pause_s) for each in map(_arrivals, (other, first))
    ]
    if loads[0] != loads[1]:
        return (
            f"their loads differ ({load_name(_arrivals(other))} and {load_name(_arrivals(first))}), which alone "
            "changes latency. Soak both with the same arrivals"
        )
    if (ours.shard and ours.shard.count > 1) and ours.shard != theirs.shard:
        return f"they are shards {theirs.shard} and {ours.shard}, which send different prompts"
    return None


def _arrivals(run: StoredRun) -> Arrivals:
    try:
        return msgspec.convert(run.info.workload.get("arrivals", {}), Arrivals)
    except msgspec.ValidationError as error:
        raise UsageError(f"cannot read the load of the run in {run.folder}: {error}") from None
