"""Writes prompts for a trace that has only lengths and block ids, scaled to the model's context."""

import math
from dataclasses import replace
from functools import partial
from random import Random

from alh.canary.documents import MAX_DOCUMENT_TOKENS
from alh.errors import UsageError
from alh.workload.lengths import SHORT_OUTPUT_TOKENS
from alh.workload.prompt import Prompt
from alh.workload.sizing import room_tokens
from alh.workload.spec import Spec
from alh.workload.traces.block_text import Blocks, CanaryBlocks, ProseBlocks
from alh.workload.traces.prefixes import Chain, chain_keys
from alh.workload.traces.room import FittedRow, Room
from alh.workload.traces.rows import MAX_TOKENS, Outline, Row
from alh.workload.traces.sample import TraceSample

_SENTINEL_TOKENS = 600  # after its type's prefix: enough for a dozen different questions
_SENTINEL_PASS = -2


class OutlineWriter:
    def __init__(self, spec: Spec, seed: int, room: Room, sample: TraceSample) -> None:
        self._seed = seed
        self._sample = sample
        self._body = spec.traffic_body
        self._tokens_per_word = room.tokens_per_word
        self._text = CanaryBlocks(seed) if spec.content == "canary" else ProseBlocks(seed)
        self._room = room_tokens(room.context_tokens or MAX_TOKENS, room.tokens_per_word)
        if self._room < 4 * SHORT_OUTPUT_TOKENS:
            raise UsageError(
                f"the model's context of {room.context_tokens:,} tokens leaves no room for a trace's prompts; "
                "raise the server's --max-model-len"
            )
        self._most_input = (
            MAX_DOCUMENT_TOKENS * room.tokens_per_word if spec.content == "canary" else math.inf
        )
        rows = [row for row, _ in sample.rows if isinstance(row, Outline)]
        longest = max(1, *(row.input_tokens + row.output_tokens for row in rows))
        self.scale = min(1.0, min(self._room - SHORT_OUTPUT_TOKENS, self._most_input) / longest)
        self.notices = []
        if self.scale < 1:
            self.notices.append(
                f"The trace's requests of up to {longest:,} tokens were scaled to {self.scale:.1%} of their "
                f"length, to fit the model's context of {room.context_tokens or MAX_TOKENS:,}."
            )

    def fit(self, row: Row, chain: Chain, name: str, number: int, pass_number: int) -> FittedRow:
        assert isinstance(row, Outline)
        scaled = max(round(row.output_tokens * self.scale), min(row.output_tokens, SHORT_OUTPUT_TOKENS), 1)
        output = min(scaled, int(self._room / 2))
        most_words = min(self._room - output, self._most_input) / self._tokens_per_word
        blocks = self._blocks(row, self._sample.type_blocks(name, chain), number, pass_number, most_words)
        fitted = self._chain(blocks)
        body = self._body | dict(row.body) if row.body else self._body
        return FittedRow(fitted, output, partial(self._prompt, name, blocks, fitted.keys[-1], output, body))

    def sentinels(self, name: str, count: int) -> list[FittedRow]:
        """Questions about the type's prefix and a fixed rest."""
        row, chain = self._sample.members[name][0]
        assert isinstance(row, Outline)
        shared = self._sample.type_blocks(name, chain)
        row = replace(
            row,
            input_tokens=chain.length(shared) + int(_SENTINEL_TOKENS / self.scale),
            block_ids=(row.block_ids or ())[:shared],
        )
        most_words = min(self._room - SHORT_OUTPUT_TOKENS, self._most_input) / self._tokens_per_word
        number = list(self._sample.members).index(name)
        blocks = self._blocks(row, shared, number, _SENTINEL_PASS, most_words)
        document, fitted = self._text.document(blocks), self._chain(blocks)
        rng = Random(f"{self._seed}/sentinel/{name}")
        questions = dict.fromkeys(self._text.question(document, rng) for _ in range(10 * count))
        share = fitted.length(len(blocks)) / fitted.size
        ask = partial(
            Prompt, name, None, prefix=document, max_tokens=SHORT_OUTPUT_TOKENS, cacheable_share=share
        )
        return [
            FittedRow(fitted, SHORT_OUTPUT_TOKENS, partial(ask, text)) for text in list(questions)[:count]
        ]

    def _blocks(self, row: Outline, kept: int, number: int, pass_number: int, most_words: float) -> Blocks:
        """Only the first `kept` ids give the same text in every pass. Ids that scale too small are merged."""
        text, ids = self._text, row.block_ids or ()
        words_per_token = self.scale / self._tokens_per_word
        merged = math.ceil(text.least_words / (row.block_tokens * words_per_token))
        step = merged * row.block_tokens
        blocks: list[tuple[int, int]] = []
        written = 0
        for index, start in enumerate(range(0, max(row.input_tokens, 1), step)):
            end = min(start + step, row.input_tokens)
            # The question takes its room from the last, partial block, which no longer prompt shares.
            words = min(
                end * words_per_token - (text.question_words if end - start < step else 0), most_words
            )
            words = max(int(words) // text.unit_words * text.unit_words, text.least_words)
            if words <= written:
                break
            if ids and end <= len(ids) * row.block_tokens:
                own = ids[index * merged : (index + 1) * merged]
                block_id = hash((self._seed, 0 if index * merged + len(own) <= kept else pass_number, *own))
            else:
                block_id = hash((self._seed, (pass_number, number, index)))
            blocks.append((block_id, words - written))
            written = words
        return blocks

    def _chain(self, blocks: Blocks) -> Chain:
        written = 0
        ends = [written := written + words for _, words in blocks]
        keys = chain_keys(block_id for block_id, _ in blocks)
        return Chain(keys, ends, written + self._text.question_words).scaled(self._tokens_per_word)

    def _prompt(
        self, name: str, blocks: Blocks, key: int, output_tokens: int, body: dict[str, object]
    ) -> Prompt:
        document = self._text.document(blocks)
        question = self._text.question(document, Random(key))
        return Prompt(name, None, document + question, output_tokens, body=body)
