"""Which prompt is sent as request number n. Each is a pure function of the spec, the seed and n."""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, repeat
from pathlib import Path
from random import Random

from alh.canary import documents as canary
from alh.workload import prompt_files, prose
from alh.workload.arrivals import due_times_s
from alh.workload.plan import Planned, digest
from alh.workload.prompt import Prompt
from alh.workload.spec import Spec, Types

_CHARACTERS_PER_TOKEN = 4
_WARMUP_SENDS = 2  # hybrid models first hit a shared prefix on its third request
_Document = canary.Document | prose.Document | prompt_files.Document


def type_shares(types: Types) -> list[float]:
    """Hot types fall off as in Zipf's law; cold ones share the rest evenly."""
    cold = types.count - types.hot
    hot_share = types.hot_share if cold else 1.0
    weights = [1 / (rank + 2) for rank in range(types.hot)]
    return [hot_share * weight / sum(weights) for weight in weights] + [
        (1 - hot_share) / cold for _ in range(cold)
    ]


class GeneratedPlan:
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
        self._corpus: canary.Corpus | prose.Corpus | prompt_files.Corpus
        self._own_texts: list[str] = []
        if spec.prompts:
            self._corpus = prompt_files.Corpus(spec.prompts.files, spec.prompts.questions)
            self._own_texts = self._corpus.texts
            self.type_names = [Path(file).stem for file in spec.prompts.files]
        elif spec.content == "canary":
            self._corpus = canary.Corpus(seed, words.shared, self._prefix_words, canary.RARE_SHARE)
        else:
            self._corpus = prose.Corpus(seed, words.shared, self._prefix_words)

    def requests(self) -> Iterator[Planned]:
        arrivals = self.spec.arrivals
        offsets_s = repeat(None) if arrivals.clients else due_times_s(arrivals.cycle, self.seed)
        for number, offset_s in enumerate(offsets_s):
            yield Planned(number, offset_s, partial(self.traffic, number))

    def warmups(self) -> Iterator[Prompt]:
        for index in range(len(self.type_names)):
            for attempt in range(_WARMUP_SENDS):
                yield self.warmup(index, attempt)

    def traffic(self, number: int) -> Prompt:
        rng = Random(f"{self.seed}/traffic/{number}")
        index = bisect(self._thresholds, rng.random())
        return self._ask(index, self._document(index, rng), rng, number)

    def warmup(self, index: int, attempt: int) -> Prompt:
        rng = Random(f"{self.seed}/warmup/{index}/{attempt}")
        cacheable_words = None if attempt else self._words.shared if index else 0
        return self._ask(index, self._document(index, rng), rng, None, cacheable_words)

    def sentinels(self, index: int) -> list[Prompt]:
        sentinels = self.spec.sentinels
        count = sentinels.hot_prompts if index < self.spec.types.hot else sentinels.cold_prompts
        return self.questions(index, count)

    def questions(self, index: int, count: int) -> list[Prompt]:
        """Different questions about one document, so that a fresh twin pays for one prefill only."""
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
        own_tokens = sum(map(len, self._own_texts)) // _CHARACTERS_PER_TOKEN
        return own_tokens or lengths.shared + self.spec.types.count * sum(lengths.cold_type) // 2

    @property
    def workload_digest(self) -> str:
        return digest(self.spec.content, self.spec.api, self.spec.types, self._words, self._own_texts)

    @property
    def prompts_digest(self) -> str:
        # A prompt's text is included so that a change to the generator is never taken for the same prompts.
        return digest(self.workload_digest, self.seed, self.traffic(0).text)

    def _document(self, index: int, rng: Random) -> _Document:
        return self._corpus.document(index, rng, rng.randint(*self._words.fresh))

    def _ask(
        self,
        index: int,
        document: _Document,
        rng: Random,
        prompt_id: int | None,
        cacheable_words: int | None = None,
    ) -> Prompt:
        prefix = self._corpus.prefix(index)
        question, answer = document.ask(rng, self._words.output)
        if files := self.spec.prompts:
            as_system = files.role == "system" and self.spec.api == "chat"
            return Prompt(
                prompt_type=self.type_names[index],
                prompt_id=prompt_id,
                system=prefix if as_system else None,
                prefix="" if as_system else prefix,
                tail=question if as_system else f"\n\n{question}",
                max_tokens=self._words.output,
                # In bytes: not every language puts spaces between words.
                cacheable_share=0.0
                if cacheable_words == 0
                else 1 - len(question.encode()) / len((prefix + question).encode()),
            )
        text = "".join((prefix, document.tail, question))
        prefix_words = prefix.count(" ")
        words = prefix_words + text.count(" ", len(prefix))
        return Prompt(
            prompt_type=self.type_names[index],
            prompt_id=prompt_id,
            prefix=prefix,
            tail=document.tail + question,
            max_tokens=self._words.output,
            cacheable_share=(prefix_words if cacheable_words is None else cacheable_words) / words,
            answer=answer if self._knows_answers else None,
        )
