"""`alh fuzz` from start to verdict: a hunt on each configuration, and one report for each distinct fault."""

import asyncio
import re
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
import uvloop
from msgspec import Meta, Struct

from alh.analysis.coverage import fold, unchecked
from alh.durations import format_duration
from alh.errors import NotReadyError, UsageError
from alh.files.settings import Word, as_word, read_settings
from alh.files.whole_file import whole_file
from alh.fuzz.bench import Bench
from alh.fuzz.cases import Feature
from alh.fuzz.hunt import Hunt
from alh.fuzz.result import ConfigResult, FuzzVerdict, conclude, coverage_of, finding_of
from alh.fuzz.write_up import REPORT_NAME, features_of, write_up
from alh.launch.target import Target
from alh.model.verdict import Coverage, Finding, Outcome, Signal
from alh.probes.answers import Answers
from alh.probes.result import CannotCheckError
from alh.run.folder import new_run_folder
from alh.run.tasks import interruptible, restoring_signals
from alh.store.run import claim_folder

_LONGEST_S = 366 * 86400
_FEW_CASES = 8  # in a longer schedule, features say nothing of the cause


class Config(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=80)]
    engine_args: tuple[Word, ...] = ()  # after the command's own


class _ConfigsFile(Struct, forbid_unknown_fields=True):
    configs: Annotated[list[Config], Meta(min_length=1, max_length=200)]


@dataclass(frozen=True, kw_only=True)
class FuzzOptions:
    target: Target = field(default_factory=Target)
    duration_s: float  # of traffic, on each configuration
    shrink_s: float = 90.0
    seed: int = 0
    configs: Path | None = None
    without: tuple[Feature, ...] = ()
    out: Path = field(default_factory=new_run_folder)

    def __post_init__(self) -> None:
        if not 0 < self.duration_s <= _LONGEST_S:
            raise UsageError("the duration must be above 0 and at most a year")
        if len(self.target.urls) > 1:
            raise UsageError("fuzz takes one server at a time; run it once for each --url")
        if self.configs and not self.target.launches:
            raise UsageError(
                "--configs is for an engine that alh launches; --url names one that is already up"
            )


def fuzz(options: FuzzOptions, say: Callable[[str], None] = lambda _: None) -> FuzzVerdict:
    """Ctrl-C or SIGTERM ends it early. A fault that is being shrunk is written up as it stands."""
    configs = (
        read_settings(options.configs, _ConfigsFile).configs if options.configs else [Config(name="as is")]
    )
    with claim_folder(options.out), restoring_signals():
        if any(options.out.iterdir()):
            raise UsageError(f"{options.out} is not empty; choose another --out")
        verdict = uvloop.run(_Campaign(options, say).run(configs))
        with whole_file(options.out / "verdict.json") as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(verdict)))
    return verdict


class _Campaign:
    def __init__(self, options: FuzzOptions, say: Callable[[str], None]) -> None:
        self._options = options
        self._say = say
        self._results: list[ConfigResult] = []
        self._findings: list[Finding] = []
        self._coverage: list[Coverage] = []
        self._notes: list[str] = []
        self._reports: dict[tuple[str, ...], Path] = {}  # by the fault's oracle and features
        self._failed = 0

    async def run(self, configs: list[Config]) -> FuzzVerdict:
        try:
            with interruptible():
                for number, config in enumerate(configs, 1):
                    await self._try(number, config)
        except asyncio.CancelledError:
            self._coverage.insert(
                0, unchecked(Signal.AVAILABILITY, "The fuzzer was interrupted. Run it again.")
            )
        return conclude(self._results, self._findings, self._coverage, self._notes, self._failed)

    async def _try(self, number: int, config: Config) -> None:
        options, target = self._options, self._options.target
        source = config.name if options.configs else None
        slug = re.sub(r"[^a-z0-9.]+", "-", config.name.lower()).strip("-.")
        (folder := options.out / f"{number}-{slug}" if source else options.out).mkdir(exist_ok=True)
        target = replace(target, engine_args=(*target.engine_args, *map(as_word, config.engine_args)))
        async with AsyncExitStack() as stack:
            bench = Bench(target, folder, self._say, stack)
            try:
                await bench.start()
                await bench.learn()
            except (UsageError, NotReadyError) as error:
                if not source:
                    raise
                detail = f"{config.name} could not be fuzzed: {str(error).splitlines()[0]}"
                self._coverage.append(unchecked(Signal.AVAILABILITY, detail, source=source))
                self._results.append(ConfigResult(name=config.name, verdict=Outcome.INCONCLUSIVE))
                return
            self._say(f"fuzzing {source or bench.subject.model} for {format_duration(options.duration_s)}")
            hunt, findings, coverage = Hunt(bench, options.seed, options.without), [], []
            try:
                await hunt.run(options.duration_s, options.shrink_s)
                if not (hunt.fault or bench.subject.is_canary):
                    findings = (await Answers(bench.fit).run()).findings
            except (UsageError, NotReadyError, CannotCheckError) as error:
                detail = f"The hunt was cut short: {str(error).splitlines()[0]}"
                coverage.append(unchecked(Signal.AVAILABILITY, detail, source=source))
            finally:
                self._record(config.name, source, hunt, bench, findings, coverage)

    def _record(
        self,
        name: str,
        source: str | None,
        hunt: Hunt,
        bench: Bench,
        findings: list[Finding],
        coverage: list[Coverage],
    ) -> None:
        coverage, report = [*coverage, *coverage_of(hunt, bench, source)], None
        if fault := hunt.fault:
            cause = (fault.violation.oracle, *(features_of(fault) if len(fault.cases) <= _FEW_CASES else ()))
            findings = [finding_of(fault, hunt.traffic_s, source)]
            if cause not in self._reports:
                folder = bench.folder if self._reports else self._options.out
                write_up(fault, bench, self._options.seed, folder)
                self._reports[cause] = folder / REPORT_NAME
                self._findings += findings
            report = str(self._reports[cause])
        else:
            self._findings += findings
        self._results.append(
            ConfigResult(
                name=name,
                verdict=fold(findings, coverage),
                requests=hunt.sent,
                traffic_s=hunt.traffic_s,
                oracle=fault.violation.oracle if fault else None,
                shrunk_to=len(fault.cases) if fault else None,
                report=report,
            )
        )
        self._coverage += coverage
        self._failed += hunt.failed
        self._notes += [*bench.notices, *bench.fit.known_bugs(bench.patches)]
        result = self._results[-1].verdict
        self._notes.append(
            f"{name}: {result}, in {hunt.sent:,} requests that tried {hunt.pairs} pairs of traits."
        )
        if bench.subject.is_canary and not fault:
            self._notes += [
                f"{name}: {count} of the answers missed the {oracle} oracle, as the model may by itself."
                for oracle, count in (hunt.own_misses + hunt.ties).items()
            ]
