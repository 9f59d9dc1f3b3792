"""Which turn of which conversation each request is. Only lengths are settled here; no text is written.

A fixed number of lanes take turns, and each holds one conversation after another. So the same number of
requests always lies between two turns, and memory does not grow with the run.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from random import Random

from alh.workload.lengths import draw, longest, mean
from alh.workload.spec import MAX_IN_FLIGHT, Arrivals, Conversations, Spec

_LANES_PER_CLIENT = 4
_TURN_GAP_S = 10.0
_SHARE_OF_CACHE = 0.7  # that is counted on; sentinels, part-filled blocks and reordering take the rest


@dataclass(frozen=True, slots=True)
class Turn:
    conversation: str  # seeds its text
    type_index: int
    lengths: Sequence[tuple[int, int]]  # of each turn so far, this one included: fresh and output tokens
    follows: bool  # the turn before it was sent


def turn_tokens(spec: Spec) -> int:
    """Room for a turn's question, and for what a chat template puts around it."""
    if spec.prompts:
        return 64 + max(map(len, spec.prompts.questions), default=0) // 2
    return 8 if spec.content == "canary" else 64


def lane_count(conversations: Conversations, arrivals: Arrivals) -> int:
    return conversations.concurrent or spaced_lane_count(arrivals)


def spaced_lane_count(arrivals: Arrivals) -> int:
    """Enough that a turn has normally been answered when the next is sent."""
    if arrivals.clients:
        return min(_LANES_PER_CLIENT * arrivals.clients, MAX_IN_FLIGHT)
    return min(math.ceil(_TURN_GAP_S * max(stage.rate for stage in arrivals.cycle)), MAX_IN_FLIGHT)


def spacing_notices(spec: Spec) -> list[str]:
    wanted = spaced_lane_count(spec.arrivals) if spec.conversations else 0
    if not spec.conversations or 2 * (lanes := lane_count(spec.conversations, spec.arrivals)) >= wanted:
        return []
    return [
        f"With {lanes:,} conversations at this load, a turn may be sent before the last one is cached, which "
        f"lowers the hit rate. Raise `conversations.concurrent` to about {wanted:,}, or leave it out."
    ]


def crowding_notices(spec: Spec, cache_tokens: int | None) -> list[str]:
    if not (spec.conversations and cache_tokens):
        return []
    lanes, tokens = lane_count(spec.conversations, spec.arrivals), spec.tokens
    growth = mean(tokens.fresh) + mean(tokens.output) + turn_tokens(spec)
    halfway = min(growth * (mean(spec.conversations.turns) + 1) / 2, spec.conversations.max_tokens)
    needed = lanes * halfway + min(lanes, spec.types.count) * mean(tokens.hot_type)
    if needed < _SHARE_OF_CACHE * cache_tokens:
        return []
    return [
        f"The {lanes:,} open conversations take about {needed / cache_tokens:.0%} of the cache. While they take "
        f"over {_SHARE_OF_CACHE:.0%}, a missed history is not held against the server; lower the load to test it."
    ]


class Crowd:
    """The last turn of every lane: exactly what a cache is sent between two turns of one conversation."""

    def __init__(self, spec: Spec, prefix_tokens: Sequence[int], cache_tokens: int) -> None:
        self._turn_tokens = turn_tokens(spec)
        self._prefix_tokens = prefix_tokens
        self._room = _SHARE_OF_CACHE * cache_tokens
        self._lanes: dict[int, tuple[int, int]] = {}  # the type, and the tokens after its prefix
        self._lanes_of_type: Counter[int] = Counter()

    def add(self, lane: int, turn: Turn) -> bool:
        """Whether a healthy cache must still hold the turn's history."""
        is_held = turn.follows and self._room >= 0
        if lane in self._lanes:
            self._count(*self._lanes[lane], -1)
        self._lanes[lane] = (
            turn.type_index,
            sum(map(sum, turn.lengths)) + len(turn.lengths) * self._turn_tokens,
        )
        self._count(*self._lanes[lane], 1)
        return is_held and self._room >= 0

    def _count(self, index: int, tokens: int, change: int) -> None:
        was_open = self._lanes_of_type[index] > 0
        self._lanes_of_type[index] += change
        opened = (self._lanes_of_type[index] > 0) - was_open
        self._room -= change * tokens + opened * self._prefix_tokens[index]


@dataclass(frozen=True)
class Script:
    conversations: Conversations
    spec: Spec
    prefix_tokens: Sequence[int]  # of each type
    cumulative_shares: Sequence[float]
    seed: int

    def turns(self) -> Iterator[tuple[int, Turn]]:
        """Endless, each with its lane."""
        lanes = lane_count(self.conversations, self.spec.arrivals)
        for lane, turns in cycle((lane, self._lane(lane)) for lane in range(lanes)):
            yield lane, next(turns)

    def _lane(self, lane: int) -> Iterator[Turn]:
        """Opens in mid-conversation, so that the mix of turns is the same in the first minute as in the last.

        Taking a uniform place among the most turns there can be, and passing over conversations that end
        before it, finds each conversation in proportion to its length, as a visit at a random time would.
        """
        started = False
        for number in count():
            name = f"{self.seed}/conversation/{lane}/{number}"
            rng = Random(name)
            [index] = rng.choices(range(len(self.prefix_tokens)), cum_weights=self.cumulative_shares)
            first = 0 if started else rng.randrange(longest(self.conversations.turns))
            if first >= (turns := draw(self.conversations.turns, rng)):
                continue
            lengths = tuple(islice(self._lengths(rng, self.prefix_tokens[index]), turns))
            del rng  # its state is 2.5 KB, in every lane
            for turn in range(first, len(lengths)):
                yield Turn(name, index, lengths[: turn + 1], follows=turn > first)
                started = True

    def _lengths(self, rng: Random, total: int) -> Iterator[tuple[int, int]]:
        tokens, overhead = self.spec.tokens, turn_tokens(self.spec)
        for turn in count():
            fresh, output = draw(tokens.fresh, rng), draw(tokens.output, rng)
            total += fresh + output + overhead
            if turn and total > self.conversations.max_tokens:
                return
            yield fresh, output
