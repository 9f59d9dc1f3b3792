"""A log's own figures, for a note beside the verdict."""

from dataclasses import dataclass, field
from itertools import zip_longest

from alh.logs.vllm_log.messages import Drafts, Message, Stats

_LISTED = 6  # intervals


@dataclass
class Figures:
    intervals: int = 0
    steps: float = 0.0
    accepted: float = 0.0
    by_position: list[float] = field(default_factory=list)  # steps that accepted each
    lengths: list[float] = field(default_factory=list)  # of the first intervals, and of the last
    has_more_lengths: bool = False
    hit_rate: float | None = None
    most_waiting: float = 0.0

    def add(self, message: Message) -> None:
        if isinstance(message, Stats):
            self.intervals += 1
            self.hit_rate = self.hit_rate if message.hit_rate is None else message.hit_rate
            self.most_waiting = max(self.most_waiting, message.waiting)
        elif isinstance(message, Drafts) and message.steps:
            self.steps, self.accepted = self.steps + message.steps, self.accepted + message.accepted
            pairs = zip_longest(self.by_position, message.by_position, fillvalue=0.0)
            self.by_position = [steps + rate * message.steps for steps, rate in pairs]
            self.lengths.append(1 + message.accepted / message.steps)
            if len(self.lengths) > _LISTED:
                del self.lengths[_LISTED // 2]
                self.has_more_lengths = True

    def __str__(self) -> str:
        sentences = []
        if self.intervals:
            sentences.append(
                f"vLLM logged {self.intervals:,} intervals, with at most {self.most_waiting:,.0f} requests waiting."
            )
        if self.steps:
            lengths = [f"{length:.2f}" for length in self.lengths]
            if self.has_more_lengths:
                lengths.insert(_LISTED // 2, "...")
            positions = ", ".join(f"{steps / self.steps:.3f}" for steps in self.by_position)
            sentences.append(
                f"Acceptance length is {1 + self.accepted / self.steps:.2f} pooled ({', '.join(lengths)}), "
                f"and acceptance by position {positions}."
            )
        if self.hit_rate is not None:
            sentences.append(f"The hit rate ended at {self.hit_rate:.1%}, over at most 1,000 requests.")
        return " ".join(sentences)
