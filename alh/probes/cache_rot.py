"""`cache-rot`: the same greedy prompts on the server's aged cache and under a fresh `cache_salt`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace
from scipy.stats import permutation_test

from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.stats.measures import USELESS_LENGTH
from alh.load.client import new_salt
from alh.model.records import RequestRecord
from alh.model.verdict import Coverage, Finding, Signal
from alh.probes.context import ProbeContext, guess_tokens
from alh.probes.result import CannotCheckError, CheckResult, NotApplicableError, Status, fault
from alh.run.fitting import DECODE_NODE
from alh.workload.prompt import Prompt
from alh.workload.spec import is_canary

_RESAMPLES = 50_000
_STANDARD_ERRORS = 2.5
_MOST_QUESTIONS = 96
_PAIRS_PER_LOOK = 16
_LEAST_PAIRS = 8
_SUSPICIOUS = 0.05  # a p-value too high to alert on, and too low to pass
_LOOSEST_PASS = 0.10
_HIT_SHARE = 0.9  # of the prefix, after the two blocks that rounding and EAGLE can cost
_COLD_PAIRS = 3

_Pair = tuple[RequestRecord, RequestRecord]  # aged, fresh


@dataclass(frozen=True)
class AgedAndFresh:
    """Whether an aged cache accepts less than a fresh one, from the same prompts on both."""

    aged: float
    fresh: float
    p_value: float
    loss_at_most: float  # an upper confidence bound

    @property
    def loss(self) -> float:
        return 1 - self.aged / self.fresh


def compare(pairs: Sequence[tuple[RequestRecord, RequestRecord]]) -> AgedAndFresh:
    """Each pair is (aged, fresh).

    Fisher's sign-flip test, on the residuals of the ratio estimator (Cochran, Sampling Techniques, 6.3). It
    needs no model of the server's noise: on a healthy one, either side of a pair is as likely to be the lower.
    """
    steps = np.array([[record.spec_steps for record in pair] for pair in pairs], dtype=float)
    accepted = np.array([[record.accepted_tokens for record in pair] for pair in pairs], dtype=float)
    aged, fresh = 1 + accepted.sum(axis=0) / steps.sum(axis=0)
    residuals = accepted - steps * accepted.sum() / steps.sum()
    gaps = residuals[:, 1] - residuals[:, 0]
    standard_error = gaps.std(ddof=1) * np.sqrt(len(gaps)) / steps.sum(axis=0).mean() / fresh
    moved = gaps[gaps != 0]
    p_value = 1.0
    if len(moved) > 1:
        p_value = permutation_test(
            (moved,), np.sum, permutation_type="samples", alternative="greater", n_resamples=_RESAMPLES, rng=0
        ).pvalue
    # A loss that no pair happened to show could still cost a step in three of them: the rule of three.
    unseen = 3 / steps[:, 1].sum()
    bound = max(0.0, 1 - aged / fresh) + max(_STANDARD_ERRORS * standard_error, unseen)
    return AgedAndFresh(float(aged), float(fresh), float(p_value), float(bound))


@dataclass(frozen=True)
class CacheRot:
    context: ProbeContext
    prompts_are_named: bool

    @cached_property
    def _questions(self) -> list[list[Prompt]]:
        plan = self.context.fit.plan
        # With prompts of its own it would cache them, and pass them the next time. A canary may have been soaked.
        knows_prompts = self.prompts_are_named or is_canary(self.context.fit.server.model.id)
        hot = range(plan.spec.types.hot if knows_prompts else 0)
        return [plan.questions(index, _MOST_QUESTIONS) for index in hot]

    @property
    def cost_tokens(self) -> int:
        """Each type's prefix on either side, and for each question its output and the blocks that miss."""
        total = 0
        for prompts in self._questions:
            each = prompts[0].max_tokens + self._slack_tokens
            total += 2 * (guess_tokens(prompts[0], self.context.fit) + len(prompts) * each)
        return total

    @property
    def _slack_tokens(self) -> int:
        return 2 * (self.context.fit.survey.block_tokens or 16)

    async def run(self) -> CheckResult:
        survey = self.context.fit.survey
        if not survey.speculating:
            raise NotApplicableError("the server shows no speculation, so it has no acceptance length")
        if not survey.caching:
            raise NotApplicableError("prefix caching is switched off on this server")
        if not self._questions:
            raise NotApplicableError(
                "it needs prompts that the server has been serving; name them with --workload"
            )
        compared: dict[str, AgedAndFresh] = {}
        left_out: dict[str, CannotCheckError] = {}
        cold_pairs: list[_Pair] = []
        for prompts in self._questions:
            try:
                compared[prompts[0].prompt_type] = await self._compare(prompts, cold_pairs)
            except CannotCheckError as reason:
                left_out[prompts[0].prompt_type] = reason
        gaps = {name: why for name, why in left_out.items() if not isinstance(why, NotApplicableError)}
        if not compared and not gaps:
            raise NotApplicableError(_by_reason(left_out))
        findings = [_damage(name, each) for name, each in compared.items() if self._is_damaged(each)]
        findings = findings or _spoiled_by_any_hit(cold_pairs)
        if findings:
            status = Status.FAIL
            message = f"{len(findings)} of {len(compared)} types checked have a damaged cached prefix"
            message = message if findings[0].prompt_type else findings[0].message
        elif gaps:
            status, message = Status.COULD_NOT_CHECK, _by_reason(gaps)
        else:
            status, bound = Status.PASS, max(each.loss_at_most for each in compared.values())
            message = f"{', '.join(compared)}: the aged cache loses at most {bound:.1%} against a fresh one"
        coverage = _coverage(compared, left_out)
        return CheckResult(status=status, message=message, findings=findings, coverage=coverage)

    async def _compare(self, prompts: list[Prompt], cold_pairs: list[_Pair]) -> AgedAndFresh:
        """Stops as soon as the answer is clear."""
        salt = new_salt()
        pairs: list[_Pair] = []
        for number, prompt in enumerate(prompts):
            aged = await self.context.send(prompt)
            if not self._hit(aged):
                raise self._cannot_compare(
                    "the prefix was not in the cache; name prompts that are in use with --workload"
                )
            fresh = await self.context.send(prompt, salt)
            if number == 0 and fresh.cached_tokens:
                raise self._cannot_compare(
                    "a new cache_salt still hit, so the server ignores it; soak it instead"
                )
            if aged.spec_steps and fresh.spec_steps:
                pairs.append((aged, fresh))
                cold_pairs += pairs[-1:] if number == 0 else []
                if len(pairs) % _PAIRS_PER_LOOK == 0:
                    comparison = compare(pairs)
                    if self._is_damaged(comparison) or comparison.loss_at_most < self._least_loss:
                        break
        if len(pairs) < _LEAST_PAIRS:
            raise CannotCheckError(
                f"only {len(pairs)} questions gave counts of verify steps; check that the server drafts, and "
                + self.context.dialect.counts_advice
            )
        comparison = compare(pairs)
        if not self._is_damaged(comparison) and self._is_unclear(comparison):
            raise CannotCheckError(
                f"the questions ran out before a loss of {comparison.loss:.1%} was clear; probe again later, or soak it"
            )
        if comparison.fresh < USELESS_LENGTH:
            raise CannotCheckError("a fresh cache accepts next to nothing too; see the check `drafts`")
        return comparison

    def _cannot_compare(self, reason: str) -> CannotCheckError:
        """Prompts that were only guessed at promised no evidence."""
        return CannotCheckError(reason) if self.prompts_are_named else NotApplicableError(reason)

    def _hit(self, record: RequestRecord) -> bool:
        if self.context.fit.survey.hits_new_prompts:
            raise self._cannot_compare(DECODE_NODE)
        if record.cached_tokens is None:
            raise self._cannot_compare(
                f"responses have no count of cached tokens; {self.context.dialect.cached_tokens_advice}"
            )
        return record.cached_tokens > max(
            0, _HIT_SHARE * ((record.cacheable_tokens or 0) - self._slack_tokens)
        )

    @property
    def _least_loss(self) -> float:
        return self.context.fit.plan.spec.policy.minimum_effect.acceptance_length

    def _is_damaged(self, comparison: AgedAndFresh) -> bool:
        tests = len(self._questions) * _MOST_QUESTIONS // _PAIRS_PER_LOOK  # Bonferroni, over types and looks
        level = self.context.fit.plan.spec.policy.false_alarm_rate / tests
        return comparison.loss >= self._least_loss and comparison.p_value <= level

    def _is_unclear(self, comparison: AgedAndFresh) -> bool:
        suspicious = comparison.loss >= self._least_loss and comparison.p_value < _SUSPICIOUS
        return suspicious or comparison.loss_at_most > _LOOSEST_PASS


def _by_reason(left_out: Mapping[str, CannotCheckError]) -> str:
    names: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        names.setdefault(str(reason), []).append(name)
    return "; ".join(f"{', '.join(alike)}: {reason}" for reason, alike in names.items())


def _coverage(
    compared: Mapping[str, AgedAndFresh], left_out: Mapping[str, CannotCheckError]
) -> list[Coverage]:
    signal, detail = Signal.ACCEPTANCE_LENGTH, "cache-rot compared the aged cache with a fresh one."
    entries = [
        checked(signal, detail, prompt_type=name, smallest_change=each.loss_at_most)
        for name, each in compared.items()
    ]
    for name, reason in left_out.items():
        entry = not_applicable if isinstance(reason, NotApplicableError) else unchecked
        entries.append(entry(signal, f"cache-rot could not check {name}: {reason}.", prompt_type=name))
    return entries


def _damage(name: str, comparison: AgedAndFresh) -> Finding:
    message = (
        f"{name}: {comparison.aged:.2f} on the server's cache; a fresh cache gives {comparison.fresh:.2f}, "
        "so the cached prefix is damaged"
    )
    finding = fault(Signal.ACCEPTANCE_LENGTH, message, comparison.fresh, comparison.aged, name)
    return replace(finding, fresh_twin=comparison.fresh, cache_damaged=True)


def _spoiled_by_any_hit(cold_pairs: list[_Pair]) -> list[Finding]:
    """A server that drafts badly after every hit looks alike on both sides, except in each salt's first request."""

    def per_step(record: RequestRecord) -> float:
        return (record.accepted_tokens or 0) / (record.spec_steps or 1)

    if len(cold_pairs) < _COLD_PAIRS or not all(
        per_step(hit) < per_step(cold) / 2 for hit, cold in cold_pairs
    ):
        return []
    both = compare(cold_pairs)
    message = f"acceptance length is {both.aged:.2f} after any cache hit, and {both.fresh:.2f} with none"
    return [fault(Signal.ACCEPTANCE_LENGTH, message, both.fresh, both.aged)]
