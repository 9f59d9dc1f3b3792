"""Wrong text: answers that the prompt determines, sentinels, degenerate text, and drafts that are never refused."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable
from alh.analysis.run import Observation, Run
from alh.analysis.sentinels.known_answers import KnownAnswers
from alh.analysis.sentinels.same_token import ONE_TYPE_ANSWERS, SameToken
from alh.analysis.stats import alpha
from alh.analysis.stats.rise import Rise
from alh.analysis.windows.fleet import Departure, Interval
from alh.analysis.windows.ticks import Tick
from alh.durations import format_duration
from alh.model.batch import Bools, Requests
from alh.model.records import RequestRecord, Role
from alh.model.verdict import Coverage, Evidence, Signal

_GROSS_RISE = 0.5
_TESTS_PER_TICK = 24  # three symptoms, by types and together, in windows that overlap
_LEAST_STEPS = 4  # of a request, before it says anything that they all took every draft
_PINNED, _USUAL_AT_MOST = 0.99, 0.9  # of an engine's draft tokens
_PINNED_REQUESTS = 50  # one long answer may loop by nature
_LEAST_DRAFT_TOKENS = 5000
_PINNED_NOTE = (
    "Nearly every draft is accepted, from the start. Text that loops does that, and so does a copying task."
)


@dataclass
class _Drafts:
    """An engine's draft tokens: those before the spell in which all were accepted, and that spell's."""

    earlier: float = 0.0
    earlier_accepted: float = 0.0
    pinned: float = 0.0
    pinned_requests: float = 0.0
    since_s: float = 0.0


class Output(Check):
    signal = Signal.OUTPUT

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._known = KnownAnswers(run.finding_log, Evidence.SENTINELS)
        self._same_token = SameToken(run.finding_log, Evidence.SENTINELS)
        least = run.policy.minimum_effect.output
        self._one_token, self._pinned = Rise(least), Rise(_GROSS_RISE)
        # How often real prompts lead to a loop moves with their mix.
        self._loops = Rise(_GROSS_RISE if run.policy.sentinels_only else least)
        self._engines: dict[str, _Drafts] = {}
        self._ticks = 0

    def add(self, tick: Tick) -> None:
        r, ok = tick.requests, tick.ok
        self._run.answers.add_requests(tick, ok & (r.answer_correct >= 0), ok & (r.answer_correct == 0))
        self._ticks += 1
        if (is_read := ok & (r.is_degenerate >= 0)).any():
            for record in r[is_read][: max(0, ONE_TYPE_ANSWERS - self._same_token.answers)].records():
                self._same_token.add(record, tick.end_s)
            self._follow(
                self._one_token, tick, is_read, r.repeated_crc >= 0, "were blank or one token repeated"
            )
            self._follow(self._loops, tick, is_read, r.is_degenerate == 1, "were blank or ended in a loop")
        is_counted, is_pinned = _pinned_requests(r)
        self._follow(
            self._pinned,
            tick,
            ok & is_counted,
            is_pinned,
            "had every draft accepted, as text that loops has,",
        )

    def take(self, seen: Observation, now_s: float) -> None:
        match seen:
            case RequestRecord():
                self._same_token.add(seen, now_s)
                if seen.role is Role.KNOWN_ANSWER:
                    self._known.add(seen, now_s)
            case Interval() if not self._run.is_soak:
                self._take_interval(seen, now_s)
            case Departure():
                self._engines.pop(seen.engine.name, None)

    def _follow(self, rise: Rise, tick: Tick, tried: Bools, happened: Bools, symptom: str) -> None:
        before = rise.open
        rise.add(
            tick,
            tried,
            tried & happened,
            alpha.at_scan(self._policy, alpha.FAILURES, self._ticks) / _TESTS_PER_TICK,
        )
        if before and not rise.open:
            self._resolve(tick.end_s, Evidence.TRAFFIC, name=before.prompt_type)
        elif (risen := rise.open) and not before:
            self._report(
                tick.end_s,
                f"{risen.prompt_type or 'All traffic'}: {risen.events:,.0f} of {risen.trials:,.0f} answers {symptom} "
                f"since {format_duration(risen.onset_s)}, against {risen.before:.1%} before.",
                Evidence.TRAFFIC,
                onset_s=risen.onset_s,
                prompt_type=risen.prompt_type,
                baseline=risen.before,
                current=risen.events / risen.trials,
            )

    def _take_interval(self, interval: Interval, now_s: float) -> None:
        drafted, accepted = interval.rises.get("draft_tokens"), interval.rises.get("accepted_tokens")
        if not drafted or accepted is None:
            return
        engine = interval.engine
        drafts = self._engines.setdefault(engine.name, _Drafts())
        if accepted < _PINNED * drafted:
            self._engines[engine.name] = _Drafts(
                drafts.earlier + drafted, drafts.earlier_accepted + accepted, since_s=now_s
            )
            if drafts.earlier and accepted < _USUAL_AT_MOST * drafted:
                self._resolve(now_s, Evidence.METRICS, engine.name)
            return
        drafts.pinned += drafted
        drafts.pinned_requests += interval.requests
        if drafts.pinned < _LEAST_DRAFT_TOKENS or drafts.pinned_requests < _PINNED_REQUESTS:
            return
        if drafts.earlier < _LEAST_DRAFT_TOKENS or drafts.earlier_accepted > _USUAL_AT_MOST * drafts.earlier:
            self._finding_log.note(_PINNED_NOTE)
            return
        before = drafts.earlier_accepted / drafts.earlier
        message = (
            f"{engine.title} has accepted every draft since {format_duration(drafts.since_s)}, against "
            f"{before:.0%} before. Text that has gone into a loop does that."
        )
        self._report(
            now_s,
            message,
            Evidence.METRICS,
            onset_s=drafts.since_s,
            source=engine.name,
            baseline=before,
            current=1.0,
        )

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        texts, pinned = self._run.sentinels.texts, self._pinned
        if (
            pinned.trials >= _PINNED_REQUESTS
            and pinned.events > _USUAL_AT_MOST * pinned.trials
            and not pinned.open
        ):
            self._finding_log.note(_PINNED_NOTE)
        means = [
            self._run.answers.trials and f"{self._run.answers.trials:,} answers that their prompts determine",
            texts.limit_nats and f"the sentinels' logprobs, to {texts.limit_nats:.1f} nats",
            texts.were_compared and not texts.limit_nats and "the sentinels' text, for a change only",
            self._known.means and f"{self._known.means} asked in several ways",
            self._same_token.answers >= _PINNED_REQUESTS and "a look for blank or looping text",
        ]
        if not any(means):
            yield not_applicable(self.signal, "alh saw no text, or too little of it.")
            return
        lacks_logprobs = self._run.sentinels.were_compared and not texts.limit_nats
        caveat = " The sentinels had no logprobs, so fluent wrong text may pass." if lacks_logprobs else ""
        yield checked(self.signal, f"By {'; '.join(str(each) for each in means if each)}.{caveat}")


def _pinned_requests(r: Requests) -> tuple[Bools, Bools]:
    """Which requests could show that each step took all its drafts, and which of them do."""
    is_counted = (r.spec_steps >= _LEAST_STEPS) & np.not_equal(r.acceptance_histogram, np.array(None))
    is_pinned = np.zeros(len(r), dtype=bool)
    # The last step may be cut short by the answer's length.
    is_pinned[is_counted] = [
        len(steps) > 2 and sum(steps[:-1]) <= 1 for steps in r.acceptance_histogram[is_counted]
    ]
    return is_counted, is_pinned
