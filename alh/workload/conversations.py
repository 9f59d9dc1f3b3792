"""Which turn of which conversation each request is. Only lengths are settled here; no text is written.

A fixed number of lanes take turns, and each holds one conversation after another. So the same number of
requests always lies between two turns, and memory does not grow with the run.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from random import Random

from alh.workload.lengths import draw, longest
from alh.workload.spec import MAX_IN_FLIGHT, Arrivals, Conversations, Spec

_LANES_PER_CLIENT = 4
_TURN_GAP_S = 10.0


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
