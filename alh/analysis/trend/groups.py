"""Chooses what a scan examines, and gives each choice its share of the false-alarm rate.

Single types come first. Groups let types that slide together lend each other evidence.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from alh.analysis.stats.series import TypeSums
from alh.analysis.windows.table import Ints
from alh.model.batch import Bools, Floats

# What is examined. Each row costs a fit, so other types must first pass a cheap screen.
_ALWAYS_EXAMINED = 8  # of the busiest types
_MAX_SUSPECTS = 40
_SUSPECT_Z = 3.0  # well under any alert's threshold
_GROUP_SIZES = (2, 3, 5, 8, 16)  # of the busiest; a group between two of these loses little by either
_MAX_HOT = 10  # where traffic is flat, half of the types are not hot
_HOT_SHARE = 0.47  # so that five types with half of the traffic are not joined by a sixth through chance
# Shares of the false-alarm rate.
_SINGLES_SHARE = 0.25  # groups get more, since they alert first
_NESTED = 5  # groups that contain one another are far from independent tests


def hot_count(shares: Floats) -> int:
    """How many types carry half of the traffic, given their shares of it with the largest first."""
    return min(int(shares.cumsum().searchsorted(_HOT_SHARE)) + 1, _MAX_HOT)


@dataclass(frozen=True)
class Groups:
    members: Bools  # groups by types
    alpha_shares: Floats  # zero for a group that is only there for comparison
    singles: Ints  # the types that the first groups consist of, busiest first
    hot: int  # how many of `singles` carry half of the traffic

    # The places of the last three groups.
    HOT = -3
    COLD = -2
    ALL = -1

    @classmethod
    def choose(cls, sums: TypeSums, named: Bools, wanted: Bools, engine_wide: bool) -> Groups:
        """`named` marks the types that already have a finding, and `wanted` those to examine in any case."""
        ranked = sums.by_volume()
        shares = sums.counts / sums.counts.sum()
        hot = hot_count(shares[ranked])
        screen = np.where(named, 0, sums.screen(against_all=engine_wide))
        suspects = np.argsort(-screen, kind="stable")[: min(_MAX_SUSPECTS, int((screen > _SUSPECT_Z).sum()))]
        busiest = ranked[(np.arange(len(ranked)) < max(hot, _ALWAYS_EXAMINED)) | wanted[ranked]]
        singles = np.concatenate([busiest, suspects[~np.isin(suspects, busiest)]])

        # Half of the singles' share goes by traffic, since that is where both the harm and the evidence are.
        chosen = [([i], _SINGLES_SHARE * (shares[i] + 1 / len(ranked)) / 2) for i in singles.tolist()]
        if engine_wide:
            cold_share, all_share = 0.0, 1 - _SINGLES_SHARE
        else:
            cold_share = all_share = each = (1 - _SINGLES_SHARE) / (len(_GROUP_SIZES) + 3)
            chosen += [
                (ranked[:size].tolist(), _NESTED * each) for size in _GROUP_SIZES if size < len(ranked)
            ]
        if len(ranked) == hot + 1:
            cold_share = 0.0  # one type is no group, and would be reported twice
        chosen += [
            (ranked[:hot].tolist(), 0.0),
            (ranked[hot:].tolist(), cold_share),
            (ranked.tolist(), all_share),
        ]
        members = np.zeros((len(chosen), len(shares)), dtype=bool)
        for row, (types, _) in zip(members, chosen, strict=True):
            row[types] = True
        return cls(members, np.array([share for _, share in chosen]), singles, hot)
