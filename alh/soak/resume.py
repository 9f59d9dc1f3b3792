"""Makes what follows a resumption or a restart part of the same run: one plan, one detector, one order of time."""

import asyncio
from urllib.parse import urlsplit

from msgspec import convert
from msgspec.structs import replace

from alh.analysis.detector import Detector
from alh.errors import UsageError
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.model.batch import Batch
from alh.model.records import Event, Pulse, Role, RunInfo
from alh.run.outlets import Outlets
from alh.soak.progress import SoakProgress
from alh.store.run import StoredRun
from alh.workload.spec import Spec, with_new_defaults


def as_first_fitted(spec: Spec, before: RunInfo) -> Spec:
    """A relaunched engine's cache may be a few blocks larger or smaller, which must not change the prompts."""
    if spec.trace:
        return spec
    return replace(convert(before.workload, Spec), extra_body=spec.extra_body)  # which is stored masked


def check_same_plan(before: RunInfo, now: RunInfo, target: Target) -> list[str]:
    """Refuses a change to what is sent, and returns notices of changes to what receives it."""
    # Its file is as it was, so the policy can differ only by a default that changed. The stored one holds.
    stored = with_new_defaults(before.workload) | {"policy": now.workload.get("policy")}
    if difference := replace(before, workload=stored).differs_from(now):
        raise UsageError(f"cannot go on with this run: {difference}. Put that back, or start a new run")
    if target.launches not in (None, EMBEDDED, VLLM) and _without_port(before) != _without_port(now):
        raise UsageError(f"cannot go on with this run: the command in {target.engine} has changed")
    changes = [
        ("version", before.server_version, now.server_version),
        ("patches", ", ".join(before.patches), ", ".join(now.patches)),
    ]
    return [
        f"The server's {name} changed in mid-run, from {old or 'none'} to {new or 'none'}."
        for name, old, new in changes
        if old != new
    ]


def _without_port(info: RunInfo) -> list[str]:
    return [word.replace(str(urlsplit(info.url).port), "") for word in info.engine_command]


async def replay(
    run: StoredRun, detector: Detector, progress: SoakProgress, outlets: Outlets
) -> float | None:
    """Returns the time of the last record. Alerts that were raised before are not announced again."""
    stopped_at = None
    for batch in run.batches():
        if not batch.is_empty:
            stopped_at = batch.last_moment
            detector.feed(batch)
            outlets.recall(batch)
            _advance(progress, batch)
        await asyncio.sleep(0)  # for Ctrl-C
    outlets.restore(detector.open_alerts())
    return stopped_at


def _advance(progress: SoakProgress, batch: Batch) -> None:
    requests = batch.requests
    for number in requests.prompt_id[requests.has_role(Role.TRAFFIC) | requests.has_role(Role.UNSENT)]:
        progress.settle(int(number))
    answered = requests.has_role(Role.SENTINEL) & requests.ok
    for name, number, sweep in zip(
        requests.prompt_type[answered], requests.prompt_id[answered], requests.sweep[answered], strict=True
    ):
        progress.baselines.add(name, int(number), int(sweep))
    progress.sweep = int(requests.sweep.max(where=requests.sweep > 0, initial=progress.sweep))
    moments: list[Pulse | Event] = [*batch.pulses, *batch.events]
    for record in sorted(moments, key=lambda record: record.observed_at):
        progress.take(record)
