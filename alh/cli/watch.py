"""`alh watch`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from alh.alerts.options import Address, OutletOptions
from alh.cli.next_steps import after_watch
from alh.cli.option_groups import JsonFlag, option, takes
from alh.cli.output import finish
from alh.cli.shared_options import ColumnOption, read_access, read_outlet_options
from alh.durations import parse_duration
from alh.errors import UsageError
from alh.run.folder import new_run_folder
from alh.server.access import Access
from alh.watch.options import WatchOptions
from alh.watch.sources.options import PrometheusOptions, ProxyOptions, SentinelOptions

_SOURCE, _PROMETHEUS, _SENTINELS, _RESULT = "Source", "With --prometheus", "Sentinels", "Result"


@takes("outlets", read_outlet_options)
@takes("access", read_access)
def watch(
    outlets: OutletOptions,
    access: Access,
    urls: Annotated[
        list[str] | None, option(_SOURCE, "--url URL", "A replica, or its metrics. Repeat it for each.")
    ] = None,
    # Not a Path, which typer refuses while it is unreadable; the watch waits for it, and pages.
    log: Annotated[
        str | None, option(_SOURCE, "--log FILE", "A request log, or vLLM's own, to follow.")
    ] = None,
    columns: ColumnOption = None,
    prometheus: Annotated[
        str | None, option(_SOURCE, "--prometheus URL", "A Prometheus that scrapes the fleet.")
    ] = None,
    proxy: Annotated[
        str | None,
        option(_SOURCE, "--proxy [HOST:]PORT", "Pass traffic on to --url, and judge it by type. Like 8080."),
    ] = None,
    drain: Annotated[
        str | None,
        option(_SOURCE, "--proxy-drain TIME", "For its streams to finish at the end. Default: 10m."),
    ] = None,
    interval: Annotated[str, option(_SOURCE, "--interval TIME", "Between readings. Default: 15s.")] = "15s",
    duration: Annotated[str | None, option(_SOURCE, "--duration TIME", "Default: until stopped.")] = None,
    since: Annotated[
        str | None, option(_PROMETHEUS, "--since TIME", "Judge this much history first, like 7d.")
    ] = None,
    match: Annotated[
        list[str] | None, option(_PROMETHEUS, "--match LABEL=VALUE", "Read only series with this label.")
    ] = None,
    replica_labels: Annotated[
        list[str] | None, option(_PROMETHEUS, "--replica-label LABEL", "Names a replica. Default: instance.")
    ] = None,
    workload: Annotated[
        str | None, option(_SENTINELS, "--workload NAME|FILE", "Send its hot types' sentinels to each --url.")
    ] = None,
    hot_prefixes: Annotated[
        int | None,
        option(
            _SENTINELS, "--hot-prefixes N", "Keep the proxy's N busiest in memory, and send their sentinels."
        ),
    ] = None,
    model: Annotated[str | None, option(_SENTINELS, "--model NAME", "Default: the server's first.")] = None,
    seed: Annotated[int | None, option(_SENTINELS, "--seed N", "Fixes every prompt. Default: 0.")] = None,
    budget: Annotated[
        int | None,
        option(_SENTINELS, "--sentinel-budget TOKENS", "Computed by a replica in an hour. Default: 500000."),
    ] = None,
    heal: Annotated[
        bool, option(_SENTINELS, "--heal", "Reset a prefix cache that fresh twins show to be damaged.")
    ] = False,
    cooldown: Annotated[
        str | None, option(_SENTINELS, "--heal-cooldown TIME", "Between resets of a replica. Default: 30m.")
    ] = None,
    policy: Annotated[
        str | None, option(_RESULT, "--policy WORKLOAD", "Judge by the `policy` of this workload or file.")
    ] = None,
    out: Annotated[
        Path | None,
        option(_RESULT, "--out DIR", "Give it again to go on. Default: a new folder under runs/."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Monitor servers in production from their metrics, traffic, a request log or Prometheus, and alert.

    Example: alh watch --url 127.0.0.1:8000 --alertmanager http://127.0.0.1:9093
    """
    _needs(
        "--prometheus", prometheus, {"--since": since, "--match": match, "--replica-label": replica_labels}
    )
    asked = {"--model": model, "--seed": seed, "--sentinel-budget": budget, "--heal": heal or None}
    sends_sentinels = bool(workload) or hot_prefixes is not None
    _needs("--workload or --hot-prefixes" if proxy else "--workload", sends_sentinels, asked)
    _needs("--log", log, {"--column": columns or None})
    _needs("--proxy", proxy, {"--proxy-drain": drain})
    _needs("--heal", heal, {"--heal-cooldown": cooldown})
    history = sentinels = front = None
    if prometheus:
        history = PrometheusOptions(
            url=prometheus,
            since_s=0.0 if since is None else parse_duration(since),
            match=tuple(map(_label, match or ())),
            replica_labels=tuple(replica_labels or PrometheusOptions.replica_labels),
        )
    if proxy is not None:
        drain_s = ProxyOptions.drain_s if drain is None else parse_duration(drain)
        front = ProxyOptions(listen=Address.parse(proxy, "--proxy"), drain_s=drain_s)
    if sends_sentinels:
        sentinels = SentinelOptions(
            workload=workload or "",
            hot_prefixes=hot_prefixes or 0,
            model=model,
            seed=seed or 0,
            tokens_per_hour=SentinelOptions.tokens_per_hour if budget is None else budget,
            heal=heal,
            heal_cooldown_s=SentinelOptions.heal_cooldown_s if cooldown is None else parse_duration(cooldown),
        )
    options = WatchOptions(
        urls=tuple(urls or ()),
        access=access,
        log=None if log is None else Path(log),
        columns=tuple(columns or ()),
        prometheus=history,
        proxy=front,
        sentinels=sentinels,
        interval_s=parse_duration(interval),
        duration_s=None if duration is None else parse_duration(duration),
        policy=policy,
        out=out or new_run_folder(),
        outlets=outlets,
    )
    from alh.report.live import LiveDisplay
    from alh.watch.run import watch

    finish(watch(options, LiveDisplay()), as_json, after_watch(options))


def _needs(name: str, value: object, dependents: Mapping[str, object]) -> None:
    for dependent, given in dependents.items():
        if given is not None and not value:
            raise UsageError(f"{dependent} goes with {name}")


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--match takes LABEL=VALUE, like namespace=prod, not {text!r}")
    return name.strip(), value
