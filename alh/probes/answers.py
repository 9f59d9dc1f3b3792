"""`answers`: a prompt must get the same answer cold and cached, alone and in a batch, and beside sampled ones."""

from alh.analysis.finding_log import FindingLog
from alh.analysis.sentinels.known_answers import KnownAnswers
from alh.analysis.sentinels.same_token import SameToken
from alh.model.records import Record, RequestRecord, Role
from alh.model.verdict import Evidence
from alh.probes.result import CannotCheckError, CheckResult, NotApplicableError, Status, failed
from alh.probes.two_ways import TwoWays
from alh.run.fitting import Fit


class Answers:
    def __init__(self, fit: Fit) -> None:
        self._finding_log = FindingLog(fit.plan.spec.policy)
        self._known = KnownAnswers(self._finding_log, Evidence.PROBE)
        self._same_token = SameToken(self._finding_log, Evidence.PROBE)
        self._two_ways = TwoWays(fit, fit.client(self._take))

    @property
    def cost_tokens(self) -> int:
        return 2 * self._two_ways.cold_tokens

    async def run(self) -> CheckResult:
        if not self._two_ways.cold_tokens:
            raise NotApplicableError("the workload has no `sentinels.known_answers`")
        await self._two_ways.ask_cold_and_cached()
        for beside_sampled in (False, True):
            if not (self._two_ways.error or self._finding_log.findings):
                await self._two_ways.ask_together(beside_sampled)
        if findings := self._finding_log.findings:
            return failed(findings[0])
        if self._two_ways.error:
            raise CannotCheckError(
                f"a request failed ({self._two_ways.error}); read the server's log, and probe again"
            )
        means = self._known.means or "only their text, as the model got few right and there are no logprobs"
        message = f"answers were alike cold and cached, in a batch and beside sampled requests, by {means}"
        return CheckResult(status=Status.PASS, message=message, notes=self._finding_log.notes)

    def _take(self, record: Record) -> None:
        if isinstance(record, RequestRecord) and record.role is Role.KNOWN_ANSWER:
            self._same_token.add(record, 0.0)
            self._known.add(record, 0.0)
