"""The harness's side of the vLLM plugin: gets it into the engine, and reads what the engine reports."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from alh import __version__, plugin
from alh.errors import UsageError
from alh.model.records import Event, EventKind
from alh.plugin.reports import ACTIVE, ENGINE_FILES, EXPECTED_ENGINES, NOT_NEEDED, EngineReport
from alh.plugin.settings import AUTO, KV_AUDIT, PATCH_NAMES, Settings

REQUEST_LOG_NAME = "engine-requests.jsonl"

# The copy's package, distribution and entry point. Under its own name it hides nothing, not even an alh.
_COPY = "alh_vllm_plugin"
_LAYERS_NAMED = 3


class PluginSetup:
    """For one start of one engine; keep it while that runs. The request log goes into `folder`."""

    def __init__(self, folder: Path, patches: Sequence[str], request_log: bool, kv_audit: bool) -> None:
        # Not in `folder`: PYTHONPATH can't hold a path with a colon, and a resumed run has older reports.
        self._home = Path(tempfile.mkdtemp(prefix="alh-plugin-"))
        weakref.finalize(self, shutil.rmtree, self._home, ignore_errors=True)
        self._reports = self._home / "reports"
        self._reports.mkdir()
        try:
            self._settings = Settings(
                patches=tuple(patches),
                request_log=folder.absolute() / REQUEST_LOG_NAME if request_log else None,
                kv_audit=kv_audit,
                reports=self._reports,
            )
        except ValueError as error:
            raise UsageError(str(error)) from None
        self._told: set[tuple[int, str]] = set()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """`base`, with the plugin added after whatever it already has."""
        site = self._home / "site"
        source = Path(plugin.__file__).parent
        shutil.copytree(
            source, site / _COPY, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
        info = site / f"{_COPY}-{__version__}.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_COPY}\nVersion: {__version__}\n")
        (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_COPY} = {_COPY}:register\n")

        environment = {**base, **self._settings.variables()}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (base.get("PYTHONPATH"), str(site))))
        # An allow-list: setting it where the user has none would switch off their plugins.
        if "VLLM_PLUGINS" in base:
            environment["VLLM_PLUGINS"] = ",".join(filter(None, (base["VLLM_PLUGINS"], _COPY)))
        return environment

    def confirm(self) -> tuple[tuple[str, ...], list[str]]:
        """The patches that are active in every process, and notices. Call it once the engine has answered."""
        reports = self._read_reports()
        if not reports:
            raise UsageError(
                "alh's plugin did not load in the engine; its log may say why. The engine must be vLLM, "
                "on this machine, and must inherit PYTHONPATH and the ALH_ variables"
            )
        counted = self._reports / EXPECTED_ENGINES
        if not counted.exists():
            raise UsageError("alh's plugin did not load in vLLM's API server, so its ranks can't be counted")
        if len(reports) < (expected := int(counted.read_text())):
            raise UsageError(f"only {len(reports)} of {expected} data-parallel ranks confirmed alh's plugin")
        first = reports[0]
        for report in reports:
            problems = report.problems() + [f"{name} stopped: {why}" for name, why in report.stopped.items()]
            if report.active != first.active:
                problems.append(f"it has {report.active} active, where the first has {first.active}")
            if problems:
                raise UsageError(f"alh's plugin did not load{_where(report, reports)}: {'; '.join(problems)}")

        patches = tuple(name for name in first.active if name in PATCH_NAMES)
        notices = []
        for name, (state, why) in first.outcomes.items():
            asked_by_name = name in self._settings.patches
            if asked_by_name and state not in (ACTIVE, NOT_NEEDED):
                raise UsageError(f"patch {name} was not applied: {why}")
            if state != ACTIVE and (asked_by_name or state != NOT_NEEDED):
                notices.append(f"Patch {name} is {state}: {why}.")
        if AUTO in self._settings.patches and not patches and not notices:
            notices.append("This vLLM release needs none of alh's patches, so it runs as it is.")
        return patches, notices

    def new_events(self, now: float) -> list[Event]:
        """Each rank's first damage to draft layers and to target layers, and features that gave up."""
        events = []
        reports = self._read_reports()
        for report in reports:
            where = _where(report, reports)
            news = {
                kind: (EventKind.KV_DAMAGED, f"Cached KV blocks were overwritten{where}: {damage}.")
                for kind, damage in _damage(report).items()
            }
            for name, why in report.stopped.items():
                news[name] = EventKind.NOTICE, f"The plugin's {name} stopped{where}: {why}."
            for subject, (kind, message) in news.items():
                if (report.rank, subject) not in self._told:
                    self._told.add((report.rank, subject))
                    events.append(Event(observed_at=now, kind=kind, message=message))
        return events

    def audit_summary(self) -> str | None:
        """None unless the audit was asked for."""
        if not self._settings.kv_audit:
            return None
        reports = self._read_reports()
        comparisons = sum(report.audit.comparisons for report in reports)
        if not comparisons:
            return "KV audit: nothing was checked. It needs cache hits on attention layers."
        watched = sum(report.audit.watched_blocks for report in reports)
        summary = f"KV audit: {watched:,} cached blocks watched, {comparisons:,} comparisons, "
        if damaged := sum(report.audit.damaged_blocks for report in reports):
            details = [
                f"{text}{_where(each, reports)}" for each in reports for text in _damage(each).values()
            ]
            summary += f"{damaged:,} changed: {'; '.join(details)}."
        else:
            summary += "none changed."
        if unwatched := sorted({name for report in reports for name in report.audit.unwatched}):
            summary += f" The layers under {', '.join(unwatched)} were not watched."
        for report in reports:
            if KV_AUDIT in report.stopped:
                summary += f" It stopped early{_where(report, reports)}."
            elif not report.audit.comparisons:
                summary += f" Nothing was checked{_where(report, reports)}."
        return summary

    def _read_reports(self) -> list[EngineReport]:
        files = self._reports.glob(ENGINE_FILES)
        reports = (msgspec.json.decode(file.read_bytes(), type=EngineReport) for file in files)
        return sorted(reports, key=lambda report: report.rank)


def _where(report: EngineReport, reports: Sequence[EngineReport]) -> str:
    return f" on data-parallel rank {report.rank}" if len(reports) > 1 else ""


def _damage(report: EngineReport) -> dict[str, str]:
    """The worst layers in words, under `draft` and `target`."""
    found = {}
    for kind in ("draft", "target"):
        layers = [item for item in report.audit.layers.items() if item[1].is_draft == (kind == "draft")]
        layers.sort(key=lambda item: -item[1].blocks)
        parts = [
            f"{damage.blocks:,} in {kind} layer {name}"
            + (f" (worker {', '.join(map(str, damage.ranks))})" if len(report.workers) > 1 else "")
            for name, damage in layers[:_LAYERS_NAMED]
        ]
        if len(layers) > _LAYERS_NAMED:
            parts.append(f"and some in {len(layers) - _LAYERS_NAMED} more")
        if parts:
            found[kind] = ", ".join(parts)
    return found
