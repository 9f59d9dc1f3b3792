"""`prefix-hits`: a prompt must hit on its second send, and a shared prefix by its third."""

from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

from alh.load.client import new_salt
from alh.model.counters import rises
from alh.model.verdict import Signal
from alh.probes.caches import MOST_CACHES, count_healthy_caches
from alh.probes.context import ProbeContext
from alh.probes.new_prompts import ENOUGH, SHORT_TOKENS, NewPrompts
from alh.probes.result import CannotCheckError, CheckResult, NotApplicableError, Status, failed, fault

_SENDS = 3
_READINGS = 8
_LONG_TOKENS = 8192
_TAIL_SHARE = 0.1


@dataclass(frozen=True)
class _Sends:
    """One experiment: the tokens that each send hit, and the most that the second and third could."""

    what: str
    tokens: int
    hits: list[int]
    allowed: int
    due_by_send: int

    @property
    def missed(self) -> bool:
        return min(self.hits[self.due_by_send - 1 :]) < ENOUGH * self.allowed

    def __str__(self) -> str:
        hits = " / ".join(f"{hit:,}" for hit in self.hits)
        return f"{self.what} of {self.tokens:,} tokens hit {hits} on three sends, where {self.allowed:,} are allowed"


@dataclass(frozen=True)
class PrefixHits:
    context: ProbeContext

    @property
    def _prompts(self) -> NewPrompts:
        return NewPrompts(self.context)

    @property
    def cost_tokens(self) -> int:
        short, long = map(self._prompts.length, (SHORT_TOKENS, _LONG_TOKENS))
        return _SENDS * (3 * short + 2 * long) + MOST_CACHES * short

    async def run(self) -> CheckResult:
        if not self.context.fit.survey.caching:
            raise NotApplicableError("prefix caching is switched off on this server")
        experiments = await self._round(self._prompts.length(SHORT_TOKENS))
        if any(sends.missed for sends in experiments):
            # Again, and longer: an eviction is chance, and some releases report smaller blocks than they use.
            experiments = await self._round(self._prompts.length(_LONG_TOKENS))
        notes = [await self._boundary_note(), self._shortfall_note(experiments[0])]
        if missed := next(filter(self._is_fault, experiments), None):
            if caches := await count_healthy_caches(self._prompts):
                message = (
                    f"the server chooses among about {caches} caches, and each hits what it has been sent"
                )
                return CheckResult(status=Status.PASS, message=message)
            if not await self._is_one_server():
                raise CannotCheckError(f"{missed}, but a load balancer would explain that; probe one replica")
            worst = min(missed.hits[missed.due_by_send - 1 :])
            return failed(
                fault(
                    Signal.CACHE_HIT_RATE, str(missed), missed.allowed / missed.tokens, worst / missed.tokens
                )
            )
        message = "; ".join(map(str, experiments))
        return CheckResult(status=Status.PASS, message=message, notes=[note for note in notes if note])

    async def _is_one_server(self) -> bool:
        """A load balancer has no counters of an engine, or passes on those of several replicas in turn."""
        endpoint, fit = self.context.client.transport.endpoint, self.context.fit
        has_choice = fit.server.front and len(fit.server.front.workers) != 1
        is_an_engine = (fit.survey.block_tokens or fit.survey.has_counters) and not has_choice
        if not (is_an_engine and endpoint.metrics_url.startswith(f"{endpoint.url}/")):
            return False
        readings = [await self.context.counters() for _ in range(_READINGS)]
        return all(a.prompt_tokens is None or "prompt_tokens" in rises(a, b) for a, b in pairwise(readings))

    def _is_fault(self, sends: _Sends) -> bool:
        at_boundary = sends.tokens % self._prompts.block_tokens == 0
        return (replace(sends, due_by_send=_SENDS) if at_boundary else sends).missed

    async def _round(self, tokens: int) -> list[_Sends]:
        if self._prompts.allowed(tokens - 1) < self._prompts.block_tokens:
            raise NotApplicableError(
                f"the context holds too few blocks of {self._prompts.block_tokens:,} tokens for a hit"
            )
        prompt = self._prompts.text(tokens)
        length, hits = await self._prompts.send([prompt] * _SENDS)
        identical = _Sends("a prompt", length, hits, self._prompts.allowed(length - 1), due_by_send=2)
        prefix = self._prompts.text(tokens)
        tailed = [prefix + self._prompts.text(int(_TAIL_SHARE * tokens)) for _ in range(_SENDS)]
        length, hits = await self._prompts.send(tailed)
        shared = length * len(prefix) // len(tailed[0])
        return [
            identical,
            _Sends("a shared prefix", shared, hits, self._prompts.allowed(shared), due_by_send=_SENDS),
        ]

    async def _boundary_note(self) -> str | None:
        blocks = self._prompts.length(SHORT_TOKENS) // self._prompts.block_tokens
        # Ids give an exact length. These are in every vocabulary.
        ids = tuple(Random(new_salt()).choices(range(32, 256), k=blocks * self._prompts.block_tokens))
        try:
            length, hits = await self._prompts.send([ids] * _SENDS)
        except CannotCheckError:
            return None
        if hits[1] or not hits[2]:
            return None
        return f"A prompt of exactly {blocks} blocks ({length:,} tokens) first hit on its third send."

    def _shortfall_note(self, sends: _Sends) -> str | None:
        if sends.hits[-1] >= sends.allowed or not self.context.fit.survey.block_tokens:
            return None
        return f"A repeated prompt hit {sends.allowed - sends.hits[-1]:,} tokens fewer than its blocks allow."
