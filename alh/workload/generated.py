"""The plan of a YAML workload. Each request is a pure function of the spec, the seed and its number."""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, count, repeat
from pathlib import Path
from random import Random

import msgspec
from msgspec.structs import replace

from alh.workload.conversations import Crowd, Script, Turn, lane_count
from alh.workload.lengths import SHORT_OUTPUT_TOKENS, draw, longest
from alh.workload.plan import Planned, Route, digest, offsets_s
from alh.workload.prompt import Prompt
from alh.workload.spec import Spec
from alh.workload.writer import Writer


class GeneratedPlan:
    def __init__(
        self,
        spec: Spec,
        seed: int,
        tokens_per_word: float = 1.0,
        cache_tokens: int | None = None,
        least_cache_tokens: int | None = None,
    ) -> None:
        """The cache's size, or else the least that it can be, decides which hits are expected, never what is sent."""
        self.spec = spec
        self.seed = seed
        self._cache_tokens = cache_tokens or least_cache_tokens
        self._knows_cache = bool(cache_tokens)
        if spec.prompts:
            self.type_names = [Path(file).stem for file in spec.prompts.files]
        else:
            digits = max(2, len(str(spec.types.count - 1)))
            self.type_names = [f"type-{index:0{digits}}" for index in range(spec.types.count)]
        self.type_shares = spec.types.shares
        self._cumulative_shares = list(accumulate(self.type_shares))
        self._writer = Writer(spec, seed, tokens_per_word, self.type_names)
        self._body, self._keeps_answers = spec.traffic_body, spec.keeps_answers
        # Sentinels and warm-ups go one at a time, so long outputs would hold up the start.
        self._short_output = min(SHORT_OUTPUT_TOKENS, longest(spec.tokens.output))

    def requests(self, route: Route | None = None) -> Iterator[Planned]:
        """No `route` matters: every replica of a type is warmed up, and a conversation keeps to its lane."""
        unsent = {index for index in range(self.spec.types.count) if not self._is_sent_before_traffic(index)}
        offsets = offsets_s(self.spec.arrivals, self.seed)
        crowd = (
            Crowd(self.spec, self._writer.prefix_tokens, self._cache_tokens) if self._cache_tokens else None
        )
        for number, offset_s, (lane, turn) in zip(count(), offsets, self._turns(), strict=False):
            cached_size = None
            if unsent and (index := turn.type_index if turn else self._start(number)[0]) in unsent:
                cached_size = self._shared_size(any_sent=len(unsent) < self.spec.types.count)
                unsent.remove(index)
            if turn is None or lane is None:
                yield Planned(number, offset_s, partial(self.traffic, number, cached_size))
            else:
                is_held = crowd.add(lane, turn) if crowd else None
                yield Planned(number, offset_s, partial(self._turn, turn, number, cached_size, is_held), lane)

    def traffic(self, number: int, cached_size: int | None = None) -> Prompt:
        """Request `number` of a workload without conversations."""
        index, rng = self._start(number)
        document = self._writer.document(index, rng)
        return self._writer.question(
            index,
            document,
            rng,
            prompt_id=number,
            output_tokens=draw(self.spec.tokens.output, rng),
            body=self._body,
            checked=self._keeps_answers,
            cached_size=cached_size,
        )

    def warmups(self) -> Iterator[Prompt]:
        for index in range(self.spec.types.count):
            for attempt in range(self.spec.warmup.sends_per_type):
                yield self.warmup(index, attempt)

    def warmup(self, index: int, attempt: int) -> Prompt:
        """With traffic's fields, which can change the prefix, or be refused."""
        rng = Random(f"{self.seed}/warmup/{index}/{attempt}")
        return self._writer.question(
            index,
            self._writer.document(index, rng),
            rng,
            prompt_id=None,
            output_tokens=self._short_output,
            body=self._body,
            checked=self._keeps_answers,
            cached_size=None if attempt else self._shared_size(any_sent=index > 0),
        )

    def sentinels(self, index: int) -> list[Prompt]:
        return self.questions(index, self.spec.sentinel_count(index))

    def questions(self, index: int, count: int) -> list[Prompt]:
        rng = Random(f"{self.seed}/sentinel/{index}")
        document = self._writer.document(index, rng)
        prompts: dict[str, Prompt] = {}
        for _ in range(10 * count):  # a short document may have fewer questions than are wanted
            if len(prompts) < count:
                prompt = self._writer.question(
                    index, document, rng, prompt_id=len(prompts), output_tokens=self._short_output, body={}
                )
                prompts.setdefault(prompt.tail, prompt)
        return list(prompts.values())

    @property
    def prefix_tokens(self) -> int:
        shared = self.spec.tokens.shared
        return shared + sum(tokens - shared for tokens in self._writer.prefix_tokens)

    @property
    def workload_digest(self) -> str:
        spec, types = self.spec, self.spec.types
        mix = {"count": types.count, "hot": types.hot, "hot_share": types.hot_share or 0.5}
        options = {
            "shares": (types.weights or types.zipf is not None) and self.type_shares,
            "questions": spec.prompts and spec.prompts.questions,
            "conversations": spec.conversations,
            "sampling": msgspec.to_builtins(spec.sampling),
            "extra_body": (spec.extra_body.all or spec.extra_body.traffic) and spec.extra_body.masked(),
        }
        # Only what is in use counts, so that a new option leaves earlier runs comparable.
        in_use = [option for option in options.items() if option[1]]
        return digest(spec.content, spec.api, mix, self._writer.words, self._writer.own_texts, *in_use)

    @property
    def prompts_digest(self) -> str:
        # A prompt's text is included so that a change to the generator is never taken for the same prompts.
        parts = [self.workload_digest, self.seed, next(self.requests()).write().text]
        if conversations := self.spec.conversations:
            parts.append(lane_count(conversations, self.spec.arrivals))
        return digest(*parts)

    def _start(self, number: int) -> tuple[int, Random]:
        rng = Random(f"{self.seed}/traffic/{number}")
        return bisect(self._cumulative_shares, rng.random(), hi=self.spec.types.count - 1), rng

    def _turns(self) -> Iterator[tuple[int | None, Turn | None]]:
        spec = self.spec
        if not spec.conversations:
            return repeat((None, None))
        script = Script(
            spec.conversations, spec, self._writer.prefix_tokens, self._cumulative_shares, self.seed
        )
        return script.turns()

    def _turn(self, turn: Turn, number: int, cached_size: int | None, is_held: bool | None) -> Prompt:
        """`is_held` is whether the cache must still hold the history; None where its size is unknown."""
        prompt = self._writer.turn(
            turn, prompt_id=number, body=self._body, checked=self._keeps_answers, cached_size=cached_size
        )
        if is_held is None:
            return prompt
        if is_held:
            return replace(prompt, expected_hit_share=prompt.cacheable_share)
        # A cache that is not known to be crowded is held to the type's prefix, as without conversations.
        prefix_share = min(prompt.history_shares[-1], prompt.cacheable_share)
        return replace(prompt, expected_hit_share=0.0 if self._knows_cache else prefix_share)

    def _shared_size(self, any_sent: bool) -> int:
        return self._writer.shared_size if any_sent else 0

    def _is_sent_before_traffic(self, index: int) -> bool:
        """Sentinels lack traffic's extra fields, and one such as `cache_salt` makes theirs another prefix."""
        by_sentinels = self.spec.sentinel_count(index) and not self.spec.extra_body.traffic
        return bool(self.spec.warmup.sends_per_type or by_sentinels)
