"""The plan that replays a trace. It reads a row for each request, and remembers a bounded number of blocks."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import count

from msgspec.structs import replace

from alh.errors import UsageError
from alh.model.verdict import Signal
from alh.workload.plan import Planned, Route, digest, offsets_s
from alh.workload.prompt import Prompt
from alh.workload.spec import Spec, Types, Warmup
from alh.workload.traces.outlines import OutlineWriter
from alh.workload.traces.prefixes import HeldBlocks, SeenBlocks, chain_of
from alh.workload.traces.real_prompts import RealWriter
from alh.workload.traces.room import FittedRow, Room
from alh.workload.traces.sample import TraceSample
from alh.workload.traces.source import Trace

_UNTIMED_CLIENTS = 8
_SETTLE_S = 1.0
_SMALLEST_CACHE_TOKENS = 32_768
_UNKNOWN_BLOCK_TOKENS = 128
_LOST_BLOCKS = 2  # a hit is whole blocks, and EAGLE drops the last
# A trace comes in bursts of requests that differ a thousandfold in cost, and the queue that those leave lasts.
_FOLLOW_QUEUE = (Signal.TIME_TO_FIRST_TOKEN, Signal.PREEMPTIONS)
_GROSS_SLOWDOWN = 2.0  # of a decode step, which a burst slows far less


class TracePlan:
    def __init__(self, spec: Spec, seed: int, room: Room) -> None:
        assert spec.trace
        self.seed = seed
        self._room = room
        self._settings = settings = spec.trace
        self._source = Trace(settings)
        self._sample = sample = TraceSample(self._source.requests(), settings.max_types)
        self._writer = (
            RealWriter(spec, settings.max_tokens, room, sample)
            if sample.is_real
            else OutlineWriter(spec, seed, room, sample)
        )
        self.type_names = [name for name in sample.members if self._writer.sentinels(name, 1)]
        if not self.type_names:
            raise UsageError(
                f"no prompt at the start of {settings.path} fits the model's context of {room.context_tokens:,} "
                "tokens; raise the server's --max-model-len"
            )
        self.type_shares = [len(sample.members[name]) / len(sample.rows) for name in self.type_names]
        self.spec = self._completed(spec)
        self.notices = [*self._source.reading.notes, *self._writer.notices]
        if settings.speed != 1 and self.spec.arrivals.is_paced:
            self.notices.append("`trace.speed` has no effect, since the trace's own times are not used.")
        if not settings.judge_latency:
            self.notices.append(
                "Latency and preemptions only warn on a trace, unless `trace.judge_latency` is set."
            )

    def requests(self, route: Route | None = None) -> Iterator[Planned]:
        arrivals = self.spec.arrivals
        paced = offsets_s(arrivals, self.seed) if arrivals.is_paced else None
        seen = SeenBlocks()
        if not self.spec.extra_body.traffic:  # a field such as `cache_salt` gives traffic other prefixes
            for index in range(len(self.type_names)):
                for fitted in self._fitted_sentinels(index):
                    seen.add(fitted.chain.keys)
        cache_tokens = self._room.cache_tokens or self._room.context_tokens or _SMALLEST_CACHE_TOKENS
        held = HeldBlocks(cache_tokens, settle=arrivals.clients or _SETTLE_S)
        lost_tokens = _LOST_BLOCKS * (self._room.block_tokens or _UNKNOWN_BLOCK_TOKENS)
        for number, (name, fitted, own_offset_s) in enumerate(self._fitted_rows()):
            offset_s = next(paced) if paced else own_offset_s
            chain = fitted.chain
            cacheable = chain.length(seen.add(chain.keys))
            routed = chain.apart(route(name, number)) if route else chain
            due = chain.length(held.add(routed, fitted.max_tokens, number if offset_s is None else offset_s))
            expected = max(0, min(due, cacheable) - lost_tokens)
            write = partial(_write, fitted, number, cacheable, expected)
            yield Planned(number, offset_s, write, chain=routed, lost_tokens=lost_tokens)

    def warmups(self) -> Iterator[Prompt]:
        for index in range(len(self.type_names)):
            if self._fitted_sentinels(index):
                for attempt, prompt in enumerate(self.questions(index, self.spec.warmup.sends_per_type)):
                    share = prompt.cacheable_share if attempt else 0.0
                    yield replace(prompt, prompt_id=None, cacheable_share=share, body=self.spec.traffic_body)

    def sentinels(self, index: int) -> list[Prompt]:
        return _numbered(self._fitted_sentinels(index))

    def questions(self, index: int, count: int) -> list[Prompt]:
        return _numbered(self._writer.sentinels(self.type_names[index], count))

    @property
    def prefix_tokens(self) -> int:
        return sum(self._writer.sentinels(name, 1)[0].chain.size for name in self.type_names)

    @cached_property
    def workload_digest(self) -> str:
        settings, spec = self._settings, self.spec
        return digest(
            self._source.digest(),
            (settings.block_tokens, settings.max_tokens, self.type_names, round(self._writer.scale, 2)),
            (spec.content, spec.api, spec.sampling, spec.extra_body.masked()),
            *["converted"] * self._source.converts(row for row, _ in self._sample.rows),
        )

    @property
    def prompts_digest(self) -> str:
        # A real prompt's place in the plan depends on which others fit; a written one's text, on the seed.
        fit = self._room.tokens_per_word, self._writer.scale, self._writer.notices
        if self._sample.is_real:
            return digest(self.workload_digest, fit)
        return digest(self.workload_digest, fit, self.seed, next(self._fitted_rows())[1].write().text)

    def _completed(self, spec: Spec) -> Spec:
        """With what only the trace can tell."""
        types = Types(count=len(self.type_names), hot=min(spec.types.hot, len(self.type_names)))
        arrivals, policy = spec.arrivals, spec.policy
        if not (arrivals.is_paced or self._sample.has_times):
            arrivals = replace(arrivals, clients=_UNTIMED_CLIENTS)
        if not self._settings.judge_latency:
            slowdown = max(policy.minimum_effect.time_per_output_token, _GROSS_SLOWDOWN)
            policy = replace(
                policy,
                warn_only=tuple(dict.fromkeys(policy.warn_only + _FOLLOW_QUEUE)),
                minimum_effect=replace(policy.minimum_effect, time_per_output_token=slowdown),
            )
        if self._sample.is_real and policy.sentinels_only is None:
            # A file has its prompts in no random order, and a single one may draft three times as well as the rest.
            policy = replace(policy, sentinels_only=True)
        # A warm-up that is refused ends the run, which one odd real prompt must not do.
        warmup = Warmup(sends_per_type=0) if self._sample.is_real else spec.warmup
        return replace(spec, types=types, arrivals=arrivals, policy=policy, warmup=warmup)

    def _fitted_sentinels(self, index: int) -> list[FittedRow]:
        return self._writer.sentinels(self.type_names[index], self.spec.sentinel_count(index))

    def _fitted_rows(self) -> Iterator[tuple[str, FittedRow, float]]:
        """Each with its type and its time in the trace. A pass starts one mean gap after the one before it ends."""
        start_s = 0.0
        for pass_number in count() if self._settings.loop else [0]:
            first_s, elapsed_s, number = None, 0.0, 0
            for number, row in enumerate(self._source.requests()):
                if row.time_s is not None:
                    first_s = row.time_s if first_s is None else first_s
                    elapsed_s = row.time_s - first_s
                chain = chain_of(row)
                name = self._sample.type_of(row, chain)
                if fitted := self._writer.fit(row, chain, name, number, pass_number):
                    yield name, fitted, (start_s + elapsed_s) / self._settings.speed
            start_s += elapsed_s * (number + 1) / max(number, 1)


def _write(fitted: FittedRow, number: int, cacheable_tokens: int, expected_tokens: int) -> Prompt:
    return replace(
        fitted.write(),
        prompt_id=number,
        cacheable_share=cacheable_tokens / fitted.chain.size,
        expected_hit_share=expected_tokens / fitted.chain.size,
    )


def _numbered(fitted_rows: list[FittedRow]) -> list[Prompt]:
    return [replace(fitted.write(), prompt_id=number) for number, fitted in enumerate(fitted_rows)]
