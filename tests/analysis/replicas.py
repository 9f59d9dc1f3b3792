"""The scrapes of a made-up vLLM replica, and what a verdict says of it."""

from collections import Counter
from random import Random

from alh.model.records import Scrape
from tests.analysis.soaks import START

DOWN = "down"
RESTART = "restart"
IDLE = {"requests": 0, "running": 0, "kv_cache_usage": 0.0}


def replica(minutes, script=lambda minute: {}, source="a", every_s=15):
    """`script` gives DOWN, RESTART, or what differs from a healthy and busy engine."""
    rng, totals, started_at, made = Random(0), Counter(), START - 3600, []
    for at_s in range(0, minutes * 60, every_s):
        now, changes = START + at_s, script(at_s / 60)
        if changes == DOWN:
            made.append(Scrape(observed_at=now, source=source, error="the connection was refused"))
            continue
        if changes == RESTART:
            totals, started_at, changes = Counter(), now - 5, {}
        usual = {"requests": 2 * every_s, "drafted": 1, "hits": 0.8, "external": 0, "failed": 0, "http": 0}
        work = {name: changes.get(name, value) for name, value in usual.items()}
        requests, tokens = work["requests"], 100 * work["requests"]
        steps = round(work["drafted"] * tokens / rng.gauss(3, 0.03))
        totals.update(
            finished_requests=requests,
            output_tokens=tokens + requests,
            spec_steps=steps,
            draft_tokens=4 * steps,
            accepted_tokens=round(work["drafted"] * tokens) - steps,
            prompt_tokens=4000 * requests,
            cache_queried_tokens=4000 * requests,
            cache_hit_tokens=4000 * requests * work["hits"],
            external_hit_tokens=4000 * requests * work["external"],
            failed_requests=round(requests * work["failed"]),
            http_responses=requests + work["http"],
            http_server_errors=work["http"],
        )
        gauges = {"running": 4, "kv_cache_usage": rng.gauss(0.2, 0.02), "engine_started_at": started_at}
        shown = {**totals, **gauges} | {name: value for name, value in changes.items() if name not in usual}
        made.append(Scrape(observed_at=now, source=source, **shown))
    return made


def after(minute, changes):
    return lambda now: changes if now > minute else {}


def alerts(verdict):
    return [(f.signal, f.source, f.resolved_at_s is not None) for f in verdict.findings]


def gaps(verdict):
    return {(c.signal, c.prompt_type or c.source) for c in verdict.coverage if c.state == "unchecked"}
