"""A share of requests that rises above what each type showed earlier, so that a change in the mix moves nothing."""

from dataclasses import dataclass

import numpy as np

from alh.analysis.stats.failures import at_least
from alh.analysis.windows.history import History
from alh.analysis.windows.table import ratio
from alh.analysis.windows.ticks import Tick
from alh.model.batch import Bools, Floats

_LEAST_ODDS_RATIO = 3.0  # a rate that is high by nature moves with the prompts
_MOST_TYPES_TESTED = 8
_CALM_REQUESTS = 200


@dataclass(frozen=True)
class Risen:
    prompt_type: str | None
    onset_s: float
    before: float
    events: float
    trials: float


class Rise:
    def __init__(self, least_rise: float) -> None:
        self.trials = self.events = 0
        self.open: Risen | None = None
        self._least_rise = least_rise
        self._history = History(2)
        self._lately = np.zeros(2)  # trials and events, since the open rise was last seen to go on

    def add(self, tick: Tick, tried: Bools, happened: Bools, chance: float) -> None:
        """Opens a rise that luck would give with less than this chance, and closes one that is over."""
        if not tried.any():
            return
        counts = np.array([tick.by_type(tried), tick.by_type(happened)])
        self.trials, self.events = self.trials + int(tried.sum()), self.events + int(happened.sum())
        if self.open:
            self._follow(
                self.open,
                counts[:, [self.open.prompt_type in (None, name) for name in tick.names]].sum(axis=1),
            )
            return
        self._history.add(tick, [(name, 0) for name in tick.names], counts)
        if happened.any():
            self.open = self._find(chance)

    def _follow(self, risen: Risen, counts: Floats) -> None:
        self._lately += counts
        trials, events = self._lately
        if trials >= _CALM_REQUESTS:
            self._lately = np.zeros(2)
            if events / trials < risen.before + (risen.events / risen.trials - risen.before) / 3:
                self._history.erase(np.arange(len(self._history.table.keys)), risen.onset_s)
                self.open = None

    def _find(self, chance: float) -> Risen | None:
        """Given a type's events, how many fall after a split is hypergeometric.

        The sum over types has thinner tails than a binomial of the same mean (Hoeffding, 1956).
        """
        cells = self._history.cells()
        later = cells[::-1].cumsum(axis=0)[::-1]  # splits by (trials, events) by types
        earlier = later[:1] - later
        later = later * (earlier[:, :1] > 0)  # a type that is new has nothing to rise from
        events = later[:, 1] + earlier[:, 1]
        after_share = ratio(later[:, 0], later[:, 0] + earlier[:, 0])
        usual = later[:, 0] * ratio(earlier[:, 1], earlier[:, 0])
        sums = np.array([later[:, 0], later[:, 1], events, events * after_share, usual])
        worst = np.argsort(-cells[-1, 1], kind="stable")[:_MOST_TYPES_TESTED]
        trials, seen, total, expected, usual = np.concatenate(
            [sums.sum(axis=2, keepdims=True), sums[..., worst]], axis=2
        )
        before, now = ratio(usual, trials), ratio(seen, trials)
        chances = at_least(seen, total, ratio(expected, total))
        chances[:, 1:] *= cells.shape[2]
        is_large = (now - before >= self._least_rise) & (
            now * (1 - before) >= _LEAST_ODDS_RATIO * before * (1 - now)
        )
        split, column = np.unravel_index(np.argmin(np.where(is_large, chances, 1)), chances.shape)
        if not is_large[split, column] or chances[split, column] >= chance:
            return None
        name = self._history.table.keys[worst[column - 1]][0] if column else None
        onset_s = float(self._history.timeline().start_s[split])
        return Risen(name, onset_s, before[split, column], seen[split, column], trials[split, column])
