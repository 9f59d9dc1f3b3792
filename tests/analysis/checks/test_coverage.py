"""A pass is earned: what a run's requests must show for one."""

import pytest

from alh.analysis.checks.hits import CacheHits
from alh.analysis.checks.output import Output
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Pulse
from alh.model.verdict import Signal
from tests.analysis.replicas import gaps, replica
from tests.analysis.soaks import HOT, NAMES, START, Server, Soak, found, verdict_of
from tests.analysis.test_detector import requests

PULSE = Pulse(observed_at=START, in_flight=1, silent_s=0)


def log(count=3000, **fields):
    usual = {"prompt_type": lambda i: f"t{i % 4}", "prompt_tokens": 900, "cached_tokens": 800, "ttft_s": 0.01}
    return requests(count, **usual | fields)


def test_a_soak_covers_each_signal_and_each_hot_type():
    verdict = Soak(Server()).verdict
    assert {entry.signal for entry in verdict.coverage} == set(Signal)
    lengths = {c.prompt_type: c.smallest_change for c in verdict.coverage if c.signal == "acceptance_length"}
    assert len(lengths) >= 3 and set(lengths) <= set(NAMES[:HOT])
    assert max(lengths.values()) == verdict.ruled_out_loss


def test_a_watch_covers_each_signal_on_each_replica():
    coverage = verdict_of(replica(10) + replica(10, source="b")).coverage
    assert {(c.signal, c.source) for c in coverage} >= {
        (s, r) for s in Signal if s not in ("output", "slo") for r in "ab"
    }


def test_a_check_that_forgets_a_case_cannot_pass(monkeypatch):
    monkeypatch.setattr(Output, "_conclude", lambda *_: [])
    verdict = verdict_of(log())
    assert (verdict.verdict, gaps(verdict)) == ("inconclusive", {("output", None)})


def test_a_check_that_forgets_a_hot_type_cannot_pass(monkeypatch):
    conclude = CacheHits._conclude
    monkeypatch.setattr(CacheHits, "_conclude", lambda *given: list(conclude(*given))[1:])
    assert gaps(verdict_of(log())) == {("cache_hit_rate", "t0")}


def test_a_log_in_which_nothing_can_be_judged_does_not_pass():
    verdict = verdict_of(requests(400, latency_s=None, spec_steps=None, accepted_tokens=None))
    assert (verdict.verdict, "column names" in verdict.summary) == ("inconclusive", True)


def test_a_signal_that_only_warns_gates_nothing_but_the_run_itself_does():
    policy = Policy(warn_only=(Signal.CACHE_HIT_RATE, Signal.AVAILABILITY))
    assert verdict_of(log(cached_tokens=0)).verdict == "inconclusive"
    assert verdict_of(log(cached_tokens=0), policy).verdict == "pass"
    interrupted = Event(observed_at=START + 400, kind=EventKind.INTERRUPTED)
    assert verdict_of([*log(), interrupted], policy).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("column", "value", "signal"),
    [
        ("spec_steps", 13, "acceptance_length"),
        ("cached_tokens", 800, "cache_hit_rate"),
        ("ttft_s", 0.01, "time_to_first_token"),
        ("latency_s", 0.05, "time_per_output_token"),
    ],
)
@pytest.mark.parametrize(
    ("is_empty", "where"),
    [
        (lambda i: i > 2500, None),
        (lambda i: 1000 < i < 2000, None),
        (lambda i: i > 2000 and i % 4 == 1, "t1"),
    ],
    ids=["at the end", "for a while", "on one type"],
)
def test_a_column_that_goes_empty_never_passes(column, value, signal, is_empty, where):
    verdict = verdict_of(log(**{column: lambda i: None if is_empty(i) else value}))
    assert (verdict.verdict, (signal, where) in gaps(verdict)) == ("inconclusive", True)


@pytest.mark.parametrize(
    "fields",
    [
        {"spec_steps": lambda i: 13 if i > 1000 else None},
        {"spec_steps": lambda i: 13 if i % 50 else None},
        {
            "prompt_type": lambda i: "new" if i > 2000 else "old",
            "ttft_s": lambda i: None if i > 2000 else 0.01,
        },
        {"prompt_type": lambda i: "gone" if i < 2000 and i % 4 else f"t{i % 3}"},
    ],
    ids=["a column that starts late", "odd empty cells", "a new client without it", "a type that stops"],
)
def test_what_never_went_missing_passes(fields):
    assert verdict_of(log(**fields)).verdict == "pass"


def test_drafts_that_stop_are_a_loss_also_where_not_every_request_had_one():
    def steps(i):
        return 13 * (i < 2000 and i % 3 > 0)

    verdict = verdict_of(log(spec_steps=steps, accepted_tokens=lambda i: 2 * steps(i)))
    assert ("acceptance_length", None, "step") in found(verdict)


def test_counts_of_zero_from_the_server_itself_never_pass():
    zeros = {"spec_steps": 0, "accepted_tokens": 0}
    assert found(verdict_of([PULSE, *log(**zeros)])) == {("acceptance_length", None, "level")}
    assert verdict_of(log(**zeros, engine_started_at=START - 60)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("error", "fails", "outcome"),
    [
        ("HTTP 400: too long", lambda i: 1000 < i < 2000 and i % 4 == 0, "pass"),
        ("HTTP 404", lambda i: i > 2500, "inconclusive"),
        ("HTTP 429", lambda i: 1000 < i < 2000 and i % 4 == 0, "regression"),
    ],
)
def test_a_clients_own_mistakes_are_no_page(error, fails, outcome):
    assert verdict_of(log(error=lambda i: error if fails(i) else None)).verdict == outcome


def test_a_page_about_a_logs_errors_quotes_none():
    [finding] = verdict_of(log(error="HTTP 500: cannot render 'the merger'")).findings
    assert "merger" not in finding.message


def test_one_long_prefill_in_a_log_is_no_stall_nor_is_the_wait_behind_it():
    behind = log(1, timestamp=START + 401, latency_s=88.0)
    long = log(1, timestamp=START + 400, latency_s=90.0, prompt_tokens=200_000, cached_tokens=0)
    assert verdict_of([*log(), *behind, *long]).verdict == "pass"
    assert found(verdict_of([*log(), *behind])) == {("stall", None, "step")}
