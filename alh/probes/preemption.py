"""`preemption`: overfill the KV cache, and compare the text with the same prompts run alone.

It evicts everything that the server had cached.
"""

import asyncio
import math
from dataclasses import dataclass

import numpy as np
from scipy.stats import fisher_exact

from alh.load.client import new_salt
from alh.model.counters import rises
from alh.model.verdict import Signal
from alh.probes.context import ProbeContext
from alh.probes.known_answers import known_answer_prompts, longest_known_answer_tokens
from alh.probes.result import CannotCheckError, CheckResult, Status, failed, fault
from alh.workload.prompt import Prompt

# Prompts in the cache at once. First few, so that a small --max-num-seqs can fill it. Then more, for hybrid
# models: a prefill takes more room there than the decoding after it, which leaves room for few to grow.
_FIT_TOGETHER = (3, 7)
_CONTEXT_SHARE = 0.6
_LEAST_PROMPT_TOKENS = 64
_MOST_REQUESTS = 256
_ROUNDS = 4
_LEVEL = 0.01
_TURNED_AWAY = ("HTTP 429", "HTTP 503", "timed out")  # by a limit or a long queue, which is no fault


@dataclass(frozen=True)
class Preemption:
    context: ProbeContext

    @property
    def cost_tokens(self) -> int:
        rounds = [count * (prompt + output) for count, prompt, output in map(self._shape, _FIT_TOGETHER)]
        return 2 * sum(rounds) + (2 * _ROUNDS - 1) * max(rounds)

    def _shape(self, fit_together: int) -> tuple[int, int, int]:
        """Twice the prompts that the cache can hold. Those that get in then outgrow it."""
        cache_tokens = self.context.fit.survey.cache_tokens or 0
        longest = min(
            int(_CONTEXT_SHARE * self.context.context_tokens), longest_known_answer_tokens(self.context)
        )
        prompt_tokens = max(_LEAST_PROMPT_TOKENS, min(longest, int(cache_tokens / (fit_together + 0.5))))
        together = max(1, cache_tokens // prompt_tokens)
        output_tokens = min(prompt_tokens // 2, max(_LEAST_PROMPT_TOKENS, 3 * prompt_tokens // together))
        return min(2 * together + 2, _MOST_REQUESTS), prompt_tokens, output_tokens

    async def run(self) -> CheckResult:
        for shape in dict.fromkeys(map(self._shape, _FIT_TOGETHER)):
            if result := await self._overfill(known_answer_prompts(self.context, *shape)):
                return result
        raise CannotCheckError(
            f"{shape[0]} requests at once caused no preemption; "
            f"start the server with a larger {self.context.dialect.sequences_flag}, or a smaller cache"
        )

    async def _overfill(self, prompts: list[Prompt]) -> CheckResult | None:
        """None if nothing was preempted."""
        before = await self.context.counters()
        if before.preemptions is None or not self.context.fit.survey.cache_tokens:
            raise CannotCheckError(
                "/metrics does not give the cache's size and the count of preemptions; name a worker's --metrics-url"
            )
        alone = [(await self.context.send(prompt)).text_crc for prompt in prompts]
        crowded: list[bool] = []
        roomy: list[bool] = []
        for _ in range(_ROUNDS):
            records = await asyncio.gather(*(self.context.try_send(prompt, new_salt()) for prompt in prompts))
            errors = [record.error for record in records if record.error]
            if errors and all(error.startswith(_TURNED_AWAY) for error in errors):
                raise CannotCheckError(
                    f"the server would not take {len(prompts)} requests at once ({errors[0]}); "
                    "probe the replica itself, past any gateway"
                )
            if errors:
                message = (
                    f"{len(errors)} of {len(prompts)} requests failed only on a full cache ({errors[0]})"
                )
                return failed(fault(Signal.ERRORS, message, 0.0, len(errors) / len(prompts)))
            preemptions = rises(before, await self.context.counters()).get("preemptions")
            if not preemptions:
                return None
            crowded += [record.text_crc != text for record, text in zip(records, alone, strict=True)]
            if not any(crowded):
                message = f"all {len(prompts)} texts were unchanged through {preemptions:.0f} preemptions"
                return CheckResult(status=Status.PASS, message=message)
            roomy += await self._changed_with_room(prompts, alone)
        return _judge(crowded, roomy)

    async def _changed_with_room(self, prompts: list[Prompt], alone: list[int | None]) -> list[bool]:
        """The control: batching alone changes some texts on a GPU."""
        size = math.ceil(len(prompts) / 4)  # fills about half of the cache
        records = []
        for start in range(0, len(prompts), size):
            records += await self.context.send_together(prompts[start : start + size])
        return [record.text_crc != text for record, text in zip(records, alone, strict=True)]


def _judge(crowded: list[bool], roomy: list[bool]) -> CheckResult:
    message = f"{sum(crowded)} of {len(crowded)} texts changed under preemption, and {sum(roomy)} in batches with room"
    table = np.array([[changed.count(True), changed.count(False)] for changed in (crowded, roomy)])
    if fisher_exact(table, alternative="greater").pvalue <= _LEVEL:
        return failed(
            fault(Signal.OUTPUT, message, 1 - sum(roomy) / len(roomy), 1 - sum(crowded) / len(crowded))
        )
    if sum(crowded) > sum(roomy) + 1 or sum(roomy) > len(roomy) / 4:
        raise CannotCheckError(
            f"{message}; that does not tell damage from chance, so probe again when the server is idle"
        )
    return CheckResult(status=Status.PASS, message=message)
