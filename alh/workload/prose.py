"""Readable English for real models: field surveys of invented sites, and a question about one of them.

Random tokens would make acceptance length meaningless, since no drafter can predict them. Lengths here are in
words; the caller converts from the server's tokens.
"""

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from types import MappingProxyType
from typing import NamedTuple

_Form = tuple[str, tuple[tuple[str, ...], ...]]  # a format, and the choices for each of its gaps


def _options(text: str) -> tuple[str, ...]:
    return tuple(option.strip() for option in text.split("|"))


_SLOTS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "prefix": _options(
            "Alder|Birch|Cold|Elm|Fern|Granite|Hazel|Iron|Long|Maple|North|Otter|Red|Salt|Willow"
        ),
        "landform": _options("Bay|Creek|Crossing|Falls|Ford|Harbour|Heath|Hollow|Marsh|Point|Ridge|Valley"),
        "facility": _options(
            "pumping station|grain store|footbridge|weather mast|ferry landing|sawmill|signal box|reservoir|"
            "greenhouse|lighthouse|fish hatchery|bus depot|observatory|dairy|substation|library|quarry|lock"
        ),
        "part": _options(
            "roof|main valve|east wall|access road|backup generator|drainage channel|control panel|fence|"
            "loading ramp|water filter|radio link|stairway|foundation|heating system|fuel tank|intake screen"
        ),
        "state": _options(
            "badly corroded|in good order|cracked in several places|partly blocked|worn but serviceable|"
            "leaking slowly|recently rebuilt|out of alignment|noisy under load|overdue for cleaning"
        ),
        "team": _options(
            "the night shift|a visiting engineer|the local council|the maintenance crew|an outside contractor|"
            "the site manager|a group of volunteers|the safety inspector|the insurer|the regional office"
        ),
        "cause": _options(
            "a late frost|heavy rain|a shortage of spare parts|years of salt spray|a power cut|heavier traffic|"
            "a dry summer|nesting birds|a clerical error|shifting ground|high winds|a change of supplier"
        ),
        "action": _options(
            "replace|repaint|reinforce|test|measure|insulate|dismantle|clean|photograph|redesign|monitor"
        ),
        "month": _options(
            "January|February|March|April|May|June|July|August|September|October|November|December"
        ),
        "count": _options("two|three|four|five|six|seven|eight|nine|ten|twelve|fifteen|twenty|thirty|forty"),
        "period": _options("days|weeks|months"),
        "users": _options("households|farms|schools|small businesses|villages|boat owners|delivery drivers"),
    }
)


def _forms(*templates: str) -> tuple[_Form, ...]:
    return tuple(
        (re.sub(r"\$\w+", "%s", template), tuple(_SLOTS[slot] for slot in re.findall(r"\$(\w+)", template)))
        for template in templates
    )


[_OPENING] = _forms("The $facility at $prefix $landform")
_SENTENCES = _forms(
    "When $team looked at the $part in $month, it was $state.",
    "The records blame $cause, although nobody has been able to confirm this.",
    "It would take about $count $period to $action the $part, and work could start in $month.",
    "Some $count $users depend on the site, so any closure must be announced well ahead.",
    "After $cause, the site stayed shut for $count $period while $team made repairs.",
    "The $part is $state, which is no change from the previous visit.",
    "In $month, $team asked for money to $action the $part, but the request is still waiting.",
    "Nearby $users have complained about the $part $count times since $month.",
    "Costs rose by $count percent last year, mostly because of $cause.",
    "Unless someone can $action the $part before $month, the same trouble is likely to return.",
    "A second opinion from $team found that the $part was $state.",
    "Visitors rarely notice the $part, yet it needs more attention than anything else here.",
    "The plan agreed with $team is to $action the $part once every $count $period.",
    "Despite $cause, service to the $users in the area was never interrupted.",
    "Older drawings show a different $part, so they should not be trusted.",
    "Staff have learned to work around the $part, which has been $state for $count $period.",
    "Nothing was spent on the $part this year, because $team expects to $action it in $month.",
    "What worries $team most is the chance of $cause during the busy season.",
)
_QUESTIONS = (
    "What does the survey say about the {}? Quote the relevant sentences.",
    "Summarise the condition of the {} in three sentences.",
    "Which problems were reported at the {}, and what caused them?",
    "Write a short note to the council about the work needed at the {}.",
    "List everything that the survey records about the {}, in order.",
    "How urgent are repairs at the {}? Explain your reasoning.",
)
_INSTRUCTION = (
    "You answer questions about site surveys. Use only the surveys below, and answer in full sentences."
)
_POOL_SECTIONS = 512
_HALF_A_SENTENCE = 8  # in words


@dataclass(frozen=True)
class _Section:
    subject: str
    text: str
    words: int


class Pool:
    """Fresh text is cut from here, since writing it for each request would cost more than sending it."""

    def __init__(self, seed: int) -> None:
        rng = Random(f"{seed}/prose/pool")
        self._text = "".join(_section(rng).text for _ in range(_POOL_SECTIONS))
        sentences = self._text.split(".")[:-1]
        self._starts = [0, *accumulate(len(sentence) + 1 for sentence in sentences)]
        self._words_before = [0, *accumulate(sentence.count(" ") for sentence in sentences)]

    def cut(self, rng: Random, words: int) -> str:
        """Whole sentences from a random place, as near as they come to `words` words, and at least one."""
        first, pieces = rng.randrange(len(self._starts) - 1), []
        words += _HALF_A_SENTENCE
        while (left := self._words_before[-1] - self._words_before[first]) < words - _HALF_A_SENTENCE:
            pieces.append(self._text[self._starts[first] :])
            first, words = 0, words - left
        end = max(first + 1, bisect(self._words_before, self._words_before[first] + words) - 1)
        return "".join((*pieces, self._text[self._starts[first] : self._starts[end]]))

    def update(self, rng: Random, words: int) -> str:
        # The number comes first, so that no two fresh parts share a cache block.
        return f"\n\nUpdate {rng.randrange(10**9)}:{self.cut(rng, words)}" if words else ""


class ProseDocument(NamedTuple):
    tail: str
    subjects: Sequence[str]
    pool: Pool

    def ask(self, rng: Random, output_tokens: int) -> tuple[str, None]:
        """A question, and no known answer."""
        question = rng.choice(_QUESTIONS).format(rng.choice(self.subjects))
        return f"\n\nQuestion: {question}\nAnswer:", None

    def sequel(self, rng: Random, words: int) -> str:
        return self.pool.update(rng, words)


class ProseCorpus:
    def __init__(self, seed: int, shared_words: int, type_words: Sequence[int]) -> None:
        """`type_words` counts each type's whole prefix, the shared part included."""
        self._seed = seed
        self._own_words = [words - shared_words for words in type_words]
        rng = Random(f"{seed}/prose")
        self.shared = _INSTRUCTION + _join(_write(rng, shared_words), shared_words)
        self._pool = Pool(seed)
        self._types: dict[int, tuple[str, list[str]]] = {}

    def prefix(self, type_index: int) -> str:
        return self._type(type_index)[0]

    def document(self, type_index: int, rng: Random, fresh_words: int) -> ProseDocument:
        return ProseDocument(self._pool.update(rng, fresh_words), self._type(type_index)[1], self._pool)

    def _type(self, index: int) -> tuple[str, list[str]]:
        if index not in self._types:
            words = self._own_words[index]
            sections = _write(Random(f"{self._seed}/prose/{index}"), words)
            text = f"{self.shared}\n\nDistrict {index + 1}:{_join(sections, words)}"
            self._types[index] = text, [section.subject for section in sections]
        return self._types[index]


def passage(rng: Random) -> str:
    return _section(rng).text


def random_words(rng: Random, count: int) -> list[str]:
    """All different, and in an order that no other text has."""
    slots = (_SLOTS[name] for name in ("facility", "part", "cause", "action", "users"))
    words = {word for options in slots for option in options for word in option.split() if len(word) > 3}
    return rng.sample(sorted(words), count)


def _fill(form: _Form, rng: Random) -> str:
    return form[0] % tuple([choices[int(rng.random() * len(choices))] for choices in form[1]])


def _section(rng: Random) -> _Section:
    opening = _fill(_OPENING, rng)
    body = " ".join(_fill(sentence, rng) for sentence in rng.sample(_SENTENCES, rng.randint(4, 9)))
    text = f"\n\n{opening} was built in {rng.randint(1880, 2015)}. {body}"
    return _Section(opening.removeprefix("The "), text, text.count(" "))


def _write(rng: Random, words: int) -> list[_Section]:
    sections = [_section(rng)]
    while (words := words - sections[-1].words) > 0:
        sections.append(_section(rng))
    return sections


def _join(sections: Sequence[_Section], words: int) -> str:
    """The sections' text, with the last one cut at the end of a sentence so as not to exceed `words`."""
    *whole, last = sections
    room = max(0, words - sum(section.words for section in whole))
    kept = " ".join(last.text.split(" ")[: room + 1])
    return "".join(section.text for section in whole) + kept[: kept.rfind(".") + 1]
