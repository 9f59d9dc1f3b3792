"""Turns a tick's requests into weighted observations of each measure, grouped so that like meets like."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from alh.analysis.windows.table import MAX_KEYS, Ints
from alh.analysis.windows.ticks import Span, Tick
from alh.model.batch import Bools, Floats, Requests
from alh.model.records import ALL_TRAFFIC
from alh.model.verdict import Signal

Key = tuple[str, int]  # a type, and a stratum of its requests that has a level of its own

MOMENTS = 6  # count, and the sums of w, wy, w², w²y and w²y²
SIZES = 4  # how many observations have a known size, and the sums of the logs of `Span.sizes`
# Of each type. On hybrid models a prefix first hits on its third request, and a cache that is too small
# only starts to miss a type a few of its requests after the warm-up.
_COLD_REQUESTS = 5
_EARLY_REQUESTS = 10  # give a type's length before it grew
_USUALLY_DRAFTS = 0.95  # n-gram drafting stays far below
_SIZE_CLASSES = 31  # at one for each doubling
_LONG_ANSWER_TOKENS = 100  # past this, an answer says more about its own prompt and no more about the server


@dataclass(frozen=True)
class Sample:
    keys: list[Key]
    moments: Floats  # MOMENTS rows, a column for each key
    sizes: Floats | None = None  # SIZES rows, where each observation is a request

    @classmethod
    def of(cls, keys: list[Key], codes: Ints, values: Floats, weights: Floats) -> Sample:
        weighted = weights * values
        terms = (None, weights, weighted, weights**2, weights * weighted, weighted**2)
        return cls(keys, np.array([np.bincount(codes, term, len(keys)) for term in terms], dtype=np.float64))

    def with_sizes(self, span: Span) -> Floats:
        """Both kinds of row. Readings of a blend take the size of the span's mean request."""
        if self.sizes is not None:
            return np.vstack([self.moments, self.sizes])
        tokens = span.sizes.tolist()
        sizes = np.array([any(tokens), *(math.log(max(count, 1)) for count in tokens)])
        return np.concatenate((self.moments, sizes[:, None] * self.moments[0]))

    @classmethod
    def untyped(cls, readings: list[tuple[float, float]]) -> Sample:
        """From pairs of a value and its weight. As `of`, but quicker for the one or two of a fleet's each scrape."""
        terms = [(1.0, w, w * y, w * w, w * (w * y), (w * y) * (w * y)) for y, w in readings]
        return cls([(ALL_TRAFFIC, 0)], np.array(terms).sum(axis=0)[:, None])


class Sampler:
    def __init__(self) -> None:
        self._since_reset: dict[str, int] = {}
        self._early_prompts: dict[str, tuple[int, float]] = {}  # their number, and their tokens
        self._counted = self._drafted = 0
        self._always_drafts = False

    def forget_cache(self) -> None:
        self._since_reset = {}

    def samples(self, tick: Tick) -> dict[Signal, Sample]:
        with np.errstate(all="ignore"):  # what is not finite is dropped
            samples = {
                Signal.ACCEPTANCE_LENGTH: self._acceptance(tick),
                Signal.CACHE_HIT_RATE: self._hits(tick),
                Signal.TIME_TO_FIRST_TOKEN: _first_token(tick),
                Signal.TIME_PER_OUTPUT_TOKEN: _step_time(tick),
            }
        return {signal: sample for signal, sample in samples.items() if sample}

    def _acceptance(self, tick: Tick) -> Sample | None:
        r = tick.requests
        steps = r.spec_steps
        undrafted = tick.ok & (steps == 0) & (r.output_tokens > 2)
        if self._always_drafts:
            # On a server that drafted for every request, one without drafts ran at one token a step.
            steps = np.where(undrafted, r.output_tokens - 1, steps)
        elif self._counted < 1000:
            drafted = int((steps > 0).sum())
            self._drafted += drafted
            self._counted += drafted + int(undrafted.sum())
            self._always_drafts = self._drafted >= max(100, _USUALLY_DRAFTS * self._counted)
        usable = tick.ok & (r.accepted_tokens >= 0)
        strata = _lengths_if_untyped(tick)
        if (replayed := r.expected_hit_tokens >= 0).any():
            # A type of a trace or of conversations has prompts and answers of all lengths, and their mix moves.
            lengths = _SIZE_CLASSES * _size_class(r.prompt_tokens, 1) + _size_class(r.output_tokens, 1)
            strata = np.where(replayed, lengths, strata)
        weights = steps / (1 + (steps + r.accepted_tokens) / _LONG_ANSWER_TOKENS)
        return sample_of(tick, usable, 1 + r.accepted_tokens / steps, weights, strata)

    def _hits(self, tick: Tick) -> Sample | None:
        r = tick.requests
        known = r.cacheable_tokens >= 0
        possible = r.cacheable_tokens
        if not known.all():
            # A type's fresh part may grow with nothing wrong, so growth past its early length does not count.
            possible = np.where(known, possible, np.minimum(r.prompt_tokens, self._early_lengths(tick)))
        # Whatever its length, a request that is expected to hit should.
        strata = 2 * np.where(r.expected_hit_tokens >= 0, 0, _lengths_if_untyped(tick)) + known
        share = np.clip(r.cached_tokens / possible, 0, 1)
        return sample_of(tick, tick.ok & self._warm(tick), share, possible, strata)

    def _early_lengths(self, tick: Tick) -> Floats:
        lengths = np.full(len(tick.names), np.inf)
        for code, name in enumerate(tick.names):
            count, tokens = self._early_prompts.get(name, (0, 0.0))
            if count < _EARLY_REQUESTS and (count or len(self._early_prompts) < MAX_KEYS):
                prompts = tick.requests.prompt_tokens[tick.codes == code]
                prompts = prompts[prompts > 0]
                count, tokens = self._early_prompts[name] = count + len(prompts), tokens + prompts.sum()
            if count and name != ALL_TRAFFIC:
                lengths[code] = tokens / count
        return lengths[tick.codes]

    def _warm(self, tick: Tick) -> Bools:
        """Leaves out each type's first requests to an empty cache."""
        warm = np.ones(len(tick.codes), dtype=bool)
        for code, name in enumerate(tick.names):
            seen = self._since_reset.get(name, 0)
            if seen < _COLD_REQUESTS and (seen or len(self._since_reset) < MAX_KEYS):
                first = np.flatnonzero(tick.ok & (tick.codes == code))[: _COLD_REQUESTS - seen]
                warm[first] = False
                self._since_reset[name] = seen + len(first)
        return warm


def sample_of(
    tick: Tick, usable: Bools, values: Floats, weights: Floats, strata: Ints | int = 0
) -> Sample | None:
    usable = usable & np.isfinite(values) & np.isfinite(weights) & (weights > 0)
    if not usable.any():
        return None
    cells = tick.codes * (depth := int(np.max(strata)) + 1) + strata
    sizes = tick.log_prompt_tokens
    if not usable.all():
        cells, values, weights, sizes = cells[usable], values[usable], weights[usable], sizes[usable]
    # As np.unique, without its sort.
    places = np.bincount(cells)
    present = np.flatnonzero(places)
    places[present] = np.arange(len(present))
    keys = list(
        zip(map(tick.names.__getitem__, (present // depth).tolist()), (present % depth).tolist(), strict=True)
    )
    codes = places[cells]
    # The length of an answer is the server's doing as much as the client's, so it excuses nothing here.
    sums = [np.bincount(codes, sizes > 0), np.bincount(codes, sizes), *np.zeros((2, len(keys)))]
    return replace(Sample.of(keys, codes, values, weights), sizes=np.array(sums))


def _first_token(tick: Tick) -> Sample | None:
    """By the size of the prefill, so that a miss or a longer prompt is not taken for a slower engine."""
    r = tick.requests
    return sample_of(tick, tick.ok, np.log(r.ttft_s), np.ones(len(r)), _size_class(_prefill_tokens(r), 3))


def _prefill_tokens(r: Requests) -> Floats:
    return r.prompt_tokens - np.fmax(r.cached_tokens, 0)


def _step_time(tick: Tick) -> Sample | None:
    r = tick.requests
    drafted = r.has_drafts
    # Steps without a draft are not among the verify steps, but each gave one token.
    steps = np.where(
        drafted, np.fmax(r.spec_steps, r.output_tokens - 1 - r.accepted_tokens), r.output_tokens - 1
    )
    strata = 2 * _size_class(r.prompt_tokens, 1) + drafted
    decode_s = r.latency_s - r.ttft_s
    if (whole := np.isnan(r.ttft_s) & (r.latency_s > 0)).any():
        # With no first token to go by, the prefill stays in. Its share is alike among requests of like sizes.
        decode_s = np.where(whole, r.latency_s, decode_s)
        steps = np.where(whole, np.fmax(steps, 1), steps)
        sizes = _SIZE_CLASSES * (1 + _size_class(_prefill_tokens(r), 1)) + _size_class(r.output_tokens, 1)
        strata = np.where(whole, 2 * sizes + drafted, strata)
    return sample_of(tick, tick.ok & (steps > 0), np.log(decode_s / steps), np.ones(len(r)), strata)


def _lengths_if_untyped(tick: Tick) -> Ints | int:
    """Where a log names no types, a prompt's length is the only sign of its kind."""
    return _size_class(tick.requests.prompt_tokens, 2) if tick.names == [ALL_TRAFFIC] else 0


def _size_class(tokens: Floats, per_doubling: int) -> Ints:
    return (per_doubling * np.log2(np.fmin(np.fmax(tokens, 1), 2**30))).astype(np.intp)
