"""`sampling`: a near-certain answer must survive a temperature above 0."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from alh.model.verdict import Signal
from alh.probes.context import ProbeContext
from alh.probes.known_answers import known_answer_prompts
from alh.probes.result import CheckResult, NotApplicableError, Status, failed, fault
from alh.report.live import Forecast
from alh.workload.spec import is_canary

_PROMPTS = 16
_ENOUGH_PROMPTS = 8
_PROMPT_TOKENS = 300
_OUTPUT_TOKENS = 24
# At 0.3, a token that leads its rival by 9 to 1 is lost once in 1,500 draws.
_TEMPERATURE = 0.3
_WRONG_SHARE = 1 / 3


@dataclass(frozen=True)
class Sampling:
    context: ProbeContext
    say: Callable[[str], None]

    @property
    def cost_tokens(self) -> int:
        return 2 * _PROMPTS * (_PROMPT_TOKENS + _OUTPUT_TOKENS)

    async def run(self) -> CheckResult:
        answers = []
        forecast = Forecast(self.say, self.context.client.clock.now)
        for done, prompt in enumerate(
            known_answer_prompts(self.context, _PROMPTS, _PROMPT_TOKENS, _OUTPUT_TOKENS), 1
        ):
            # A prompt that greedy decoding gets wrong is not a certain one for this model.
            if (await self.context.send(prompt)).answer_correct:
                answers.append(
                    (await self.context.send(replace(prompt, temperature=_TEMPERATURE))).answer_correct
                )
            forecast.advance(done, _PROMPTS)
        if len(answers) < _ENOUGH_PROMPTS:
            message = (
                f"even greedy decoding gave the expected text for only {len(answers)} of {_PROMPTS} prompts"
            )
            if is_canary(self.context.fit.server.model.id):  # which is known to be able to
                return failed(fault(Signal.OUTPUT, message, 1.0, len(answers) / _PROMPTS))
            raise NotApplicableError(message)
        right = answers.count(True)
        message = f"{right} of {len(answers)} near-certain answers were right at temperature {_TEMPERATURE}"
        if len(answers) - right >= _WRONG_SHARE * len(answers):
            return failed(fault(Signal.OUTPUT, f"only {message}, and all at 0", 1.0, right / len(answers)))
        return CheckResult(status=Status.PASS, message=message)
