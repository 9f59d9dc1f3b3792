"""The policy's SLOs, each on all the traffic of a run."""

from collections.abc import Iterator

from alh.analysis.checks.check import Check
from alh.analysis.coverage import checked, not_applicable, unchecked
from alh.analysis.windows.meter import Attainment
from alh.durations import format_latency
from alh.model.verdict import Coverage, Evidence, Shape, Signal


class Slos(Check):
    signal = Signal.SLO

    def _conclude(self, now_s: float) -> Iterator[Coverage]:
        if not self._policy.slos:
            yield not_applicable(self.signal, "None is set.")
            return
        if self._policy.resolve_alerts:  # a percentile of months would neither page in time nor resolve
            yield not_applicable(self.signal, "In a watch they give the goodput, and raise no alert.")
            return
        attainments = list(self._run.meter.attainments())
        if missed := [each for each in attainments if _is_missed(each)]:
            self._report(
                now_s,
                " ".join(f"{_reading(each)}, over its limit of {_limit(each)}." for each in missed),
                Evidence.TRAFFIC,
                onset_s=0.0,
                shape=Shape.LEVEL,
                baseline=missed[0].slo.limit_s,
                current=missed[0].value_s,
            )
        for each in attainments:
            slo = each.slo
            if each in missed or each.samples >= slo.least_samples:
                yield checked(self.signal, f"{_reading(each)}, against a limit of {_limit(each)}.")
            elif each.samples:
                detail = (
                    f"{slo} needs {slo.least_samples:,} samples and has {each.samples:,}; run for longer."
                )
                yield unchecked(self.signal, detail)
            else:
                detail = f"No request shows its {slo.timing.label}, so {slo} cannot be judged; leave it out."
                yield unchecked(self.signal, detail)


def _is_missed(each: Attainment) -> bool:
    """With too few samples, two misses are already more than the full number would allow a high percentile."""
    is_sure = each.samples >= each.slo.least_samples or (
        each.misses >= 2 and (each.slo.percentile or 0) >= 90
    )
    return is_sure and each.value_s > each.slo.limit_s


def _reading(each: Attainment) -> str:
    return f"{each.slo.name} is {format_latency(each.value_s)}"


def _limit(each: Attainment) -> str:
    return format_latency(each.slo.limit_s)
