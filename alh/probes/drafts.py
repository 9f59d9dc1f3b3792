"""`drafts`: a server that is set to speculate must draft, and have some of its drafts accepted."""

from collections.abc import Sequence
from dataclasses import dataclass

from alh.analysis.stats.measures import USELESS_LENGTH
from alh.model.counters import Rises, rises
from alh.model.records import RequestRecord
from alh.model.verdict import Signal
from alh.probes.context import ProbeContext
from alh.probes.known_answers import known_answer_prompts
from alh.probes.result import CannotCheckError, CheckResult, NotApplicableError, Status, failed, fault

_PROMPTS = 16
_PROMPTS_PER_LOOK = 4
_PROMPT_TOKENS = 300
_OUTPUT_TOKENS = 64
_CLEARLY_USEFUL = 1.25  # an acceptance length that needs no further look
_LEAST_STEPS = 100  # to call the drafts useless
_MOST_OTHER_TOKENS = 0.2  # for each of the probe's own, on a server that counts as idle


@dataclass(frozen=True)
class _Counts:
    steps: float
    accepted: float
    told_by: str
    is_estimate: bool = False

    @property
    def length(self) -> float:
        return 1 + self.accepted / max(self.steps, 1)

    def reach(self, length: float, output_tokens: int) -> bool:
        """A few good drafts among many steps that had none do not make up for those."""
        return self.length >= length and self.accepted >= (1 - 1 / length) * output_tokens

    def __str__(self) -> str:
        return f"acceptance length is {self.length:.2f} in {self.steps:,.0f} verify steps, by {self.told_by}"


@dataclass(frozen=True)
class Drafts:
    """Its prompts repeat themselves, so that n-gram drafting has something to propose too."""

    context: ProbeContext

    @property
    def cost_tokens(self) -> int:
        return self.context.fit.survey.speculating * _PROMPTS * (_PROMPT_TOKENS + _OUTPUT_TOKENS)

    async def run(self) -> CheckResult:
        if not self.context.fit.survey.speculating:
            raise NotApplicableError("the server shows no speculation, so it has no acceptance length")
        prompts = known_answer_prompts(self.context, _PROMPTS, _PROMPT_TOKENS, _OUTPUT_TOKENS)
        before = await self.context.counters()
        records: list[RequestRecord] = []
        for start in range(0, _PROMPTS, _PROMPTS_PER_LOOK):
            records += [
                await self.context.send(prompt) for prompt in prompts[start : start + _PROMPTS_PER_LOOK]
            ]
            output_tokens = sum(record.output_tokens or _OUTPUT_TOKENS for record in records)
            risen = rises(before, await self.context.counters())
            counted_tokens = risen.get("output_tokens", output_tokens)
            # Counters that missed these tokens are another worker's, or lag behind.
            counts = _best_counts(records, {} if counted_tokens < output_tokens / 2 else risen)
            if counts.reach(_CLEARLY_USEFUL, output_tokens):
                break
        if counts.reach(USELESS_LENGTH, output_tokens):
            return CheckResult(status=Status.PASS, message=str(counts))
        is_busy = counted_tokens > (1 + _MOST_OTHER_TOKENS) * output_tokens
        return _explain_no_gain(self.context, counts, records, is_busy)


def _best_counts(records: Sequence[RequestRecord], risen: Rises) -> _Counts:
    """The responses' own, or else the server's counters, or else the stream's chunks."""
    exact = [record for record in records if record.spec_steps is not None and not record.counts_estimated]
    steps = sum(record.spec_steps or 0 for record in exact or records)
    accepted = sum(record.accepted_tokens or 0 for record in exact or records)
    own = _Counts(steps, accepted, "the responses" if exact else "the stream's chunks", is_estimate=not exact)
    if exact or not {"spec_steps", "accepted_tokens"} <= risen.keys():
        return own
    counted = _Counts(risen["spec_steps"], risen["accepted_tokens"], "the server's counters")
    # A gain that the stream lacks was made for other clients.
    is_others_gain = own.steps and own.length < USELESS_LENGTH <= counted.length
    return own if is_others_gain else counted


def _explain_no_gain(
    context: ProbeContext, counts: _Counts, records: Sequence[RequestRecord], is_busy: bool
) -> CheckResult:
    if counts.is_estimate:
        raise CannotCheckError(
            "the stream shows no gain from speculation, and the counters cannot confirm it; probe an idle replica "
            f"with its --metrics-url, or {context.dialect.counts_advice}"
        )
    if counts.steps >= _LEAST_STEPS and counts.length < USELESS_LENGTH:
        message = f"next to no draft token is accepted: {counts}"
        return failed(fault(Signal.ACCEPTANCE_LENGTH, message, None, counts.length))
    message = f"the server is set to speculate, and made {counts.steps:,.0f} drafts in {len(records)} answers"
    if is_busy:
        raise CannotCheckError(f"{message}; it may stop drafting under load, so probe it when it is idle")
    if 2 * sum(bool(record.answer_correct) for record in records) < len(records):
        raise CannotCheckError(
            f"{message}; check its speculative config, or with n-gram drafts soak it on prompts that it copies from"
        )
    return failed(fault(Signal.ACCEPTANCE_LENGTH, f"{message} that copy their prompts", None, 1.0))
