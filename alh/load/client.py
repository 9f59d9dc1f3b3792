"""Sends the plan's prompts and turns each answer into a record."""

import asyncio
import math
import random
import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from alh.load.answer_text import figures_of
from alh.load.counts import ChunkEstimator, server_counts
from alh.load.endings import Endings
from alh.model.chunk_gaps import pack_gaps
from alh.model.counters import LastScrapes, restarted_between, rises
from alh.model.records import Event, EventKind, Record, RequestRecord, Role, Scrape, Way
from alh.server.completion import Completion
from alh.server.dialects.dialect import Counts
from alh.server.endpoint import Endpoint
from alh.server.request import EncodedPrefixes, Request
from alh.server.transport import Response, Transport
from alh.workload.prompt import Prompt

Sink = Callable[[Record], None]
Placement = Mapping[str, tuple[int, ...]]  # from a type's name to its replicas; the first takes its sentinels
_COMPARED = (Role.SENTINEL, Role.TWIN, Role.KNOWN_ANSWER)  # with another answer to the same prompt
_LOST_TWINS = (
    "reported a hit under a new cache_salt, as a decode node, LMCache and a gateway that drops the field do. "
    "So its twins are discarded, and an alert cannot say whether the cache is to blame."
)
_LATEST_EARLY_CANCEL_S = 0.03


class Client:
    """With several `replicas`, `transport` is the first, and takes what belongs to none of the plan's types."""

    def __init__(
        self,
        transport: Transport,
        sink: Sink,
        *,
        model: str,
        api: str,
        timeout_s: float,
        estimator: ChunkEstimator | None,
        reports_cached_tokens: bool,
        caching: bool,
        speculating: bool = False,
        gives_logprobs: bool = False,
        hits_new_prompts: bool = False,
        body: Mapping[str, object] | None = None,
        endings: Endings | None = None,
        replicas: Sequence[Transport] = (),
        workers: Sequence[Endpoint] = (),
        type_shares: Mapping[str, float] | None = None,
    ) -> None:
        self.transport = transport
        self.replicas = replicas or (transport,)
        self.workers = workers or [replica.endpoint for replica in self.replicas]  # whose metrics are read
        self.unread_workers: set[str] = set()
        self.prefills = Prefills()
        self.clock = transport.clock
        self.estimator = estimator
        self.computed_tokens: Counter[Role] = Counter()  # prompt tokens that missed the cache, and output
        self.answers_of_type: Counter[str] = Counter()  # that left the type's prefix in a cache
        self.answered_traffic = 0
        self.engine_started_at: float | None = None
        self._sink = sink
        self._model = model
        self._api = api
        self._timeout_s = timeout_s
        self._reports_cached_tokens = reports_cached_tokens
        self._caching = caching
        self._speculating = speculating
        self._gives_logprobs = gives_logprobs
        self._hits_new_prompts = hits_new_prompts  # then its cached tokens are no hits
        self._has_lost_twins = False
        self._body = body or {}
        self._endings = endings
        self._placement = place_types(type_shares, len(self.replicas)) if type_shares else {}
        # A watch sends no traffic, and must not keep prefixes for each of its replicas.
        self._prefixes, self._no_prefixes = EncodedPrefixes(), EncodedPrefixes(limit_bytes=0)
        self._twin_salt: str | None = None  # the latest; a twin's later questions hit by design
        self._ids = count(secrets.randbits(63))

    @property
    def in_flight(self) -> int:
        return sum(replica.in_flight for replica in self.replicas)

    @property
    def most_silent(self) -> Transport:
        """The replica that speaks for all, so that the others' tokens cannot hide its silence."""
        return max(self.replicas, key=lambda replica: replica.silent_s)

    @property
    def silent_s(self) -> float:
        return self.most_silent.silent_s

    @property
    def silent_source(self) -> str:
        return self._name(self.most_silent)

    async def send(
        self,
        prompt: Prompt,
        role: Role,
        *,
        due_at: float | None = None,
        sweep: int | None = None,
        cache_salt: str | None = None,
        rank: int | None = None,
        lane: int | None = None,
        way: Way | None = None,
    ) -> RequestRecord:
        """The record also goes to the sink, unless it never left this machine: then it is stored as unsent."""
        request = self._request(prompt, role, cache_salt, rank)
        homes = self._placement.get(prompt.prompt_type, (0,))
        if len(homes) == 1 or role not in (Role.TRAFFIC, Role.WARMUP):
            return await self._send_to(homes[0], request, role, due_at, sweep, way)
        if role is Role.TRAFFIC:
            home = self.replica_of(prompt.prompt_type, prompt.prompt_id or 0, lane)
            return await self._send_to(home, request, role, due_at, sweep)
        records = await asyncio.gather(*(self._send_to(at, request, role, due_at, sweep) for at in homes))
        return max(records, key=lambda record: record.error is not None)

    async def cancel(self, prompt: Prompt, *, mid_stream: bool, rank: int | None = None) -> None:
        """Sends it and hangs up: at its first token, or else just after the server has taken it."""
        request = self._request(prompt, Role.CANCELLED, None, rank)
        request.cancel_after_s = self._timeout_s if mid_stream else random.uniform(0, _LATEST_EARLY_CANCEL_S)
        home = random.choice(self._placement.get(prompt.prompt_type, (0,)))
        response = await self.replicas[home].send(request, self._timeout_s)
        self._sink(
            RequestRecord(
                timestamp=response.sent_at,
                role=Role.CANCELLED,
                prompt_type=prompt.prompt_type,
                latency_s=response.ended_at - response.sent_at,
                error=response.error,
            )
        )

    def replica_of(self, prompt_type: str, number: int, lane: int | None = None) -> int:
        """Of a request of the traffic. A conversation stays where its history is cached."""
        homes = self._placement.get(prompt_type, (0,))
        # Hashed, since a shard's numbers all leave the same remainder.
        return homes[(zlib.crc32(b"%d" % number) if lane is None else lane) % len(homes)]

    def record_unsent(self, number: int | None, due_at: float | None) -> None:
        now = self.clock.now()
        self._sink(RequestRecord(timestamp=now, due_at=due_at, role=Role.UNSENT, prompt_id=number))

    def _request(self, prompt: Prompt, role: Role, cache_salt: str | None, rank: int | None) -> Request:
        return Request(
            self._model,
            prompt.api or self._api,
            prompt,
            usage_per_chunk=self.estimator is not None,
            asks_logprobs=self._gives_logprobs and role in _COMPARED,
            cache_salt=cache_salt,
            rank=rank,
            # The plugin's request log reads the role and the type from this.
            request_id=f"alh.{role}.{prompt.prompt_type.encode().hex()}.{next(self._ids):016x}",
            fields=self._body,
            prefixes=self._prefixes if role in (Role.TRAFFIC, Role.CANCELLED) else self._no_prefixes,
        )

    async def _send_to(
        self,
        index: int,
        request: Request,
        role: Role,
        due_at: float | None,
        sweep: int | None,
        way: Way | None = None,
    ) -> RequestRecord:
        replica, prompt = self.replicas[index], request.prompt
        response = await replica.send(request, self._timeout_s)
        if self._endings and response.error is None:
            response.error = self._endings.problem(request, response.completion)
        if role is Role.TWIN and response.error is None and request.cache_salt != self._twin_salt:
            self._twin_salt = request.cache_salt
            if _mostly_hit(response.completion):  # it would seem to clear a damaged cache of the blame
                response.error = "a new cache_salt still hit, so the server ignores it"
                self._note_lost_twins(replica, response.ended_at)
        if response.error is None:
            outcome = self._answer(prompt, response) | figures_of(request, response.completion)
            self.answers_of_type[prompt.prompt_type] += request.cache_salt is None
            self.answered_traffic += role is Role.TRAFFIC
        else:
            name = self._name(replica)
            outcome = {"error": f"{response.error} (at {name})" if name else response.error}
        record = RequestRecord(
            timestamp=response.sent_at,
            due_at=due_at,
            role=role,
            prompt_type=prompt.prompt_type,
            prompt_id=prompt.prompt_id,
            sweep=sweep,
            way=way and way.value,
            latency_s=response.ended_at - response.sent_at,
            engine_started_at=self.engine_started_at,
            **outcome,
        )
        if response.unsent:
            if role is Role.TRAFFIC:
                self.record_unsent(prompt.prompt_id, due_at)
            return record
        self.computed_tokens[role] += computed_tokens(record)
        # Nothing is awaited after `ended_at`, so records reach the sink in the order of their `observed_at`.
        self._sink(record)
        return record

    def _note_lost_twins(self, replica: Transport, at: float) -> None:
        if not self._has_lost_twins:
            self._has_lost_twins = True
            message = f"{replica.endpoint.name} {_LOST_TWINS}"
            self._sink(Event(observed_at=at, kind=EventKind.NOTICE, message=message))

    def _name(self, replica: Transport) -> str:
        return replica.endpoint.name if len(self.replicas) > 1 else ""

    def _answer(self, prompt: Prompt, response: Response) -> dict[str, Any]:
        completion = response.completion
        self._speculating |= (completion.tokens_per_step or 0) > 1
        counts = server_counts(completion, self._speculating) or (
            self.estimator.estimate(completion) if self.estimator else Counts()
        )
        # Older releases send null for a miss, which means zero only on a server that is known to report hits.
        self._reports_cached_tokens |= completion.cached_tokens is not None
        has_hits = self._reports_cached_tokens and not self._hits_new_prompts
        prompt_tokens, first_at = completion.prompt_tokens, response.first_token_at

        def tokens(share: float | None) -> int | None:
            if prompt_tokens is None or share is None:
                return None
            return round(prompt_tokens * share) if self._caching else 0  # it was switched off on purpose

        return {
            "prompt_tokens": prompt_tokens,
            "cached_tokens": (completion.cached_tokens or 0) if has_hits else None,
            "cacheable_tokens": tokens(prompt.cacheable_share),
            "expected_hit_tokens": tokens(prompt.expected_hit_share),
            "output_tokens": completion.output_tokens,
            "spec_steps": counts.steps,
            "accepted_tokens": counts.accepted,
            "counts_estimated": counts.estimated,
            "acceptance_histogram": counts.histogram,
            "ttft_s": None if first_at is None else first_at - response.sent_at,
            "chunk_gaps": pack_gaps(response.chunks_at),
        }


def _mostly_hit(completion: Completion) -> bool:
    return 2 * (completion.cached_tokens or 0) > (completion.prompt_tokens or math.inf)


def new_salt() -> str:
    # Unseeded: a salt that an earlier run used on this server would not be fresh.
    return secrets.token_hex(16)


def computed_tokens(record: RequestRecord) -> int:
    """What the request cost the server. Where hits are not reported, the cache is taken to have worked."""
    cached = record.cacheable_tokens if record.cached_tokens is None else record.cached_tokens
    return (record.prompt_tokens or 0) - (cached or 0) + (record.output_tokens or 0)


class Prefills:
    """A long prefill gives no token, and vLLM counts its prompt only at the end. It shows as KV usage that rises."""

    def __init__(self) -> None:
        self.seen_at = -math.inf  # when one last made progress
        self._last = LastScrapes()

    def add(self, scrape: Scrape) -> None:
        if scrape.kv_cache_usage is None:
            return
        last = self._last.swap(scrape)
        # With tokens counted, the rise is other clients' work, which says nothing of alh's requests.
        is_other_work = rises(last, scrape).get("output_tokens") or restarted_between(last, scrape)
        if scrape.kv_cache_usage > (last.kv_cache_usage or 0) and not is_other_work:
            self.seen_at = scrape.observed_at


def place_types(shares: Mapping[str, float], replicas: int) -> Placement:
    """Which replica takes which prompt type. Each has a cache of its own, so a type stays where it is cached.

    Heaviest first, each to the replica with the least so far (Graham's rule).

    A type has several replicas only when there are too few types for every replica to get load.
    """
    loads = [0.0] * replicas
    placement: dict[str, tuple[int, ...]] = {}
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        placement[name] = (lightest,)
        loads[lightest] += shares[name]
    for idle in (replica for replica, load in enumerate(loads) if not load):
        busiest = max(placement, key=lambda name: shares[name] / len(placement[name]))
        placement[busiest] += (idle,)
    return placement
