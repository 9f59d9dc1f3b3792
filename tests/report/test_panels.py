import numpy as np
import pytest
from msgspec.structs import replace

from alh.analysis.windows.table import MAX_KEYS
from alh.model.records import Event, EventKind, RequestRecord, Role, Scrape
from alh.model.verdict import Evidence, Signal
from alh.report.bins import BINS
from alh.report.panels import acceptance_by_position, overall_panels, sentinel_panel, type_panel
from alh.report.timeline import Sums
from tests.report.sample_verdicts import full_run, timeline_of, verdict_on
from tests.store.sample_runs import START, traffic

VERDICT = verdict_on(["a", "b"], ["a"])
[REQUEST] = traffic(1)


def lines(timeline):
    panels = overall_panels(timeline, VERDICT)
    return {(panel.title, line.label): line.series.values for panel in panels for line in panel.lines}


def test_charts_show_the_runs_own_figures():
    timeline = timeline_of(full_run(["a", "b"]))
    drawn = lines(timeline)
    assert drawn["Prefix-cache hit rate", "cached"] == pytest.approx(0.8)
    assert drawn["Time to first token", "median"] == pytest.approx(0.05, rel=0.015)
    assert drawn["Time per output token", "95th percentile"] == pytest.approx(0.2 / 40, rel=0.015)
    assert drawn["Requests per second", "sent"] == pytest.approx(5, rel=0.1)
    assert drawn["Engine memory", "all processes"] == pytest.approx(1e9)
    assert acceptance_by_position(timeline.bins)["last third"] == pytest.approx(np.array([10, 7, 5, 4]) / 13)
    assert type_panel("a", timeline, VERDICT).lines[0].series.values[[0, -1]] == pytest.approx(
        [3, 2.55], abs=0.1
    )
    sentinels, twins = sentinel_panel("a", timeline, VERDICT).lines
    assert sentinels.series.values == pytest.approx(3 - np.arange(6) / 13)
    assert twins.series.values == pytest.approx(3)


def test_acceptance_pools_counts_of_successful_traffic_only():
    records = [
        replace(REQUEST, spec_steps=1, accepted_tokens=4),
        replace(REQUEST, spec_steps=9, accepted_tokens=6),
        replace(REQUEST, role=Role.WARMUP),
        replace(REQUEST, error="cut short"),
    ]
    assert type_panel("a", timeline_of(records), VERDICT).lines[0].series.values.tolist() == [2.0]


def test_a_sentinel_alert_does_not_lend_its_baseline_to_the_traffic():
    timeline = timeline_of([replace(REQUEST, accepted_tokens=13)])
    by_sentinels = replace(VERDICT, findings=[replace(VERDICT.findings[0], evidence=Evidence.SENTINELS)])
    assert type_panel("a", timeline, VERDICT).baseline == 3.0
    assert type_panel("a", timeline, by_sentinels).baseline == 2.0


def test_a_round_is_drawn_when_it_has_every_prompt_however_often():
    rounds = [[0, 1, 0, 1, 0], [0], [0, 1]]
    records = [
        replace(REQUEST, role=Role.SENTINEL, sweep=sweep, prompt_id=prompt, accepted_tokens=13 + 26 * prompt)
        for sweep, prompts in enumerate(rounds)
        for prompt in prompts
    ]
    assert sentinel_panel("a", timeline_of(records), VERDICT).lines[0].series.values.tolist() == [3.0, 3.0]


def test_a_gap_stays_a_gap():
    records = [record for record in traffic(3000) if not 200 < record.timestamp - START < 400]
    series = type_panel("a", timeline_of(records), VERDICT).lines[0].series
    assert np.isnan(series.values[(series.times_s > 240) & (series.times_s < 360)]).all()
    assert np.isfinite(series.values[series.times_s < 160]).all()


def test_scrapes_alone_are_drawn_across_a_counter_reset():
    scrapes = [
        Scrape(
            observed_at=START + 15 * i, engine=engine, spec_steps=i % 20 * steps, accepted_tokens=i % 20 * 20
        )
        for i in range(40)
        for engine, steps in (("0", 10), ("1", 30))
    ]
    values = lines(timeline_of(scrapes[:31], scrapes[31:]))["Acceptance length", "traffic"]
    assert values[np.isfinite(values)] == pytest.approx(2.0)


def test_an_outage_and_held_kv_blocks_are_marked_on_their_charts():
    scrapes = [
        Scrape(observed_at=START + 15 * i, error="timed out")
        if i >= 20
        else Scrape(
            observed_at=START + 15 * i,
            kv_cache_usage=0.5,
            finished_requests=30 * i,
            http_server_errors=15 * i,
        )
        for i in range(40)
    ]
    signals = Signal.AVAILABILITY, Signal.KV_CACHE_USAGE
    findings = [
        replace(VERDICT.findings[0], signal=signal, baseline=None, current=None) for signal in signals
    ]
    panels = overall_panels(timeline_of(scrapes), replace(VERDICT, findings=findings))
    marked = {panel.title: [alert.signal for alert in panel.alerts] for panel in panels}
    assert (*marked["Readings of /metrics"], *marked["KV cache in use"]) == signals
    drawn = lines(timeline_of(scrapes))
    assert list(drawn["Readings of /metrics", "succeeded"][[0, -1]]) == [1, 0]
    assert np.nanmean(drawn["Requests per second", "failed"]) == pytest.approx(1)
    assert ("Readings of /metrics", "succeeded") not in lines(timeline_of(scrapes[:20]))


def test_a_long_run_takes_bounded_memory_and_loses_no_request():
    def hour(number):
        at = START + 3600 * number
        return [
            replace(REQUEST, timestamp=at),
            replace(REQUEST, timestamp=at, role=Role.SENTINEL, sweep=number),
            Event(observed_at=at, kind=EventKind.NOTICE),
        ]

    timeline = timeline_of(
        *([r for n in range(24 * day, 24 * day + 24) for r in hour(n)] for day in range(30))
    )
    table = timeline.bins.table((Sums.ACCEPTANCE, "a"))
    assert table.shape[1] <= BINS
    assert table[0].sum() == timeline.event_count == 720
    assert len(timeline.events) == 200
    sweeps = list(timeline.sweeps["a", Role.SENTINEL])
    assert (len(sweeps), sweeps[0], sweeps[-1]) == (400, 0, 719)


def test_unsent_requests_and_a_traces_sure_hits_have_lines_of_their_own():
    sent = [replace(record, expected_hit_tokens=300) for record in traffic(3000)]
    unsent = [RequestRecord(timestamp=record.timestamp, role=Role.UNSENT) for record in sent[::2]]
    drawn = lines(timeline_of(sent + unsent))
    assert drawn["Requests per second", "sent"] == pytest.approx(5, rel=0.1)
    assert drawn["Requests per second", "not sent"] == pytest.approx(2.5, rel=0.1)
    assert drawn["Prefix-cache hit rate", "sure to hit"] == pytest.approx(0.3)


def test_a_type_for_each_user_takes_bounded_memory_and_spares_the_busy_ones():
    users = [f"user-{number}" for number in range(2 * MAX_KEYS)]
    timeline = timeline_of(traffic(10, ["busy"]), traffic(len(users), users))
    assert timeline.bins.table((Sums.ACCEPTANCE, "busy"))[0].sum() == 10
    assert sum((Sums.ACCEPTANCE, name) in timeline.bins for name in users) < MAX_KEYS
