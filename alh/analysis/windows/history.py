"""A whole run in a fixed number of bins: narrow ones for the recent past, wide ones for the distant."""

import math
from dataclasses import dataclass

import numpy as np

from alh.analysis.windows.samples import Key
from alh.analysis.windows.table import Ints, Table, ratio
from alh.analysis.windows.ticks import Span
from alh.model.batch import Floats

MAX_BINS = 48  # a scan's cost grows with them
_WIDTH_BY_AGE = 0.75  # the exponent; at 1, old bins would be too wide to tell one load from another
# The curve in load.
_KNOTS_PER_DOUBLING = 8  # fine enough for a knee
_KNOTS = np.arange(-10 * _KNOTS_PER_DOUBLING, 14 * _KNOTS_PER_DOUBLING)  # 0.001 to 16,000 a second
_MAX_LOAD_COLUMNS = 10  # more would leave few bins to judge by
_SUSTAINED_REQUESTS = 200  # enough to know a rate within 7%
_RARE_LOAD = 0.02  # of a bin; a load that none saw more of gets no column
_TOKENS_WORTH = 0.3  # what doubling the tokens of a request may cost, over what doubling the requests may
_STEADY_TOKENS = 0.25  # in doublings; sizes that move by less get no column


@dataclass(frozen=True)
class Timeline:
    """One entry for each bin, oldest first."""

    start_s: Floats
    end_s: Floats
    time_s: Floats  # the mean over its observations
    uptime_s: Floats  # the mean time since the engine or its cache last started afresh
    rate: Floats  # requests a second
    peak_rate: Floats  # the highest that was sustained; zero where too few requests came to tell
    arrivals: Floats  # requests, each counted once...
    arrivals_s: Floats  # ...and the seconds in which they came
    request_tokens: Floats  # bins by the prompt and output tokens of the mean request; 1 where never known
    # Ramps that together make any piecewise linear curve in log load, each averaged over the bin. A column
    # is scaled by the root of its width in doublings, so equal priors on them make the curve a random walk.
    # Last come the logs of `request_tokens`, where they vary. Unlike tokens a second, those stay put when a
    # closed loop slows down.
    loads: Floats
    load_errors: Floats  # how far one standard error of a bin's measured rate moves each of them


class History:
    def __init__(self, amounts: int) -> None:
        self.table: Table[Key] = Table(MAX_BINS + 1, amounts)
        self.order: list[int] = []  # the rows of `table` that are bins, oldest first
        self._free = 0
        self._edges_s = np.zeros((MAX_BINS + 1, 2))
        self._sums = np.zeros((MAX_BINS + 1, 3))  # of count, time and uptime
        self._offered = np.zeros((MAX_BINS + 1, 3, 2))  # arrivals; tokens; requests with known tokens
        self._peak_rates = np.zeros(MAX_BINS + 1)
        self._unrated = np.zeros(2)  # requests and seconds, since the last sustained rate
        self._ramps = np.zeros((MAX_BINS + 1, len(_KNOTS)), dtype=np.float32)  # a fleet has many histories

    def add(self, span: Span, keys: list[Key], amounts: Floats, reset_s: float = 0.0) -> None:
        row = self._free
        self.table.add(keys, amounts, row)
        middle_s = (span.start_s + span.end_s) / 2
        count = amounts[0].sum()
        self._sums[row] = count, count * middle_s, count * max(middle_s - reset_s, 0)
        self._ramps[row] = count * (math.log2(max(span.load, 1e-9)) * _KNOTS_PER_DOUBLING - _KNOTS).clip(0, 1)
        self._edges_s[row] = span.start_s, span.end_s
        arrivals, tokens = span.arrivals, span.sizes[:2]
        self._offered[row] = arrivals, arrivals[0] * tokens, arrivals[0] * (tokens > 0)
        self._peak_rates[row] = self._sustained_rate(span)
        self.order.append(row)
        self._free = self._merge() if len(self.order) > MAX_BINS else len(self.order)

    def erase(self, columns: Ints, since_s: float) -> None:
        """Forget some keys' observations, in every bin that reaches past `since_s`."""
        for row in self.order:
            if self._edges_s[row, 1] > since_s:
                self.table.cells[row][:, columns] = 0

    @property
    def most_observations(self) -> float:
        """Of any one key."""
        return float(self.table.cells[:, 0].sum(axis=0).max(initial=0))

    def newest(self) -> Floats:
        """Amounts by keys, of the newest bin."""
        newest: Floats = self.table.cells[self.order[-1]]
        return newest

    def cells(self) -> Floats:
        """Bins by amounts by keys."""
        return self.table.cells[self.order]

    def timeline(self) -> Timeline:
        sums = self._sums[self.order]
        means = sums[:, 1:] / sums[:, :1]
        ramps = self._ramps[self.order] / sums[:, :1]
        varied = np.flatnonzero(np.ptp(ramps, axis=0) > _RARE_LOAD)
        width = max(1, math.ceil(len(varied) / _MAX_LOAD_COLUMNS))
        columns = np.zeros((len(_KNOTS), math.ceil(len(varied) / width)))
        columns[varied, np.arange(len(varied)) // width] = 1 / math.sqrt(width * _KNOTS_PER_DOUBLING)
        loads = ramps @ columns
        start_s, end_s = self._edges_s[self.order].T
        rates = 2 ** ((_KNOTS[0] + ramps.sum(axis=1)) / _KNOTS_PER_DOUBLING)
        error_knots = _KNOTS_PER_DOUBLING / math.log(2) / np.sqrt(np.maximum(rates * (end_s - start_s), 1))
        errors = error_knots[:, None] * ((ramps[:, :-2] - ramps[:, 2:]) / 2 @ columns[1:-1])
        arrivals, tokens, known = self._offered[self.order].swapaxes(0, 1)
        request_tokens = np.where(known > 0, ratio(tokens, known), ratio(tokens.sum(0), known.sum(0), 1.0))
        sizes = np.log2(request_tokens)
        sizes = _TOKENS_WORTH * sizes[:, np.ptp(sizes, axis=0) > _STEADY_TOKENS]
        loads = np.hstack([loads, sizes])
        return Timeline(
            start_s=start_s,
            end_s=end_s,
            time_s=means[:, 0],
            uptime_s=means[:, 1],
            rate=rates,
            peak_rate=self._peak_rates[self.order],
            arrivals=arrivals[:, 0],
            arrivals_s=np.maximum(arrivals[:, 1], 1e-3),
            request_tokens=request_tokens,
            loads=loads - loads.mean(axis=0),
            load_errors=np.hstack([errors, np.zeros_like(sizes)]),
        )

    def _sustained_rate(self, span: Span) -> float:
        seconds = span.end_s - span.start_s
        self._unrated += span.load * seconds, seconds
        requests, seconds = self._unrated
        if requests < _SUSTAINED_REQUESTS:
            return 0.0
        self._unrated[:] = 0
        return float(requests / seconds)

    def _merge(self) -> int:
        """Join the two neighbours that are narrowest for their age. Returns the row that this frees."""
        start_s, end_s = self._edges_s.take(self.order, axis=0).T
        age_s = end_s[-1] - start_s[1:] + 1
        first = int(np.argmin((end_s[1:] - start_s[:-1]) / age_s**_WIDTH_BY_AGE))
        kept, freed = self.order[first], self.order.pop(first + 1)
        cells = self.table.cells
        cells[kept] += cells[freed]
        cells[freed] = 0
        for sums in (self._sums, self._offered, self._ramps):
            sums[kept] += sums[freed]
        self._edges_s[kept, 1] = self._edges_s[freed, 1]
        self._peak_rates[kept] = self._peak_rates[[kept, freed]].max()
        return freed
