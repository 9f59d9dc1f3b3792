"""Asks known-answer prompts in several ways: cold and cached, alone and together, around a cancellation.

What the differences show is for `analysis.sentinels.known_answers` to say.
"""

import asyncio
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from alh.load.client import Client
from alh.model.records import RequestRecord, Role, Way
from alh.probes.context import ProbeContext
from alh.probes.known_answers import longest_known_answer_tokens, marked_prompts
from alh.probes.new_prompts import NewPrompts
from alh.run.fitting import Fit
from alh.workload.prompt import Prompt

KNOWN_ANSWERS = "(known answers)"  # their prompt type
_OUTPUT_TOKENS = 24
_SHORT_TOKENS = 600
_BLOCKS = 3  # rounding and EAGLE can each cost one of a hit
_HYBRID_BLOCK_TOKENS = 1600
_SAMPLED_TEMPERATURE = 0.8
_REPEATS = 2  # a hybrid model may hit only on the second, and a text that is merely noisy does not repeat


class TwoWays:
    """It stops at a failed request, and leaves that to be judged by the requests that count as errors."""

    def __init__(
        self,
        fit: Fit,
        client: Client,
        name: str = KNOWN_ANSWERS,
        allows: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """`allows` says whether the server may be made to compute so many tokens."""
        self.prompts: list[Prompt] = []  # those that were answered cold
        self.error: str | None = None  # of the last request
        self._context = ProbeContext(fit, client)
        self._count = fit.plan.spec.sentinels.known_answers
        self._name = name
        self._allows = allows
        self._prompt_tokens = self._length(fit.survey.block_tokens or 0)
        self._api: str | None = "completions"

    @property
    def cold_tokens(self) -> int:
        return self._count * self._prompt_tokens

    async def ask_cold_and_cached(self) -> None:
        """With new prompts, in place of any earlier ones."""
        hit = await self._ask_new_prompts()
        if self.error and not self.prompts and self._api and self._context.fit.plan.spec.api == "chat":
            self._api = None  # a gateway may serve only chats
            hit = await self._ask_new_prompts()
        longer = self._length(_HYBRID_BLOCK_TOKENS)
        # Its blocks may be larger than the server says.
        if self.prompts and not hit and self._context.fit.survey.caching and longer > self._prompt_tokens:
            self._prompt_tokens = longer
            await self._ask_new_prompts()

    async def ask_together(self, beside_sampled: bool = False) -> None:
        way = Way.BESIDE_SAMPLED if beside_sampled else Way.BATCHED
        sending = []
        for prompt in self.prompts:
            if beside_sampled:
                sending.append(self._context.try_send(replace(prompt, temperature=_SAMPLED_TEMPERATURE)))
            sending.append(self._send(prompt, way))
        await asyncio.gather(*sending)

    async def ask_after_cancelling(self) -> None:
        """Half are cancelled, so that both a prefix that was shared and one that was not are asked again."""
        await self.ask_again()  # so that nothing else comes between the two ways
        rank = self._context.fit.survey.experiment_rank
        for number, prompt in enumerate(self.prompts[::2]):
            await self._context.client.cancel(prompt, mid_stream=number % 2 == 0, rank=rank)
        await self._ask(self.prompts * _REPEATS, Way.AFTER_CANCEL)

    async def ask_again(self) -> list[RequestRecord]:
        return await self._ask(self.prompts, Way.LATER)

    def _length(self, block_tokens: int) -> int:
        wanted = max(_SHORT_TOKENS, _BLOCKS * block_tokens + _SHORT_TOKENS // 2)
        return min(
            wanted, NewPrompts(self._context).length(wanted), longest_known_answer_tokens(self._context)
        )

    async def _ask_new_prompts(self) -> bool:
        """Says whether any is known to have hit."""
        self.prompts, hit = [], False
        for written in marked_prompts(self._context, self._count, self._prompt_tokens, _OUTPUT_TOKENS):
            prompt = replace(written, prompt_type=self._name, api=self._api)
            if not await self._ask([prompt], Way.COLD):
                break
            self.prompts.append(prompt)
            cached = await self._ask([prompt] * _REPEATS, Way.CACHED)
            hit |= any(record.cached_tokens for record in cached)
            if self.error:
                break
        return hit

    async def _ask(self, prompts: Iterable[Prompt], way: Way) -> list[RequestRecord]:
        """One at a time. Returns those that were answered."""
        answered = []
        for prompt in prompts:
            if not self._allows(self._prompt_tokens) or (record := await self._send(prompt, way)).error:
                break
            answered.append(record)
        return answered

    async def _send(self, prompt: Prompt, way: Way) -> RequestRecord:
        rank = self._context.fit.survey.experiment_rank
        record = await self._context.client.send(prompt, Role.KNOWN_ANSWER, rank=rank, way=way)
        self.error = record.error
        return record
