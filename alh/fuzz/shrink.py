"""Delta debugging (Zeller and Hildebrandt, 2002) over a schedule's requests, and then over their features."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from alh.fuzz.cases import Case, Feature
from alh.fuzz.player import DRAIN

# Gives the part of a schedule that it took to show the fault, or None if it did not show.
Test = Callable[[Sequence[Case]], Awaitable[Sequence[Case] | None]]
_SHORT_CASES, _FEW_CASES = 60, 8


async def shrink(cases: Sequence[Case], test: Test, has_time: Callable[[], bool]) -> Sequence[Case]:
    size = len(cases) // 2
    while size and has_time():
        # Without overlap, a schedule plays the same way every time.
        if len(cases) <= _SHORT_CASES and any(case.wait != DRAIN for case in cases[1:]):
            cases = await test([replace(case, wait=DRAIN) for case in cases]) or cases
        before, end = len(cases), len(cases)
        while end > 0 and has_time():
            start = max(0, end - size)
            if (rest := _without(cases, start, end)) and (shown := await test(rest)):
                cases = shown
            end = min(start, len(cases))
        size = min(size // 2 or int(len(cases) < before), len(cases) // 2)
    return await _simplify(cases, test, has_time) if len(cases) <= _FEW_CASES else cases


def _without(cases: Sequence[Case], start: int, end: int) -> list[Case]:
    """A drain outlives its request, or two waves would run together."""
    after = list(cases[end:])
    if after and any(case.wait == DRAIN for case in cases[start:end]):
        after[0] = replace(after[0], wait=DRAIN)
    return [*cases[:start], *after]


async def _simplify(cases: Sequence[Case], test: Test, has_time: Callable[[], bool]) -> Sequence[Case]:
    # First from all at once, since two requests may need the same salt or none.
    for feature in sorted({feature for case in cases for feature in case.features} - {Feature.RESET}):
        if has_time() and await test(simpler := [case.without(frozenset({feature})) for case in cases]):
            cases = simpler
    for at in range(len(cases) if len(cases) > 1 else 0):
        for feature in sorted(cases[at].features - {Feature.RESET}):
            simpler = [*cases[:at], cases[at].without(frozenset({feature})), *cases[at + 1 :]]
            if has_time() and await test(simpler):
                cases = simpler
    return cases
