"""Writes a workload's prompts. The cost is that of the fresh text: a type's prefix is never copied or scanned."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from random import Random

from msgspec.structs import replace

from alh.canary import documents as canary
from alh.errors import UsageError
from alh.workload import prompt_files, prose
from alh.workload.conversations import Turn
from alh.workload.lengths import draw
from alh.workload.prompt import Message, Prompt
from alh.workload.spec import Spec

MAX_PREFIX_TOKENS = 50_000_000  # of all types together; their text is kept, at about five bytes a token

Document = canary.Document | prose.ProseDocument | prompt_files.FileDocument


class Writer:
    def __init__(self, spec: Spec, seed: int, tokens_per_word: float, type_names: list[str]) -> None:
        self._spec = spec
        self._seed = seed
        self._type_names = type_names
        self._tokens_per_word = tokens_per_word
        self.words = words = spec.tokens.with_prompts_scaled(1 / tokens_per_word)
        self._prefix_sizes: dict[int, int] = {}
        self._corpus: canary.Corpus | prose.ProseCorpus | prompt_files.FileCorpus
        self.own_texts: list[str] = []
        self.shared_size = words.shared
        if files := spec.prompts:
            self._as_system = spec.api == "chat" and files.role == "system"
            self._corpus = prompt_files.FileCorpus(
                files.files, files.questions, "" if self._as_system else "\n\n"
            )
            self.own_texts = self._corpus.texts
            self.prefix_tokens = list(map(prompt_files.own_text_tokens, self.own_texts))
            return
        self._as_system = spec.api == "chat" and spec.conversations is not None
        rng = Random(f"{seed}/lengths")
        prefix_words = [
            words.shared + draw(words.hot_type if index < spec.types.hot else words.cold_type, rng)
            for index in range(spec.types.count)
        ]
        self.prefix_tokens = [round(count * tokens_per_word) for count in prefix_words]
        if (total := sum(self.prefix_tokens)) > MAX_PREFIX_TOKENS:
            raise UsageError(
                f"the types' prefixes come to {total:,} tokens, over the limit of {MAX_PREFIX_TOKENS:,}; "
                "lower `types.count` or the lengths under `tokens`"
            )
        if spec.content == "canary":
            self._corpus = canary.Corpus(seed, words.shared, prefix_words, canary.RARE_SHARE)
        else:
            self._corpus = prose.ProseCorpus(seed, words.shared, prefix_words)
            self.shared_size = self._size(self._corpus.shared)

    def document(self, index: int, rng: Random) -> Document:
        return self._corpus.document(index, rng, draw(self.words.fresh, rng))

    def question(
        self,
        index: int,
        document: Document,
        rng: Random,
        *,
        prompt_id: int | None,
        output_tokens: int,
        body: Mapping[str, object],
        checked: bool = True,
        cached_size: int | None = None,
    ) -> Prompt:
        """`cached_size` is how much of the prefix has been sent before, if not all of it."""
        question, answer = document.ask(rng, output_tokens)
        text, prefix_size = document.tail + question, self._prefix_size(index)
        share = (prefix_size if cached_size is None else cached_size) / (prefix_size + self._size(text))
        return self._prompt(index, [text], prompt_id, output_tokens, answer if checked else None, body, share)

    def turn(
        self,
        turn: Turn,
        *,
        prompt_id: int,
        body: Mapping[str, object],
        checked: bool,
        cached_size: int | None,
    ) -> Prompt:
        """Writes the conversation from its start, since the earlier turns may be another process's."""
        index, rng = turn.type_index, Random(f"{turn.conversation}/text")
        texts: list[str] = []  # the user's and the assistant's, in turn
        document = self._corpus.document(index, rng, self._in_words(turn.lengths[0][0]))
        for fresh, output in turn.lengths:
            news = document.sequel(rng, self._in_words(fresh)) if texts else document.tail
            question, answer = document.ask(rng, output)
            texts += news + question, answer or self._replies.cut(rng, self._in_words(output))
        del texts[-1]
        answer = answer if checked else None
        sizes = [self._prefix_size(index), *map(self._size, texts)]
        if turn.follows:
            # The last reply is in the cache only where the script knew what the server would say.
            cached_size = sum(sizes[: -1 if answer and self._knows_answers else -2])
        ends = list(accumulate(sizes))
        share = (sizes[0] if cached_size is None else cached_size) / ends[-1]
        prompt = self._prompt(index, texts, prompt_id, turn.lengths[-1][1], answer, body, share)
        # The turn just before sent all that is cacheable, and each one before that, up to its own question.
        earlier = [end / ends[-1] for end in (*ends[-5:0:-2], ends[0])]
        return replace(prompt, history_shares=[share, *earlier] if len(texts) > 1 else earlier)

    def _prompt(
        self,
        index: int,
        texts: list[str],
        prompt_id: int | None,
        output_tokens: int,
        answer: str | None,
        body: Mapping[str, object],
        cacheable_share: float,
    ) -> Prompt:
        prefix = self._corpus.prefix(index)
        system, prefix = (prefix, "") if self._as_system else (None, prefix)
        messages: list[Message] = []
        if self._spec.api == "chat" and len(texts) > 1:
            history, texts, prefix = [prefix + texts[0], *texts[1:-1]], texts[-1:], ""
            messages = [
                {"role": "assistant" if place % 2 else "user", "content": text}
                for place, text in enumerate(history)
            ]
        return Prompt(
            prompt_type=self._type_names[index],
            prompt_id=prompt_id,
            system=system,
            messages=messages or (),
            prefix=prefix,
            tail="".join(texts),
            max_tokens=output_tokens,
            cacheable_share=cacheable_share,
            answer=answer if self._knows_answers else None,
            body=body,
        )

    @property
    def _knows_answers(self) -> bool:
        """Canary answers hold only for the canary's own tokenizer, where each word is one token."""
        return self._tokens_per_word == 1

    @cached_property
    def _replies(self) -> prose.Pool:
        return prose.Pool(self._seed + 1)

    def _in_words(self, tokens: int) -> int:
        return int(tokens / self._tokens_per_word)

    def _prefix_size(self, index: int) -> int:
        if index not in self._prefix_sizes:
            self._prefix_sizes[index] = self._size(self._corpus.prefix(index))
        return self._prefix_sizes[index]

    def _size(self, text: str) -> int:
        """In the cheapest unit that follows tokens: counting the words of prose costs more than writing it."""
        if self.own_texts:
            return len(text.encode())  # of any language
        return text.count(" ") if self._spec.content == "canary" else len(text)
