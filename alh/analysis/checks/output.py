"""Wrong text: answers that the prompt determines, and sentinels on a server that repeats itself."""

from collections.abc import Iterator

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable
from alh.analysis.windows.ticks import Tick
from alh.model.verdict import Coverage, Signal


class Output(Check):
    signal = Signal.OUTPUT

    def add(self, tick: Tick) -> None:
        answers = tick.requests.answer_correct
        self._run.answers.add_requests(tick, tick.ok & (answers >= 0), tick.ok & (answers == 0))

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        if answers := self._run.answers.trials:
            yield checked(self.signal, f"By {answers:,} answers that their prompts determine.")
        elif self._run.sentinels.texts.are_repeatable:
            yield checked(self.signal, "By the sentinels' text, for a change only.")
        else:
            yield not_applicable(
                self.signal, "No prompt has a known answer, or a text that the server repeats."
            )
