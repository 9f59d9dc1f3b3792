"""The command to run after a verdict. A finding has its own advice, which is printed before this."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from alh.launch.target import Target
from alh.model.verdict import Outcome, Verdict
from alh.soak.options import SoakOptions
from alh.watch.options import WatchOptions


def after_probe(verdict: Verdict, target: Target) -> str:
    if verdict.verdict is Outcome.REGRESSION:
        return f"Once it is mended, check again: {_against(target, 'probe')}"
    return f"See whether it holds up under load: {_against(target, 'soak', '--duration', '10m')}"


def after_soak(verdict: Verdict, options: SoakOptions) -> str:
    from alh.soak import resumption  # brings the store, which `alh --help` does without

    if options.shard.count > 1:
        return f"Judge all the shards' folders together: {_command('analyze', str(options.out))} ..."
    if (options.out / resumption.FILE_NAME).exists():
        return f"Finish the run: {_command('soak', '--resume', str(options.out))}"
    target = options.target
    prompts = _given({"--workload": options.workload, "--seed": options.seed})
    load = [*prompts, *_given({"--rate": options.rate, "--clients": options.clients})]
    load += [word for slo in options.slos for word in ("--slo", slo)]
    if verdict.verdict is Outcome.REGRESSION:
        if not target.urls:
            return (
                f"See what it depends on: {_against(target, 'ablate', *load, *_lasting(options.duration_s))}"
            )
        first = Target(urls=target.urls[:1], access=target.access, model=target.model)
        return f"Look at the server's cache now: {_against(first, 'probe', *prompts)}"
    if verdict.verdict is Outcome.PASS:
        gate = [*_lasting(options.duration_s), "--baseline", str(options.baseline or options.out)]
        return f"Gate a later build: {_against(target, 'soak', *load, *gate)}"
    again = [*_lasting(max(2 * options.duration_s, 120)), *_given({"--baseline": options.baseline})]
    return f"See to what is unchecked, and run again: {_against(target, 'soak', *load, *again)}"


def after_resuming(folder: Path) -> str:
    return f"Open {folder / 'report.html'} for the charts."


def after_analyze(inputs: Sequence[Path], html: Path | None) -> str:
    if html:
        return f"Open {html} for the charts."
    return f"For charts, add --html: {_command('analyze', *map(str, inputs), '--html', 'report.html')}"


def after_watch(options: WatchOptions) -> str:
    return f"To go on from these records, give the same command {shlex.join(['--out', str(options.out)])}"


def _against(target: Target, name: str, *words: str) -> str:
    """Whatever may be a secret is left for the user to put back."""
    repeated = {"--url": target.urls, "--metrics-url": target.metrics_urls}
    server = [word for flag, urls in repeated.items() for url in urls for word in (flag, _shown(url))]
    server += _given({"--engine": target.engine, "--vllm": target.vllm, "--model": target.model})
    server += _given({"--device": target.device, "--ca-bundle": target.access.ca_bundle})
    for flag, values in (("--fault", target.faults), ("--patch", target.patches)):
        server += [word for value in values for word in (flag, value)]
    server += ["--request-log"] * target.request_log + ["--kv-audit"] * target.kv_audit
    kept = "headers" if target.access.header_names else "engine arguments" if target.engine_args else ""
    return _command(name, *server, *words) + (f"  # and the same {kept}" if kept else "")


def _shown(url: str) -> str:
    return "URL" if "@" in url or "?" in url else url


def _lasting(duration_s: float) -> list[str]:
    return ["--duration", f"{duration_s / 60:.0f}m" if duration_s % 60 == 0 else f"{duration_s:.10g}s"]


def _given(values: dict[str, object]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, str(value))]


def _command(*words: str) -> str:
    return shlex.join(["alh", *words])
