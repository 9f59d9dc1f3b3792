"""`step-time`: the time of a verify step with 40 requests in the batch, greedy against sampled."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

import msgspec
from msgspec.structs import replace

from alh.errors import UsageError
from alh.files.text import read_text
from alh.model.verdict import Signal
from alh.probes.context import ProbeContext
from alh.probes.known_answers import known_answer_prompts
from alh.probes.result import CannotCheckError, CheckName, CheckResult, ProbeVerdict, Status, fault
from alh.workload.prompt import Prompt

_CONCURRENCY = 40
_PROMPT_TOKENS = 256
_OUTPUT_TOKENS = 128
_ROUNDS = 5  # after one that warms the cache and compiles kernels
_SAMPLER_SHARE = 0.3
_BASELINE_BYTES = 1024 * 1024


@dataclass(frozen=True)
class StepBaseline:
    model: str
    step_s: dict[str, float]

    @classmethod
    def read(cls, path: Path) -> "StepBaseline":
        try:
            earlier = msgspec.json.decode(read_text(path, _BASELINE_BYTES, "baseline"), type=ProbeVerdict)
            figures = earlier.checks[CheckName.STEP_TIME].figures
            return cls(earlier.model, {mode: figures[f"{mode}_step_s"] for mode in ("greedy", "sampled")})
        except (msgspec.DecodeError, KeyError):
            raise UsageError(
                f"{path} has no step times; save them with `alh probe --check step-time --json`"
            ) from None


@dataclass(frozen=True)
class StepTime:
    context: ProbeContext
    baseline: StepBaseline | None = None

    def __post_init__(self) -> None:
        if self.baseline and self.baseline.model != (model := self.context.fit.server.model.id):
            raise UsageError(f"the baseline timed {self.baseline.model!r}, and this server has {model!r}")

    @property
    def cost_tokens(self) -> int:
        return 2 * (_ROUNDS + 1) * _CONCURRENCY * (_PROMPT_TOKENS + _OUTPUT_TOKENS)

    async def run(self) -> CheckResult:
        prompts = known_answer_prompts(self.context, _CONCURRENCY, _PROMPT_TOKENS, _OUTPUT_TOKENS)
        times: dict[str, list[float]] = {"greedy": [], "sampled": []}
        for _ in range(_ROUNDS + 1):  # in turns, so that other load falls on both alike
            times["greedy"].append(await self._step_s(prompts))
            times["sampled"].append(
                await self._step_s([replace(prompt, temperature=1.0) for prompt in prompts])
            )
        least_growth = self.context.fit.plan.spec.policy.minimum_effect.time_per_output_token
        return judge({mode: rounds[1:] for mode, rounds in times.items()}, self.baseline, least_growth)

    async def _step_s(self, prompts: list[Prompt]) -> float:
        times = []
        for record in await self.context.send_together(prompts):
            # Counts steps with no draft too, which the server's own count leaves out.
            steps = (record.output_tokens or 0) - 1 - (record.accepted_tokens or 0)
            counted = record.accepted_tokens is not None or not self.context.fit.survey.speculating
            if counted and steps > 0 and record.latency_s and record.ttft_s:
                times.append((record.latency_s - record.ttft_s) / steps)
        if len(times) < len(prompts) / 2:
            raise CannotCheckError(
                f"too few responses say how many steps they took; {self.context.dialect.counts_advice}"
            )
        return median(times)


def judge(times: dict[str, list[float]], baseline: StepBaseline | None, least_growth: float) -> CheckResult:
    """`times` has the seconds of a step in each round, by mode."""
    greedy_s, sampled_s = median(times["greedy"]), median(times["sampled"])
    message = f"a step takes {greedy_s * 1000:.2f} ms greedy and {sampled_s * 1000:.2f} ms sampled"

    # Noise only ever adds time, so a mode is slow only if even its quickest round was.
    findings = []
    if 1 - greedy_s / min(times["sampled"]) > _SAMPLER_SHARE:
        share = f"{message}, so the sampler takes {1 - greedy_s / sampled_s:.0%} of it"
        findings.append(fault(Signal.TIME_PER_OUTPUT_TOKEN, share, greedy_s, sampled_s))
    for mode, earlier_s in baseline.step_s.items() if baseline else ():
        if min(times[mode]) > (1 + least_growth) * earlier_s:
            now_s = median(times[mode])
            slower = f"a {mode} step takes {now_s * 1000:.2f} ms, against {earlier_s * 1000:.2f} ms in the baseline"
            findings.append(fault(Signal.TIME_PER_OUTPUT_TOKEN, slower, earlier_s, now_s))
    return CheckResult(
        status=Status.FAIL if findings else Status.PASS,
        message=message,
        findings=findings,
        figures={"greedy_step_s": greedy_s, "sampled_step_s": sampled_s},
    )
