"""Decides what each step computes: continuous batching, chunked prefill and preemption. No tensors.

As in vLLM there is no prefill or decode phase. A request has tokens that the cache does not hold yet,
and each step hands out a budget of tokens to catch up: running requests first, oldest first.
"""

from collections import deque
from collections.abc import Sequence

from alh.engine.cache.manager import CacheManager, Lease
from alh.engine.options import Limits
from alh.engine.request import Chunk, ChunkResult, Progress, Request, Totals


class Scheduler:
    def __init__(self, limits: Limits, cache: CacheManager) -> None:
        self.cache = cache
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # in order of admission
        self.totals = Totals(accepted_by_position=[0] * limits.draft_tokens)
        self._limits = limits

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def finish(self, request: Request, reason: str) -> None:
        """End a request, even one that is part of a step under way."""
        if request.finish_reason:
            return
        request.finish_reason = reason
        if request in self.running:
            self.cache.release(self.running.pop(request))
        else:
            self.waiting.remove(request)

    def preempt_all(self) -> None:
        for request in reversed(list(self.running)):
            self._preempt(request)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._limits.max_num_batched_tokens
        preemptions = self.totals.preemptions
        for request in list(self.running):
            if budget and (chunk := self._continue(request, budget)):
                chunks.append(chunk)
                budget -= len(chunk.tokens)
        # After a preemption there is no room to spare, and the victim would only come straight back.
        while budget and preemptions == self.totals.preemptions and (chunk := self._admit(budget)):
            chunks.append(chunk)
            budget -= len(chunk.tokens)
        return chunks

    def update(self, chunks: Sequence[Chunk], results: Sequence[ChunkResult]) -> list[Progress]:
        progress = []
        for chunk, result in zip(chunks, results, strict=True):
            request = chunk.request
            if request not in self.running:  # aborted, or preempted by a reset, during the step
                continue
            tokens, reason = self._take_output(chunk, result) if result.sampled else ([], None)
            # The newest token has been sampled but not yet run through the model.
            request.computed_tokens = len(request.tokens) - 1 if tokens else chunk.end
            self.cache.commit(request, self.running[request])
            if reason:
                self.finish(request, reason)
            if tokens:
                progress.append(Progress(request, tokens, reason, result.logprobs))
        return progress

    def _continue(self, request: Request, budget: int) -> Chunk | None:
        while lease := self.running.get(request):
            if chunk := self._plan(request, lease, request.computed_tokens, request.drafts, budget):
                return chunk
            self._preempt(next(reversed(self.running)))
        return None

    def _admit(self, budget: int) -> Chunk | None:
        if not self.waiting or len(self.running) == self._limits.max_num_seqs:
            return None
        request = self.waiting[0]
        lease = self.cache.look_up(request)
        if not self.cache.has_room_for(request, lease):
            return None
        chunk = self._plan(request, lease, lease.hit_tokens, [], budget)
        if chunk is None:
            return None
        self.running[self.waiting.popleft()] = lease
        request.computed_tokens = lease.hit_tokens
        if request.cached_tokens is None:
            request.cached_tokens = lease.hit_tokens
            if self._limits.enable_prefix_caching:
                self.totals.queried_tokens += request.prompt_tokens
                self.totals.hit_tokens += lease.hit_tokens
        return chunk

    def _plan(
        self, request: Request, lease: Lease, start: int, drafts: list[int], budget: int
    ) -> Chunk | None:
        known_end = self.cache.chunk_end(lease, start, min(len(request.tokens), start + budget))
        samples = known_end == len(request.tokens)
        drafts = drafts[: budget - (known_end - start)] if samples else []
        lookahead = self._limits.draft_tokens
        if known_end + len(drafts) + lookahead >= self._limits.max_model_len:
            lookahead = 0
        if not self.cache.allocate(lease, known_end, len(drafts), lookahead):
            return None
        return Chunk(
            request=request,
            start=start,
            tokens=request.tokens[start:known_end] + drafts,
            num_drafts=len(drafts),
            next_token=None if samples else request.tokens[known_end],
            block_tables=lease.block_tables,
            proposes=lookahead > 0,
        )

    def _preempt(self, request: Request) -> None:
        """Give up the request's blocks. It recomputes whatever the prefix cache loses meanwhile."""
        self.cache.release(self.running.pop(request))
        request.computed_tokens = 0
        request.drafts = []
        self.waiting.appendleft(request)
        self.totals.preemptions += 1

    def _take_output(self, chunk: Chunk, result: ChunkResult) -> tuple[list[int], str | None]:
        request = chunk.request
        request.drafts = result.drafts
        if chunk.num_drafts:
            self._count_verification(request, chunk.num_drafts, accepted=len(result.sampled) - 1)
        before = len(request.tokens)
        if before == request.prompt_tokens:
            self.totals.prompt_tokens += request.prompt_tokens
        reason = None
        for token in result.sampled:
            request.tokens.append(token)
            if reason := self._finish_reason(request):
                break
        self.totals.output_tokens += len(request.tokens) - before
        return request.tokens[before:], reason

    def _finish_reason(self, request: Request) -> str | None:
        if request.tokens[-1] in request.stop_tokens:
            return "stop"
        limit = min(request.prompt_tokens + request.max_tokens, self._limits.max_model_len)
        return "length" if len(request.tokens) >= limit else None

    def _count_verification(self, request: Request, drafted: int, accepted: int) -> None:
        # As in vLLM, accepted drafts count even where the output ends before them.
        request.drafted_per_step.append(drafted)
        request.accepted_per_step.append(accepted)
        self.totals.verify_steps += 1
        self.totals.draft_tokens += drafted
        for position in range(accepted):
            self.totals.accepted_by_position[position] += 1
