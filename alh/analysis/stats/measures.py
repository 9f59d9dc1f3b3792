"""The quantities that are followed over time: which way is worse, on what scale, and how noisy at least."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from alh.analysis.stats import alpha
from alh.model.batch import Bools, Floats
from alh.model.policy import Policy
from alh.model.verdict import Signal

_Loss = Floats | float

USELESS_LENGTH = 1.05  # the poorest working drafter does better
LEAST_STEPS = 1000  # to judge a level by
_ELASTICITY = 0.8  # of `load_sd`
_LIKE_LOAD = " Compared at like load."
_BLEND = " This is a blend of all prompts, so a change in their mix could also explain it."


class Scale(Enum):
    RELATIVE = auto()  # a change is a share of the level
    ABSOLUTE = auto()
    LOG = auto()  # the values are logarithms


@dataclass(frozen=True, kw_only=True)
class Measure:
    """A *loss* is a change for the worse on the measure's scale. Effects and spreads are losses."""

    signal: Signal
    label: str
    template: str  # formats a value
    display_factor: float = 1.0
    bounds: tuple[float, float] = (0.0, math.inf)
    scale: Scale
    worse: int  # +1 where a rise is worse, -1 where a fall is
    min_effect: float
    least_sd: float  # of one observation
    slow_sd: float  # of the wander that a healthy series is always taken to have
    load_sd: float  # of what doubling the load may cost, before the data say more
    # As shares of the level: the most that any load is believed to cost, and that a dip at each peak may.
    load_limit: float = math.inf
    dip_limit: float = math.inf
    prompt_limit: float = 0.0  # the most that a change of prompts is believed to cost
    collapse: float | None = None  # losing this share of the way to the lower bound has no excuse
    collapse_only: bool = False  # anything less may be the prompts' doing
    alpha_part: float = alpha.OTHER_TREND
    margin: float = 1.0  # a factor on its thresholds, for tails that no history shows
    hold_s: float = 0.0  # how long a change must last
    engine_wide: bool = False  # a type is named only where it differs from the others
    leaks_only: bool = False  # only steady growth counts
    caveat: str = ""  # ends each finding's message

    def unit(self, levels: Floats) -> Floats:
        """How far a value at each level moves for a loss of one."""
        return self.worse * (levels if self.scale is Scale.RELATIVE else np.ones_like(levels))

    def is_large(self, effect: _Loss, before: _Loss) -> Bools:
        """Whether a loss of `effect`, on top of one of `before`, reaches the policy's minimum."""
        return np.asarray(effect >= self.min_effect * (1 - before if self.scale is Scale.RELATIVE else 1))

    def share(self, loss: _Loss, level: _Loss) -> Floats:
        """A loss as a share of the level that it was lost from."""
        return np.asarray(loss / np.maximum(level, 0.25) if self.scale is Scale.ABSOLUTE else loss)

    @property
    def elasticity(self) -> float:
        """The loss that a rise of one in log load explains, short of a knee."""
        return _ELASTICITY * self.load_sd

    def value(self, level: float, loss: float = 0.0) -> float:
        moved = level + loss * float(self.unit(np.array(level)))
        low, high = self.bounds
        return min(max(math.exp(min(moved, 700)) if self.scale is Scale.LOG else moved, low), high)

    def level(self, value: float) -> float:
        """The inverse of `value`."""
        return math.log(max(value, 1e-12)) if self.scale is Scale.LOG else value

    def show(self, value: float) -> str:
        return self.template.format(value * self.display_factor)

    def show_move(self, before: float, after: float) -> str:
        return f"{self.label} {'rose' if self.worse > 0 else 'fell'} from {self.show_change(before, after)}"

    def show_change(self, before: float, after: float) -> str:
        relative = f" ({after / before - 1:+.1%})" if self.scale is not Scale.ABSOLUTE and before else ""
        return f"{self.show(before)} to {self.show(after)}{relative}"


def acceptance_length(policy: Policy) -> Measure:
    return Measure(
        signal=Signal.ACCEPTANCE_LENGTH,
        label="acceptance length",
        template="{:.2f}",
        bounds=(1.0, math.inf),
        scale=Scale.RELATIVE,
        worse=-1,
        min_effect=policy.minimum_effect.acceptance_length,
        least_sd=0.02,
        slow_sd=0.005,
        load_sd=0.08,
        load_limit=0.2,
        dip_limit=0.2,
        prompt_limit=0.25,
        collapse=0.75,
        collapse_only=bool(policy.sentinels_only),
        alpha_part=alpha.ACCEPTANCE_TREND,
    )


def blended_acceptance_length(policy: Policy) -> Measure:
    """From an engine's counters, where a change in the mix of prompts looks like a change in the engine."""
    exact = acceptance_length(policy)
    return replace(
        exact,
        min_effect=max(exact.min_effect, 0.1),
        slow_sd=0.02,
        prompt_limit=0.45,
        engine_wide=True,
        caveat=_BLEND,
    )


def cache_hit_rate(policy: Policy) -> Measure:
    return Measure(
        signal=Signal.CACHE_HIT_RATE,
        label="cache hit rate",
        template="{:.1%}",
        bounds=(0.0, 1.0),
        scale=Scale.ABSOLUTE,
        worse=-1,
        min_effect=policy.minimum_effect.cache_hit_rate,
        # Misses are rare and total, far from normal. The widest spread that a share can have keeps the
        # normal tail a true bound (Hoeffding, 1963).
        least_sd=0.5,
        slow_sd=0.01,
        load_sd=0.15,
        load_limit=0.4,
        dip_limit=0.25,
        prompt_limit=1.0,
        collapse=0.85,
        margin=1.15,  # now and then a long session misses throughout
    )


def blended_cache_hit_rate(policy: Policy) -> Measure:
    """With neither types nor `cacheable_tokens` to go by, the prompts alone can move it far."""
    exact = cache_hit_rate(policy)
    return replace(
        exact,
        min_effect=max(exact.min_effect, 0.3),
        least_sd=0.1,
        slow_sd=0.04,
        margin=1.0,
        engine_wide=True,
        caveat=_BLEND,
    )


def time_to_first_token(policy: Policy) -> Measure:
    return Measure(
        signal=Signal.TIME_TO_FIRST_TOKEN,
        label="time to first token",
        template="{:,.1f} ms",
        display_factor=1000,
        scale=Scale.LOG,
        worse=1,
        min_effect=math.log1p(policy.minimum_effect.time_to_first_token),
        least_sd=0.05,
        slow_sd=0.015,
        load_sd=1.5,
        prompt_limit=math.log(1.5),
        caveat=_LIKE_LOAD,
        hold_s=300,
        engine_wide=True,
    )


def time_per_step(policy: Policy) -> Measure:
    """Per step rather than per token, so that a loss of AL is not reported a second time as slowness."""
    return replace(
        time_to_first_token(policy),
        signal=Signal.TIME_PER_OUTPUT_TOKEN,
        label="time per decode step",
        min_effect=math.log1p(policy.minimum_effect.time_per_output_token),
    )


def blended_latency(exact: Measure) -> Measure:
    """From histograms. A first token's time moves with the mix far more than a later one's does."""
    is_first = exact.signal is Signal.TIME_TO_FIRST_TOKEN
    factor, sd, limit = (1.5, 0.08, 10) if is_first else (1.25, 0.04, 2.5)
    return replace(
        exact,
        label=exact.signal.replace("_", " "),
        min_effect=max(exact.min_effect, math.log(factor)),
        slow_sd=sd,
        prompt_limit=math.log(limit),
        caveat=_LIKE_LOAD + _BLEND,
    )


def memory(policy: Policy) -> Measure:
    return Measure(
        signal=Signal.MEMORY,
        label="memory",
        template="{:.2f} GiB",
        display_factor=2**-30,
        scale=Scale.LOG,
        worse=1,
        min_effect=math.log1p(policy.minimum_effect.memory),
        least_sd=0.002,
        slow_sd=0.005,
        load_sd=0.1,
        hold_s=1200,
        engine_wide=True,
        leaks_only=True,
    )


def preemptions(policy: Policy) -> Measure:
    return Measure(
        signal=Signal.PREEMPTIONS,
        label="preemptions per request",
        template="{:.3f}",
        scale=Scale.ABSOLUTE,
        worse=1,
        min_effect=policy.minimum_effect.preemptions,
        least_sd=0.05,
        slow_sd=0.01,
        load_sd=1.0,
        caveat=_LIKE_LOAD,
        hold_s=300,
        engine_wide=True,
    )


def failure_rate(signal: Signal, min_effect: float) -> Measure:
    """Failures have exact tests of their own; this only tells when they have ended."""
    return Measure(
        signal=signal,
        label="failures",
        template="{:.1%}",
        scale=Scale.ABSOLUTE,
        worse=1,
        min_effect=min_effect,
        least_sd=0.1,
        slow_sd=0.0,
        load_sd=0.0,
    )


def describe_useless(length: float) -> str:
    return f"acceptance length has been {length:.2f} from the start, so almost no draft token is accepted."
