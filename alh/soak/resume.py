"""Makes what follows a resumption or a restart part of the same run: it must send the same plan."""

from urllib.parse import urlsplit

from msgspec import convert
from msgspec.structs import replace

from alh.errors import UsageError
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.model.records import RunInfo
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
