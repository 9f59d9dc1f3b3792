"""`prefix-hits`: a prompt must hit on its second send, and a shared prefix by its third."""

from dataclasses import dataclass, replace
from random import Random

from alh.analysis.verdict import Signal
from alh.load.client import new_salt
from alh.probes.lab import Lab
from alh.probes.result import CannotCheckError, CheckResult, NotApplicableError, Status, failed, fault
from alh.workload.prompt import Prompt
from alh.workload.sizing import filler_text

_SENDS = 3
_READINGS = 8
_SHORT_TOKENS, _LONG_TOKENS = 1200, 8192
_BLOCKS = 5  # in a prompt, where the context allows
_UNKNOWN_BLOCK_TOKENS = 128
_TAIL_SHARE = 0.1
_CONTEXT_SHARE = 0.85  # leaves room for a tail, the template, and error in tokens per word
_ENOUGH = 0.5  # of the allowed hit. The known faults lose all of it, and a healthy server a block or two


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
        return min(self.hits[self.due_by_send - 1 :]) < _ENOUGH * self.allowed

    def __str__(self) -> str:
        hits = " / ".join(f"{hit:,}" for hit in self.hits)
        return f"{self.what} of {self.tokens:,} tokens hit {hits} on three sends, where {self.allowed:,} are allowed"


@dataclass(frozen=True)
class PrefixHits:
    lab: Lab

    @property
    def cost_tokens(self) -> int:
        return _SENDS * (3 * self._length(_SHORT_TOKENS) + 2 * self._length(_LONG_TOKENS))

    async def run(self) -> CheckResult:
        if not self.lab.fit.survey.caching:
            raise NotApplicableError("prefix caching is switched off on this server")
        experiments = await self._round(self._length(_SHORT_TOKENS))
        if any(sends.missed for sends in experiments):
            # Again, and longer: an eviction is chance, and some releases report smaller blocks than they use.
            experiments = await self._round(self._length(_LONG_TOKENS))
        notes = [await self._boundary_note(), self._shortfall_note(experiments[0])]
        if missed := next(filter(self._is_fault, experiments), None):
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

    @property
    def _block_tokens(self) -> int:
        return self.lab.fit.survey.block_tokens or _UNKNOWN_BLOCK_TOKENS

    async def _is_one_server(self) -> bool:
        """A load balancer has no metrics of a cache, or passes on those of several replicas in turn."""
        endpoint = self.lab.client.transport.endpoint
        if not (self.lab.fit.survey.block_tokens and endpoint.metrics_url.startswith(f"{endpoint.url}/")):
            return False
        readings = [await self.lab.counters("prompt_tokens") or [] for _ in range(_READINGS)]
        return readings == sorted(readings)

    def _length(self, wanted_tokens: int) -> int:
        room = min(self.lab.context_tokens, self.lab.fit.survey.cache_tokens or self.lab.context_tokens)
        return min(max(wanted_tokens, _BLOCKS * self._block_tokens), int(_CONTEXT_SHARE * room))

    def _allowed(self, shared_tokens: int) -> int:
        """Whole blocks only, and EAGLE drops the last: the draft's KV there depends on the next token."""
        return (shared_tokens // self._block_tokens - self.lab.fit.survey.speculating) * self._block_tokens

    def _is_fault(self, sends: _Sends) -> bool:
        at_boundary = sends.tokens % self._block_tokens == 0
        return (replace(sends, due_by_send=_SENDS) if at_boundary else sends).missed

    async def _round(self, tokens: int) -> list[_Sends]:
        if self._allowed(tokens - 1) < self._block_tokens:
            raise CannotCheckError(
                f"the context holds too few blocks of {self._block_tokens:,} tokens for a hit"
            )
        prompt = self._text(tokens)
        length, hits = await self._send([prompt] * _SENDS)
        identical = _Sends("a prompt", length, hits, self._allowed(length - 1), due_by_send=2)
        prefix = self._text(tokens)
        tailed = [prefix + self._text(int(_TAIL_SHARE * tokens)) for _ in range(_SENDS)]
        length, hits = await self._send(tailed)
        shared = length * len(prefix) // len(tailed[0])
        return [identical, _Sends("a shared prefix", shared, hits, self._allowed(shared), due_by_send=_SENDS)]

    def _text(self, tokens: int) -> str:
        """Text that no server has seen, without relying on `cache_salt`."""
        fit = self.lab.fit
        return filler_text(fit.plan.spec.content, Random(new_salt()), int(tokens / fit.tokens_per_word))

    async def _send(self, prompts: list[str] | list[tuple[int, ...]]) -> tuple[int, list[int]]:
        """The first prompt's length, and each one's hit."""
        lengths, hits = [], []
        for content in prompts:
            prompt = Prompt("prefix-hits", None, content if isinstance(content, str) else "", max_tokens=1)
            if not isinstance(content, str):
                prompt = replace(prompt, token_ids=content, api="completions")
            counters = "cache_queried_tokens", "cache_hit_tokens"
            before = None if self.lab.fit.survey.reports_cached_tokens else await self.lab.counters(*counters)
            record = await self.lab.send(prompt)
            if not record.prompt_tokens:
                raise CannotCheckError("the server does not count prompt tokens")
            lengths.append(record.prompt_tokens)
            if record.cached_tokens is None:
                hits.append(
                    _hit_from_counters(before, await self.lab.counters(*counters), record.prompt_tokens)
                )
            else:
                hits.append(record.cached_tokens)
        return lengths[0], hits

    async def _boundary_note(self) -> str | None:
        blocks = self._length(_SHORT_TOKENS) // self._block_tokens
        # Ids give an exact length. These are in every vocabulary.
        ids = tuple(Random(new_salt()).choices(range(32, 256), k=blocks * self._block_tokens))
        try:
            length, hits = await self._send([ids] * _SENDS)
        except CannotCheckError:
            return None
        if hits[1] or not hits[2]:
            return None
        return f"A prompt of exactly {blocks} blocks ({length:,} tokens) first hit on its third send."

    def _shortfall_note(self, sends: _Sends) -> str | None:
        if sends.hits[-1] >= sends.allowed or not self.lab.fit.survey.block_tokens:
            return None
        return f"A repeated prompt hit {sends.allowed - sends.hits[-1]:,} tokens fewer than its blocks allow."


def _hit_from_counters(before: list[float] | None, after: list[float] | None, prompt_tokens: int) -> int:
    """Older releases send null for a miss, so a cache that never hits looks like a flag that is off."""
    if before and after:
        queried, hit = (now - then for now, then in zip(after, before, strict=True))
        if queried == prompt_tokens or (queried > prompt_tokens and not hit):
            return int(hit)
    raise CannotCheckError(
        "responses have no count of cached tokens, and the counters cannot stand in for it; start vLLM with "
        "--enable-prompt-tokens-details"
    )
