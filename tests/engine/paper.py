"""A model on paper, for testing the scheduler and the cache without tensors.

Each slot stores a fingerprint of the tokens that it was computed from. A step asserts that every slot it
reads holds the right one, so a wrong hit, a block freed too early or a lost state fails at once.
"""

from itertools import accumulate
from random import Random

from alh.engine.cache.groups import DRAFT_GROUP, FULL_ATTENTION
from alh.engine.cache.pool import NULL_BLOCK
from alh.engine.faults import choose_parts
from alh.engine.options import Limits
from alh.engine.request import ChunkResult, Request

VOCABULARY = 50


def fingerprints(tokens):
    return list(accumulate(tokens, lambda past, token: hash((past, token)), initial=0))[1:]


def plain_decoding(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(fingerprints(tokens)[-1] % VOCABULARY)
    return tokens[len(prompt) :]


def random_tokens(count, seed=0):
    return Random(seed).choices(range(VOCABULARY), k=count)


class PaperEngine:
    def __init__(self, groups=(FULL_ATTENTION,), faults=(), **limits):
        defaults = {
            "draft_tokens": 3,
            "max_num_seqs": 4,
            "max_num_batched_tokens": 16_384,
            "max_model_len": 16_384,
            "block_size": 16,
            "kv_blocks": 1000,
        }
        self.limits = Limits(**defaults | limits)
        self.groups = groups
        parts = choose_parts(frozenset(faults), self.limits, hybrid=len(groups) > 1, vocabulary=0)
        self.cache = parts.cache_manager(self.limits, groups, parts.coordinator, parts.retention)
        self.scheduler = parts.scheduler(self.limits, self.cache)
        self.chunks = []  # all that were ever scheduled
        self._memory = {}
        self._rng = Random(0)

    def add(self, prompt, max_tokens=1, **fields):
        request = Request(list(prompt), max_tokens, **fields)
        self.scheduler.add(request)
        return request

    def send(self, prompt, max_tokens=1, **fields):
        request = self.add(prompt, max_tokens, **fields)
        self.drain()
        return request

    def drain(self):
        while self.scheduler.has_work:
            self.step()

    def step(self):
        chunks = self.scheduler.schedule()
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.limits.max_num_batched_tokens
        assert len(self.scheduler.running) <= self.limits.max_num_seqs
        self.chunks += chunks
        self.scheduler.update(chunks, [self._compute(chunk) for chunk in chunks])
        return chunks

    def _compute(self, chunk):
        tokens = chunk.request.tokens[: chunk.start] + chunk.tokens
        marks = fingerprints(tokens)
        end, sampled = chunk.end - chunk.num_drafts, []
        if chunk.next_token is None:
            while end < chunk.end and tokens[end] == marks[end - 1] % VOCABULARY:
                end += 1
            sampled = [*tokens[chunk.end - chunk.num_drafts : end], marks[end - 1] % VOCABULARY]
        size = self.limits.block_size
        for group, table in zip(self.groups, chunk.block_tables, strict=True):

            def slot(position, group=group, table=table):
                return table[position // size], 0 if group.recurrent else position % size

            oldest = 0 if group.lookback is None else max(0, chunk.start - group.lookback)
            for position in range(oldest, chunk.start):
                assert self._memory[slot(position)] == (group, marks[position])
            for position in range(chunk.start, end if group.recurrent else chunk.end):
                if not group.recurrent or slot(position)[0] != NULL_BLOCK:
                    self._write(slot(position), (group, marks[position]))
        return ChunkResult(sampled, self._draft(chunk, tokens[:end] + sampled[-1:], end))

    def _draft(self, chunk, tokens, end):
        if not chunk.proposes:
            return []
        count, size = self.limits.draft_tokens, self.limits.block_size
        for position in range(end, end + count - 1):
            self._write((chunk.block_tables[DRAFT_GROUP][position // size], position % size), "lookahead")
        return [token if self._rng.random() < 0.7 else 0 for token in plain_decoding(tokens, count)]

    def _write(self, slot, value):
        block, pool = slot[0], self.cache.pool
        assert block != NULL_BLOCK and pool.holders[block] == 1 and not pool.is_cached(block)
        self._memory[slot] = value
