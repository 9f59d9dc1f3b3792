"""Sends the workload's own requests, in an open or a closed loop."""

import asyncio
from collections.abc import Iterator
from itertools import count

from alh.errors import UsageError
from alh.load.client import Client
from alh.records import Role
from alh.workload.arrivals import due_times_s, pauses_s
from alh.workload.plan import Plan

WARMUP_SENDS = 2  # hybrid models first hit a shared prefix on its third request
_BAD_REQUEST = ("HTTP 400", "HTTP 413", "HTTP 422")
_PAUSE_AFTER_FAILURE_S = 0.1  # a closed loop would otherwise spin on a server that refuses at once


async def warm_up(client: Client, plan: Plan) -> None:
    """Cache every type, one request at a time."""
    for index in range(len(plan.type_names)):
        for attempt in range(WARMUP_SENDS):
            record = await client.send(plan.warmup(index, attempt), Role.WARMUP)
            if record.error and record.error.startswith(_BAD_REQUEST):
                raise UsageError(
                    f"the server refuses the prompts of {record.prompt_type!r} ({record.error}); "
                    "if they are too long, shorten them in the workload"
                )


async def send_traffic(client: Client, plan: Plan, starts_at: float, ends_at: float) -> None:
    """Returns when the time is up and every request has its record."""
    async with asyncio.TaskGroup() as tasks:
        if clients := plan.spec.arrivals.clients:
            numbers = count()
            for index in range(clients):
                tasks.create_task(_closed_loop(client, plan, index, numbers, ends_at))
        else:
            await _open_loop(client, plan, tasks, starts_at, ends_at)
        await client.clock.sleep_until(ends_at)


async def _open_loop(
    client: Client, plan: Plan, tasks: asyncio.TaskGroup, starts_at: float, ends_at: float
) -> None:
    arrivals = plan.spec.arrivals
    for number, offset_s in enumerate(due_times_s(arrivals.cycle, plan.seed)):
        due_at = starts_at + offset_s
        if due_at >= ends_at or client.clock.now() >= ends_at:
            return
        prompt = plan.traffic(number)  # written while waiting, so that it leaves on time
        await client.clock.sleep_until(due_at)
        if client.transport.in_flight >= arrivals.max_in_flight:
            client.unsent += 1
        else:
            tasks.create_task(client.send(prompt, Role.TRAFFIC, due_at=due_at))
            await asyncio.sleep(0)  # let it leave before the next prompt is written


async def _closed_loop(
    client: Client, plan: Plan, index: int, numbers: Iterator[int], ends_at: float
) -> None:
    least_pause_s = 0.0
    for pause_s in pauses_s(plan.spec.arrivals.pause_s, plan.seed, index):
        due_at = client.clock.now() + max(pause_s, least_pause_s)
        if due_at >= ends_at:
            return
        await client.clock.sleep_until(due_at)
        record = await client.send(plan.traffic(next(numbers)), Role.TRAFFIC, due_at=due_at)
        least_pause_s = _PAUSE_AFTER_FAILURE_S if record.error else 0.0
