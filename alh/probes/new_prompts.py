"""Prompts that no server has seen, sized in its blocks, and how much of each hits its cache."""

from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from alh.load.client import new_salt
from alh.model.counters import Rises, rises
from alh.model.records import RequestRecord
from alh.probes.context import ProbeContext
from alh.probes.result import CannotCheckError
from alh.run.fitting import DECODE_NODE
from alh.workload.prompt import Prompt
from alh.workload.sizing import filler_text

SHORT_TOKENS = 1200
ENOUGH = 0.5  # of the allowed hit. The known faults lose all of it, and a healthy server a block or two
_TRIES = 8
_SHED = ("HTTP 429", "HTTP 502", "HTTP 503")
_BLOCKS = 5  # in a prompt, where the context allows
_UNKNOWN_BLOCK_TOKENS = 128
_CONTEXT_SHARE = 0.85  # leaves room for a tail, the template, and error in tokens per word


@dataclass(frozen=True)
class NewPrompts:
    context: ProbeContext

    @property
    def block_tokens(self) -> int:
        return self.context.fit.survey.block_tokens or _UNKNOWN_BLOCK_TOKENS

    def length(self, wanted_tokens: int) -> int:
        room = min(
            self.context.context_tokens, self.context.fit.survey.cache_tokens or self.context.context_tokens
        )
        return min(max(wanted_tokens, _BLOCKS * self.block_tokens), int(_CONTEXT_SHARE * room))

    def allowed(self, shared_tokens: int) -> int:
        """Whole blocks only, and EAGLE drops the last: the draft's KV there depends on the next token."""
        return (shared_tokens // self.block_tokens - self.context.fit.survey.speculating) * self.block_tokens

    def text(self, tokens: int) -> str:
        """Text that no server has seen, without relying on `cache_salt`."""
        fit = self.context.fit
        return filler_text(fit.plan.spec.content, Random(new_salt()), int(tokens / fit.tokens_per_word))

    async def send(self, prompts: list[str] | list[tuple[int, ...]]) -> tuple[int, list[int]]:
        """The first prompt's length, and each one's hit."""
        if self.context.fit.survey.hits_new_prompts:
            raise CannotCheckError(DECODE_NODE)
        lengths, hits = [], []
        for content in prompts:
            prompt = Prompt("prefix-hits", None, content if isinstance(content, str) else "", max_tokens=1)
            if not isinstance(content, str):
                prompt = replace(prompt, token_ids=content, api="completions")
            before = None if self.context.fit.survey.reports_cached_tokens else await self.context.counters()
            record = await self._answered(prompt)
            if not record.prompt_tokens:
                raise CannotCheckError(
                    "the server does not count prompt tokens; let its streams carry `usage`"
                )
            lengths.append(record.prompt_tokens)
            if record.cached_tokens is None:
                risen = rises(before, await self.context.counters()) if before else {}
                hits.append(_hit_from_counters(risen, record.prompt_tokens, self.context))
            else:
                hits.append(record.cached_tokens)
        return lengths[0], hits

    async def _answered(self, prompt: Prompt) -> RequestRecord:
        """A request that a gateway shed has met no cache, so it can go again."""
        for _ in range(_TRIES):
            if not (record := await self.context.try_send(prompt)).error:
                return record
            if not record.error.startswith(_SHED):
                break
        raise CannotCheckError(f"a request failed ({record.error}); read the server's log")


def _hit_from_counters(risen: Rises, prompt_tokens: int, context: ProbeContext) -> int:
    """Older releases send null for a miss, so a cache that never hits looks like a flag that is off."""
    queried, hit = risen.get("cache_queried_tokens", 0), risen.get("cache_hit_tokens")
    if hit is not None and (queried == prompt_tokens or (queried > prompt_tokens and not hit)):
        return int(hit)
    raise CannotCheckError(
        "responses have no count of cached tokens, and the counters cannot stand in for it; "
        + context.dialect.cached_tokens_advice
    )
