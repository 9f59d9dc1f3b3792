"""Where a request's verify steps come from: the server's own counts, or else the stream's chunks.

vLLM before 0.29 sends one chunk for each step, so chunks can stand in for steps. That goes badly wrong when
chunks merge or when steps have no draft, so the estimate is checked against the server's counters all along.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from alh.model.counters import decoded_tokens, restarted_between, rises, summed
from alh.model.records import Scrape
from alh.server.completion import Completion
from alh.server.dialects.dialect import Counts

_WINDOW_REQUESTS = 40
_TOLERANCE = 0.05  # of tokens per step
_STRANGERS_TOLERANCE = 0.2  # of output tokens; past it, the counters also hold other clients' traffic
_STRIKES = 2  # one bad window may be a single hiccup of the API process


def server_counts(completion: Completion, speculating: bool) -> Counts | None:
    if completion.speculation:
        return completion.speculation
    tokens, average = completion.output_tokens, completion.tokens_per_step
    if not (speculating and tokens and average and average >= 1):
        return None
    steps = max(round(tokens / average), 1)
    return Counts(steps, tokens - steps)


@dataclass(slots=True)
class _Tally:
    requests: float = 0
    steps: float = 0
    tokens: float = 0  # after each request's first, which comes from the prefill


class ChunkEstimator:
    def __init__(self, draft_tokens: int | None, by_text: bool = False) -> None:
        """`by_text` is for a front that keeps the chunks and drops their usage."""
        self._by_text = by_text
        self._longest_step = draft_tokens + 1 if draft_tokens else None
        self._ours = _Tally()
        self._window_start: Scrape | None = None
        self._strikes = 0
        self.confirmed = False  # whether the counters have ever agreed

    @property
    def unusable(self) -> bool:
        return self._strikes >= _STRIKES

    def estimate(self, completion: Completion) -> Counts:
        if self._by_text and not self.unusable:
            return self._estimate_by_text(completion)
        if self.unusable or not completion.chunk_tokens:
            return Counts()
        first, *steps = completion.chunk_tokens
        self._ours.requests += 1
        self._ours.steps += len(steps)
        self._ours.tokens += first - 1 + sum(steps)
        if first > 1 or (self._longest_step and max(steps, default=0) > self._longest_step):
            return Counts()  # chunks merged
        histogram = tuple(steps.count(size) for size in range(1, (self._longest_step or 0) + 1))
        return Counts(len(steps), sum(steps) - len(steps), histogram or None, estimated=True)

    def _estimate_by_text(self, completion: Completion) -> Counts:
        steps, tokens = completion.chunks - 1, (completion.output_tokens or 0) - 1
        if not 0 < steps <= tokens:
            return Counts()
        self._ours.requests += 1
        self._ours.steps += steps
        self._ours.tokens += tokens
        return Counts(steps, tokens - steps, estimated=True)

    def check(self, scrapes: Sequence[Scrape], in_flight: int) -> str | None:
        """Compare with one reading of every engine. Returns the reason, once, if the estimate is unusable."""
        total = summed(scrapes)
        # Requests in flight are in the counters but not yet in our tally, so the window must dwarf them.
        enough = self._ours.requests >= max(_WINDOW_REQUESTS, 25 * in_flight)
        is_known = None not in (total.spec_steps, total.output_tokens, total.finished_requests)
        if not is_known or self.unusable or (self._window_start and not enough):
            return None
        ours, start = self._ours, self._window_start
        self._ours, self._window_start = _Tally(), total
        if start is None or not ours.tokens or restarted_between(start, total):
            return None
        risen = rises(start, total)
        drafts, tokens = risen["spec_steps"], decoded_tokens(risen)
        if abs(tokens / ours.tokens - 1) > _STRANGERS_TOLERANCE:
            return None
        expected_steps = drafts * ours.tokens / tokens
        if abs(ours.steps - expected_steps) <= _TOLERANCE * expected_steps:
            self._strikes, self.confirmed = 0, True
            return None
        # A token of another client's, or of ours on a worker that is not read, took at most one step.
        strangers = tokens - ours.tokens
        fewest, most = drafts - max(strangers, 0), drafts - min(strangers, 0)
        if fewest * (1 - _TOLERANCE) <= ours.steps <= most * (1 + _TOLERANCE):
            return None
        self._strikes += 1
        if not self.unusable:
            return None
        return (
            f"Acceptance length cannot be estimated on this server: the stream showed {ours.steps:,.0f} steps "
            f"where its counters show {expected_steps:,.0f}. Chunks are merging, or some steps have no draft."
        )
