"""What every check works with: the server, the workload, and ways to send."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from alh.load.client import Client
from alh.model.records import RequestRecord, Role, Scrape
from alh.probes.result import CannotCheckError, CheckResult
from alh.run.fitting import Fit
from alh.server.dialects import Dialect
from alh.server.metrics import read_counters
from alh.workload.prompt import Prompt
from alh.workload.prompt_files import own_text_tokens

_USUAL_CONTEXT_TOKENS = 4096


def guess_tokens(prompt: Prompt, fit: Fit) -> int:
    text = "".join(prompt.texts)
    if prompt.users_own or fit.plan.spec.prompts:
        return own_text_tokens(text)
    return round(text.count(" ") * fit.tokens_per_word)


def _failure(error: str) -> CannotCheckError:
    return CannotCheckError(f"a request failed ({error}); read the server's log, and probe again")


class Probe(Protocol):
    @property
    def cost_tokens(self) -> int:
        """About the most that it makes the server compute."""

    async def run(self) -> CheckResult:
        """Raises `CannotCheckError` when the experiment cannot be carried out, or `NotApplicableError`."""


@dataclass(frozen=True)
class ProbeContext:
    fit: Fit
    client: Client

    @property
    def context_tokens(self) -> int:
        return self.fit.server.model.max_model_len or _USUAL_CONTEXT_TOKENS

    @property
    def dialect(self) -> Dialect:
        return self.fit.dialect

    async def try_send(self, prompt: Prompt, salt: str | None = None) -> RequestRecord:
        return await self.client.send(
            prompt, Role.PROBE, cache_salt=salt, rank=self.fit.survey.experiment_rank
        )

    async def send(self, prompt: Prompt, salt: str | None = None) -> RequestRecord:
        record = await self.try_send(prompt, salt)
        if record.error:
            raise _failure(record.error)
        return record

    async def send_together(self, prompts: Sequence[Prompt]) -> list[RequestRecord]:
        records = await asyncio.gather(*map(self.try_send, prompts))
        if error := next((record.error for record in records if record.error), None):
            raise _failure(error)
        return records

    async def counters(self) -> Scrape:
        return await read_counters(self.client.transport)
