"""What the latest verdict covered: counts for each signal, and a series for each of the first gaps."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from prometheus_client.core import Metric

from alh.alerts.labels import label_value
from alh.analysis.coverage import gaps
from alh.exporter.families import family
from alh.model.verdict import Coverage, CoverageState, Signal
from alh.report.coverage import worst_smallest_change

MAX_GAPS_PER_SIGNAL = 20


def coverage_families(coverage: Sequence[Coverage]) -> list[Metric]:
    """An entry's `detail` is no label: its figures move, and each new text would be a new series."""
    counts = Counter((entry.signal, entry.state) for entry in coverage)
    signals = dict.fromkeys(signal for signal, _ in counts)
    checked = [entry for entry in coverage if entry.state is CoverageState.CHECKED]
    return [
        family(
            "alh_coverage",
            "How many hot types, replicas or whole runs have the signal in this state.",
            ["signal", "state"],
            (([s.value, state.value], counts[s, state]) for s in signals for state in CoverageState),
        ),
        family(
            "alh_coverage_gap",
            "1 for what is unchecked and forbids a pass.",
            ["signal", "prompt_type", "source"],
            ((labels, 1) for signal in signals for labels in _first_gaps(coverage, signal)),
        ),
        family(
            "alh_coverage_smallest_change_ratio",
            "The change that would have been caught wherever the signal was checked.",
            ["signal"],
            (([s.value], worst_smallest_change([e for e in checked if e.signal is s])) for s in signals),
        ),
    ]


def _first_gaps(coverage: Sequence[Coverage], signal: Signal) -> list[tuple[str, str, str]]:
    labels = dict.fromkeys(
        (signal.value, label_value(entry.prompt_type), label_value(entry.source))
        for entry in gaps(coverage)
        if entry.signal is signal
    )
    return list(islice(labels, MAX_GAPS_PER_SIGNAL))
