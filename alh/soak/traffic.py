"""Sends the workload's own requests, in an open or a closed loop: one shard's, and those not yet sent."""

import asyncio
import math
from collections.abc import Callable, Iterator
from itertools import chain

from alh.errors import UsageError
from alh.load.client import Client
from alh.model.records import Role, Shard
from alh.server.transport import is_bad_request
from alh.soak.expected_hits import ExpectedHits
from alh.soak.progress import SoakProgress
from alh.workload.conversations import lane_count
from alh.workload.plan import Plan, Planned, pauses_s
from alh.workload.spec import Arrivals, Spec

_PAUSE_AFTER_FAILURE_S = 0.1  # a closed loop would otherwise spin on a server that refuses at once
_TOO_LATE_S = 10.0  # catching up from further behind would hit the server with a burst that was not planned
_SLOT_POLL_S = 0.01
_SKIPS_PER_TURN = 1000
_BACKLOG_PER_TURN = 8


async def warm_up(client: Client, plan: Plan, advance: Callable[[int, int], None] = lambda *_: None) -> None:
    """Cache every type, one request at a time. `advance` is told how many are done, and of how many at most."""
    most = len(plan.type_names) * plan.spec.warmup.sends_per_type
    for done, prompt in enumerate(plan.warmups(), 1):
        record = await client.send(prompt, Role.WARMUP)
        if record.error and is_bad_request(record.error):
            raise UsageError(
                f"the server refuses the prompts of {record.prompt_type!r} ({record.error}); "
                "if they are too long, shorten them in the workload"
            )
        advance(done, most)


def check_divisible(spec: Spec, shard: Shard) -> None:
    """Every shard must have something to send."""
    if (clients := spec.arrivals.clients) and clients < shard.count:
        raise UsageError(
            f"{shard.count} shards cannot share {clients} clients; raise --clients, or give --rate"
        )
    if spec.conversations and (lanes := lane_count(spec.conversations, spec.arrivals)) < shard.count:
        raise UsageError(
            f"{shard.count} shards cannot share {lanes} conversations; raise `conversations.concurrent`"
        )


class Traffic:
    def __init__(
        self,
        client: Client,
        plan: Plan,
        shard: Shard,
        progress: SoakProgress,
        expected: ExpectedHits,
        part: tuple[Arrivals, Iterator[Planned]] | None = None,
    ) -> None:
        """`part` is some of the plan's requests at a load of their own, in place of them all."""
        self.ran_out = False  # the plan ended before the time did
        self._client = client
        self._clock = client.clock
        self._seed = plan.seed
        self._expected = expected
        self._shard = shard
        self._progress = progress
        self._done_s = progress.traffic_s
        is_divided = shard.count > 1 or len(client.replicas) > 1
        self._arrivals, requests = part or (
            plan.spec.arrivals,
            plan.requests(self._route if is_divided else None),
        )
        self._requests: Iterator[Planned] = filter(self._is_ours, requests)
        self._in_flight = 0
        self._owed = 0  # by a closed loop, whether or not time is left

    async def skip_what_was_sent(self) -> None:
        """Before the clock starts, since a long run has millions to pass over."""
        unsettled = []
        for seen, planned in enumerate(self._requests):
            if not self._progress.is_settled(planned.number):
                unsettled.append(planned)
            if planned.number >= self._progress.frontier:
                break
            if seen % _SKIPS_PER_TURN == 0:
                await asyncio.sleep(0)
        self._requests = chain(unsettled, self._requests)
        if self._progress.traffic_began:
            # Each client may also have held one that is past every record.
            self._owed = len(unsettled) + len(self._clients) - 1

    async def send(self, starts_at: float, ends_at: float) -> None:
        """Returns when the time or the plan is up and every request has its record.

        For a run that is taken up again, `starts_at` lies in the past.
        """
        async with asyncio.TaskGroup() as tasks:
            if self._arrivals.clients:
                for index in self._clients:
                    tasks.create_task(self._closed_loop(index, ends_at))
            else:
                await self._open_loop(tasks, starts_at, ends_at)
        if not self.ran_out:
            await self._clock.sleep_until(ends_at)

    @property
    def _clients(self) -> range:
        return range(self._shard.index, self._arrivals.clients or 0, self._shard.count)

    def _is_ours(self, planned: Planned) -> bool:
        return self._shard_of(planned.number if planned.lane is None else planned.lane) == self._shard.index

    def _shard_of(self, turn: int) -> int:
        if clients := self._arrivals.clients:
            turn %= clients  # a shard's share is that of its clients, so that all keep the same pace
        return turn % self._shard.count

    def _route(self, prompt_type: str, number: int) -> int:
        """Another shard may be late, ahead or down, and another replica has a cache of its own."""
        return self._client.replica_of(prompt_type, number) * self._shard.count + self._shard_of(number)

    async def _open_loop(self, tasks: asyncio.TaskGroup, starts_at: float, ends_at: float) -> None:
        clock, resumed_at = self._clock, starts_at + self._done_s
        most_in_flight = math.ceil(self._arrivals.max_in_flight / self._shard.count)
        for seen, planned in enumerate(self._requests):
            if (due_at := starts_at + (planned.offset_s or 0.0)) >= ends_at:
                return
            # The last request leaves before this one is written. A backlog goes first, a few at a time.
            if due_at > clock.now() or seen % _BACKLOG_PER_TURN == 0:
                await asyncio.sleep(0)
            if due_at < resumed_at:  # it was in flight when the run stopped
                while self._in_flight >= most_in_flight:
                    await asyncio.sleep(_SLOT_POLL_S)
                due_at = clock.now()
            if clock.now() > due_at + _TOO_LATE_S:
                self._client.record_unsent(planned.number, due_at)
            else:
                prompt = planned.write()  # while waiting, so that it leaves on time
                if due_at > clock.now():
                    await clock.sleep_until(due_at)
                if self._in_flight >= most_in_flight:
                    self._client.record_unsent(planned.number, due_at)
                else:
                    self._in_flight += 1
                    sending = self._expected.send(planned, prompt, due_at)
                    tasks.create_task(sending).add_done_callback(self._free_slot)
        self.ran_out = True

    def _free_slot(self, _: object) -> None:
        self._in_flight -= 1

    async def _closed_loop(self, index: int, ends_at: float) -> None:
        least_pause_s = 0.0
        for pause_s in pauses_s(self._arrivals.pause_s, self._seed, index):
            due_at = self._clock.now() + least_pause_s
            if self._owed > 0:
                self._owed -= 1
            elif (due_at := max(due_at, self._clock.now() + pause_s)) >= ends_at:
                return
            if pause_s or least_pause_s:  # even a sleep of 0 costs a turn of the loop
                await self._clock.sleep_until(due_at)
            if (planned := next(self._requests, None)) is None:
                self.ran_out = True
                return
            record = await self._expected.send(planned, planned.write(), due_at)
            least_pause_s = _PAUSE_AFTER_FAILURE_S if record.error else 0.0
