"""Known-answer prompts, each way that they were asked against their first answer, which was cold and alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.loads import replica_of
from alh.analysis.sentinels.rounding import UNMEASURED_NATS
from alh.analysis.windows.table import MAX_KEYS
from alh.model.records import RequestRecord, Way
from alh.model.token_trace import divergence
from alh.model.verdict import Evidence, Shape, Signal

_LEAST_WRONG = 3
_WRONG_SHARE = 0.5  # without logprobs, since a right answer may have been close to a tie
_CHANGED_SHARE = 0.85  # without logprobs or a right answer
_MOST_PROMPTS = 100
_ASKED_ALONE_TWICE = (Way.CACHED, Way.AFTER_CANCEL)
_ASKED: Mapping[str, str] = MappingProxyType(
    {
        Way.COLD: "cold and alone",
        Way.CACHED: "from the prefix cache",
        Way.BATCHED: "in a batch",
        Way.BESIDE_SAMPLED: "beside sampled requests",
        Way.AFTER_CANCEL: "after requests were cancelled",
        Way.LATER: "later in the run",
    }
)
_CAUSES: Mapping[str, str] = MappingProxyType(
    {
        Way.CACHED: " than cold, so a hit corrupts the text.",
        Way.BATCHED: " than alone, so batching corrupts the text.",
        Way.BESIDE_SAMPLED: " than beside greedy ones, so sampling corrupts its neighbours.",
        Way.AFTER_CANCEL: " than before, so a cancellation corrupts the text.",
    }
)


@dataclass(frozen=True)
class _Repeat:
    text_crc: int | None
    is_wrong: bool | None  # None: there is neither a right answer nor logprobs to go by
    by_logprobs: bool


@dataclass
class _Set:
    cold: dict[int, RequestRecord] = field(default_factory=dict)
    # The last two answers, by way and prompt.
    repeats: defaultdict[str, dict[int, list[_Repeat]]] = field(default_factory=lambda: defaultdict(dict))

    def wrong(self, way: str) -> int:
        """How many prompts have gone wrong that way; 0 unless they are enough to count."""
        asked = self.repeats[way]
        moved = sum(any(r.is_wrong and r.by_logprobs for r in last) for last in asked.values())
        if moved >= _LEAST_WRONG:
            return moved
        missed = sum(all(r.is_wrong for r in last) for last in asked.values())
        if missed >= max(
            _LEAST_WRONG, _WRONG_SHARE * sum(bool(r.answer_correct) for r in self.cold.values())
        ):
            return missed
        changed = sum(
            last[0].is_wrong is not False
            and len(last) == 2
            and last[0].text_crc == last[1].text_crc != self.cold[prompt].text_crc
            for prompt, last in asked.items()
        )
        is_enough = changed >= max(2 * _LEAST_WRONG, _CHANGED_SHARE * len(self.cold))
        return changed if is_enough and way in _ASKED_ALONE_TWICE else 0

    def is_well(self, way: str) -> bool:
        repeats = [repeat for last in self.repeats[way].values() for repeat in last]
        return sum(r.is_wrong is False for r in repeats) >= 2 * _LEAST_WRONG and not any(
            r.is_wrong for r in repeats
        )


class KnownAnswers:
    def __init__(self, finding_log: FindingLog, evidence: Evidence) -> None:
        self.means: str | None = None  # what they could be judged by, in words
        self._finding_log = finding_log
        self._evidence = evidence
        self._sets: dict[str, _Set] = {}

    def add(self, record: RequestRecord, now_s: float) -> None:
        name, prompt, way = record.prompt_type, record.prompt_id or 0, record.way or ""
        if (
            record.error
            or prompt >= _MOST_PROMPTS
            or (name not in self._sets and len(self._sets) >= MAX_KEYS)
        ):
            return
        if name not in self._sets or (way == Way.COLD and prompt == 0):
            self._sets[name] = _Set()
        known = self._sets[name]
        if way == Way.COLD:
            known.cold[prompt] = record
        elif way in _ASKED and (cold := known.cold.get(prompt)):
            last = known.repeats[way].get(prompt, [])
            known.repeats[way][prompt] = [*last[-1:], _compare(cold, record)]
            self._describe(known)
        self._judge(record, known, now_s)

    def _describe(self, known: _Set) -> None:
        right = sum(bool(record.answer_correct) for record in known.cold.values())
        means = [f"{right} known answers"] * (right >= _LEAST_WRONG)
        if sum(bool(record.token_trace) for record in known.cold.values()) >= _LEAST_WRONG:
            means.append(f"the logprobs of {len(known.cold)} prompts")
        self.means = " and ".join(means) or self.means

    def _judge(self, record: RequestRecord, known: _Set, now_s: float) -> None:
        name, way, prompts = record.prompt_type, record.way or "", max(len(known.cold), 1)
        if record.quotes_another:  # which no rounding can do
            wrong, message = (
                1,
                f"A request that was asked {_ASKED.get(way)} was answered with another request's text.",
            )
        elif wrong := known.wrong(way):
            message = (
                f"{wrong} of {prompts} greedy prompts got another answer {_ASKED[way]}{_CAUSES.get(way, '.')}"
            )
        else:
            if way == Way.LATER and known.is_well(way):
                self._finding_log.resolve((Signal.OUTPUT, name, None, None), now_s)
            return
        # A level cannot come back, and a watch asks in each way again.
        shape = Shape.STEP if way == Way.LATER or self._finding_log.resolves else Shape.LEVEL
        self._finding_log.alert(
            Signal.OUTPUT, now_s, f"{name}: {message}" if replica_of(name) else message, self._evidence, shape=shape,
            prompt_type=name, baseline=0.0, current=wrong / prompts, onset_s=now_s,
        )  # fmt: skip


def _compare(cold: RequestRecord, record: RequestRecord) -> _Repeat:
    if moved := divergence(cold.token_trace, record.token_trace):
        is_comparable = record.text_crc != cold.text_crc or moved.common_share == 1
        return _Repeat(record.text_crc, is_comparable and moved.is_damage(UNMEASURED_NATS), by_logprobs=True)
    is_wrong = not record.answer_correct if cold.answer_correct else None
    return _Repeat(record.text_crc, is_wrong, by_logprobs=False)
