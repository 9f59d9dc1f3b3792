"""The `prefix-hits` check before the traffic: a cache that never hits should fail in seconds, not after hours."""

import asyncio
from dataclasses import replace

from alh.launch.server import Server
from alh.model.records import EventKind
from alh.model.verdict import Signal
from alh.probes.caches import Warming, measure_warming
from alh.probes.context import ProbeContext
from alh.probes.new_prompts import NewPrompts
from alh.probes.prefix_hits import PrefixHits
from alh.probes.result import CannotCheckError
from alh.run.fitting import Fit
from alh.run.recorder import Recorder


async def check_caches(fit: Fit, sink: Recorder) -> bool:
    """Of every replica. Returns whether the soak is to go on."""
    if not fit.survey.caching:
        return True
    sink.display.phase("checking that the prefix cache hits")
    replicas = fit.server.replicas
    alone = [
        replace(fit, server=Server(replica, fit.server.model, front=fit.server.front)) for replica in replicas
    ]
    passed = await asyncio.gather(*(_check(each, sink, is_named=len(replicas) > 1) for each in alone))
    return all(passed) or Signal.CACHE_HIT_RATE in fit.plan.spec.policy.warn_only


async def learn_warming(fit: Fit, sink: Recorder) -> Warming:
    """Of the first replica. Every shard and every start asks, since each expects hits of its own."""
    warming = await measure_warming(NewPrompts(ProbeContext(fit, fit.client(sink.add))))
    if warming.has_several_caches:
        sink.note(
            "The server chooses among several caches, so a prefix is sure to hit only once it has been answered "
            f"{warming.sure_sends} times. To judge each cache by itself, give each worker as a --url."
        )
    elif warming.sends > 1:
        sink.note("The server first hits a prefix on its third request, as hybrid models do.")
    return warming


async def _check(fit: Fit, sink: Recorder, is_named: bool) -> bool:
    where = f" at {fit.server.transport.endpoint.name}" if is_named else ""
    try:
        result = await PrefixHits(ProbeContext(fit, fit.client(sink.add))).run()
    except CannotCheckError as reason:
        sink.note(f"The prefix-hits check could not be made{where}: {reason}.")
        return True
    for note in result.notes:
        sink.note(f"{note.removesuffix('.')}{where}.")
    if result.findings:
        sink.event(EventKind.PREFIX_HITS_FAILED, f"The prefix cache{where} misses: {result.message}.")
    return not result.findings
