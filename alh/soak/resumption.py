"""Makes what follows a resumption or a restart part of the same run: it must send the same plan.

A soak's options are in a file that is there until the run finishes. It is apart from the store because it holds
this machine's paths, and finished runs get passed around.
"""

from collections.abc import Collection, Iterator
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from alh.alerts.options import OutletOptions
from alh.errors import UsageError
from alh.files.whole_file import whole_file
from alh.launch.command import EngineCommand
from alh.launch.target import EMBEDDED, VLLM, Target
from alh.model.records import RunInfo, changed_settings
from alh.server.access import Access
from alh.server.redaction import redact
from alh.soak.options import SoakOptions
from alh.store.run import StoredRun, has_begun
from alh.workload.spec import Spec, with_new_defaults

FILE_NAME = "resume.json"
_RECEIVERS = ("alertmanager_urls", "webhook_url", "slack_url", "grafana")
_MAY_CHANGE = ("target", "access", "outlets", "out", "wait_for")
_FLAGS = {
    "duration_s": "--hours or --duration",
    "engine_args": "what follows --",
    "urls": "--url",
    "metrics_urls": "--metrics-url",
    "patches": "--patch",
    "faults": "--fault",
    "slos": "--slo",
}


class _Saved(msgspec.Struct, frozen=True, kw_only=True):
    working_folder: Path  # that relative paths count from, also those among an engine's arguments
    options: SoakOptions  # without secrets
    model: str
    workload: dict[str, Any]  # as its file gave it, before it was fitted
    secret_engine_args: bool
    header_names: list[str]
    header_variables: tuple[str, ...]  # apart from `options`, which can be read only where they are set
    receivers: list[str]


def save(options: SoakOptions, model: str) -> None:
    target, outlets = options.target, options.outlets
    harmless = replace(
        target,
        engine_args=_without_secrets(target.engine_args),
        access=replace(target.access, headers=(), header_variables=()),
    )
    local = OutletOptions(listen=outlets.listen, run_name=outlets.run_name, alert_labels=outlets.alert_labels)
    saved = _Saved(
        working_folder=Path.cwd(),
        options=replace(options, target=harmless, outlets=local),
        model=model,
        workload=options.spec(model).storable(),
        secret_engine_args=harmless.engine_args != target.engine_args,
        header_names=target.access.header_names,
        header_variables=target.access.header_variables,
        receivers=[name for name in _RECEIVERS if getattr(outlets, name)],
    )
    with whole_file(options.out / FILE_NAME) as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(saved, enc_hook=str)))


def discard(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)


def check_resumable(folder: Path) -> None:
    if not folder.is_dir() or not has_begun(folder):
        raise UsageError(f"{folder} holds no run to resume; if it never got going, start it again with --out")
    if not (folder / FILE_NAME).exists():
        run = StoredRun(folder)
        why = "has finished" if run.info.shard and run.is_finished() else f"has no {FILE_NAME}"
        raise UsageError(
            f"the run in {folder} {why}, so it cannot be resumed; `alh analyze` gives its verdict"
        )


@contextmanager
def restored(given: SoakOptions, chosen: Collection[str]) -> Iterator[tuple[SoakOptions, list[str]]]:
    """The run's options, with the secrets in `given`, and notices. The block runs in the run's working folder."""
    saved = _read(given.out / FILE_NAME)
    _refuse_conflicts(given, saved.options, chosen)
    if saved.secret_engine_args and not given.target.engine_args:
        raise UsageError(
            "the engine's arguments hold a secret, which was not stored; give them again after --: "
            + " ".join(saved.options.target.engine_args)
        )
    target = replace(
        saved.options.target,
        engine_args=given.target.engine_args or saved.options.target.engine_args,
        access=_access(given.target.access, saved),
    )
    outlets = replace(saved.options.outlets, **_changed(given.outlets, OutletOptions()))
    notices = [
        f"The URL for --{name.partition('_')[0]} was not stored, so alerts no longer go there; give it again."
        for name in saved.receivers
        if not getattr(outlets, name)
    ]
    moves = saved.working_folder.is_dir() and saved.working_folder != Path.cwd()
    folder = given.out.absolute() if moves else given.out
    wait_for = given.wait_for.absolute() if given.wait_for else saved.options.wait_for
    options = replace(saved.options, target=target, outlets=outlets, out=folder, wait_for=wait_for)
    workload = with_new_defaults(saved.workload)
    options = replace(options, literal_trace=bool(workload["trace"] and workload["trace"]["literal"]))
    with chdir(saved.working_folder) if moves else nullcontext():
        changed = changed_settings(workload, options.spec(saved.model).storable())
        if changed and not _is_untouched(options):
            raise UsageError(
                f"the workload {options.workload or ''} has changed in {changed} since the run began; "
                "put it back as it was, or start a new run"
            )
        yield options, notices


def _is_untouched(options: SoakOptions) -> bool:
    """Then only alh's reading of the workload's file has changed, and the run goes on as it was stored."""
    file = Path(options.workload or "")
    return file.is_file() and file.stat().st_ctime < (options.out / FILE_NAME).stat().st_mtime


def _read(path: Path) -> _Saved:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Saved, dec_hook=lambda kind, value: kind(value))
    except msgspec.DecodeError as error:
        raise UsageError(f"cannot read {path}: {error}; `alh analyze` still judges the records") from None


def _refuse_conflicts(given: SoakOptions, before: SoakOptions, chosen: Collection[str]) -> None:
    """An option may be repeated, so that a script can pass the same ones to a new run and to a resumed one."""
    target = replace(given.target, engine_args=_without_secrets(given.target.engine_args))
    asked = _changed(given, SoakOptions(duration_s=given.duration_s)) | {n: getattr(given, n) for n in chosen}
    for earlier, values in ((before, asked), (before.target, _changed(target, Target()))):
        for name, value in values.items():
            if name not in _MAY_CHANGE and value != getattr(earlier, name):
                flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
                raise UsageError(
                    f"{flag} is not as it was when the run began; --resume needs none, so leave it out"
                )


def _access(given: Access, saved: _Saved) -> Access:
    named = {name.lower() for name in given.header_names}
    variables = [v for v in saved.header_variables if v.partition("=")[0].strip().lower() not in named]
    access = Access(
        headers=given.headers,
        header_variables=(*given.header_variables, *variables),
        ca_bundle=given.ca_bundle.absolute() if given.ca_bundle else saved.options.target.access.ca_bundle,
        allowed_workers=given.allowed_workers or saved.options.target.access.allowed_workers,
    )
    named = {name.lower() for name in access.header_names}
    if lacking := [name for name in saved.header_names if name.lower() not in named]:
        raise UsageError(
            f"headers may be secret and were not stored; give --header again for {', '.join(lacking)}"
        )
    return access


def _changed(options: SoakOptions | Target | OutletOptions, defaults: object) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in fields(options)}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def _without_secrets(arguments: tuple[str, ...]) -> tuple[str, ...]:
    secrets = EngineCommand(argv=arguments, environment={}, url="").secrets
    return tuple(redact(argument, secrets) for argument in arguments)


def as_first_fitted(spec: Spec, before: RunInfo) -> Spec:
    """A relaunched engine's cache may be a few blocks larger or smaller, which must not change the prompts."""
    if spec.trace:
        return spec
    stored = msgspec.convert(before.workload, Spec)
    return msgspec.structs.replace(stored, extra_body=spec.extra_body)  # which is stored masked


def check_same_plan(before: RunInfo, now: RunInfo, target: Target) -> list[str]:
    """Refuses a change to what is sent, and returns notices of changes to what receives it."""
    # Its file is as it was, so the policy can differ only by a default that changed. The stored one holds.
    stored = with_new_defaults(before.workload) | {"policy": now.workload.get("policy")}
    if difference := msgspec.structs.replace(before, workload=stored).differs_from(now):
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
