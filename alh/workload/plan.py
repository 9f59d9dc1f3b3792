"""Which prompt is sent as request number n. Each is a pure function of the spec, the seed and n."""

import hashlib
from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate
from random import Random

import msgspec

from alh.canary import documents as canary
from alh.workload import prose
from alh.workload.spec import Spec, Types

_RARE_SHARE = 0.42  # of the canary's words that its drafter cannot propose; sets AL near 3


@dataclass(frozen=True, slots=True)
class Prompt:
    prompt_type: str
    prompt_id: int | None
    text: str
    max_tokens: int
    cacheable_share: float  # of its tokens, that an earlier request has already sent
    answer: str | None = None


def type_shares(types: Types) -> list[float]:
    """Hot types fall off as in Zipf's law; cold ones share the rest evenly."""
    cold = types.count - types.hot
    hot_share = types.hot_share if cold else 1.0
    weights = [1 / (rank + 2) for rank in range(types.hot)]
    return [hot_share * weight / sum(weights) for weight in weights] + [
        (1 - hot_share) / cold for _ in range(cold)
    ]


def build_corpus(
    content: str, seed: int, shared_words: int, type_words: list[int]
) -> canary.Corpus | prose.Corpus:
    if content == "canary":
        return canary.Corpus(seed, shared_words, type_words, _RARE_SHARE)
    return prose.Corpus(seed, shared_words, type_words)


class Plan:
    def __init__(self, spec: Spec, seed: int, tokens_per_word: float = 1.0) -> None:
        self.spec = spec
        self.seed = seed
        digits = max(2, len(str(spec.types.count - 1)))
        self.type_names = [f"type-{index:0{digits}}" for index in range(spec.types.count)]
        self._thresholds = list(accumulate(type_shares(spec.types)))[:-1]
        self._words = words = spec.tokens.scaled(1 / tokens_per_word)
        # Canary answers hold only for the canary's own tokenizer, where each word is one token.
        self._knows_answers = tokens_per_word == 1
        rng = Random(f"{seed}/lengths")
        self._prefix_words = [
            words.shared + rng.randint(*(words.hot_type if index < spec.types.hot else words.cold_type))
            for index in range(spec.types.count)
        ]
        self._corpus = build_corpus(spec.content, seed, words.shared, self._prefix_words)

    def traffic(self, number: int) -> Prompt:
        rng = Random(f"{self.seed}/traffic/{number}")
        index = bisect(self._thresholds, rng.random())
        return self._ask(index, self._document(index, rng), rng, number)

    def warmup(self, index: int, attempt: int) -> Prompt:
        rng = Random(f"{self.seed}/warmup/{index}/{attempt}")
        cacheable_words = None if attempt else self._words.shared if index else 0
        return self._ask(index, self._document(index, rng), rng, None, cacheable_words)

    def sentinels(self, index: int) -> list[Prompt]:
        """Different questions about one document, so that a fresh twin pays for one prefill only."""
        sentinels = self.spec.sentinels
        count = sentinels.hot_prompts if index < self.spec.types.hot else sentinels.cold_prompts
        rng = Random(f"{self.seed}/sentinel/{index}")
        document = self._document(index, rng)
        prompts: dict[str, Prompt] = {}
        for _ in range(10 * count):  # a short document may have fewer questions than are wanted
            if len(prompts) < count:
                prompt = self._ask(index, document, rng, len(prompts))
                prompts.setdefault(prompt.text, prompt)
        return list(prompts.values())

    @property
    def prefix_tokens(self) -> int:
        """About how much cache it takes to hold every type."""
        lengths = self.spec.tokens
        return lengths.shared + self.spec.types.count * sum(lengths.cold_type) // 2

    @property
    def workload_digest(self) -> str:
        return _digest(self.spec.content, self.spec.api, self.spec.types, self._words)

    @property
    def prompts_digest(self) -> str:
        # A prompt's text is included so that a change to the generator is never taken for the same prompts.
        return _digest(self.workload_digest, self.seed, self.traffic(0).text)

    def _document(self, index: int, rng: Random) -> canary.Document | prose.Document:
        return self._corpus.document(index, rng, rng.randint(*self._words.fresh))

    def _ask(
        self,
        index: int,
        document: canary.Document | prose.Document,
        rng: Random,
        prompt_id: int | None,
        cacheable_words: int | None = None,
    ) -> Prompt:
        prefix = self._corpus.prefix(index)
        question, answer = document.ask(rng, self._words.output)
        text = "".join((prefix, document.tail, question))
        prefix_words = prefix.count(" ")
        words = prefix_words + text.count(" ", len(prefix))
        return Prompt(
            prompt_type=self.type_names[index],
            prompt_id=prompt_id,
            text=text,
            max_tokens=self._words.output,
            cacheable_share=(prefix_words if cacheable_words is None else cacheable_words) / words,
            answer=answer if self._knows_answers else None,
        )


def _digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]
