import json
import os
import random
from datetime import UTC, datetime

import pytest

from alh import api
from alh.errors import UsageError
from alh.logs.vllm_log.messages import parse_message
from tests.logs.vllm_lines import STARTED, drafts, intervals, line, stats
from tests.store.sample_runs import START

FALLING = intervals([3.0, 2.5, 2.0])


def iso(at):
    return datetime.fromtimestamp(at, UTC).isoformat()


def each(dress):
    return lambda entries: "".join(dress(at, line(at, text)) + "\n" for at, text in entries)


plain = each(lambda _, text: text)
FORMS = {
    "plain": plain,
    "colours": each(
        lambda _, t: t.replace("INFO", "\x1b[32mINFO\x1b[0m").replace("(API", "\x1b[0;36m(API") + "\r"
    ),
    "kubectl": each(lambda at, text: f"[pod/vllm-0/server] {iso(at)} {text}"),
    "compose": each(lambda _, text: f"vllm-1  | {text}"),
    "journalctl": each(lambda _, text: f"May 28 22:26:40 gpu1 vllm[77]: {text}"),
    "containerd": each(lambda at, text: f"{iso(at)} stdout F {text}"),
    "docker's file": each(lambda at, text: json.dumps({"log": text + "\n", "time": iso(at)})),
    "vllm's json": each(lambda _, text: json.dumps({"asctime": text[23:37], "message": text.split("] ")[1]})),
    "a csv export": lambda entries: (
        "timestamp,line\n" + each(lambda at, text: f'{iso(at)},"{text}"')(entries)
    ),
    "after other output": lambda entries: "Collecting vllm\n" * 2000 + plain(entries) + "Bye",
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="vllm.log", encoding="utf-8", written_at=START + 86_400):
        (tmp_path / name).write_bytes(text.encode(encoding))
        os.utime(tmp_path / name, (written_at, written_at))
        return tmp_path / name

    return write


def noisy(length, count, start=START, **fields):
    rng = random.Random(start)
    return intervals([length + rng.uniform(-0.05, 0.05) for _ in range(count)], start, **fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_the_log_gives_the_same_figures_however_it_was_kept(write, form, encoding):
    verdict = api.analyze(write(FORMS[form](FALLING), encoding=encoding))
    [engine] = verdict.engines.values()
    assert (engine.acceptance_length, engine.cache_hit_rate) == pytest.approx((2.5, 0.8))
    assert verdict.started_at == START - 10
    assert "3 intervals" in verdict.notes[0]
    assert (
        "2.50 pooled (3.00, 2.50, 2.00), and acceptance by position 0.750, 0.500, 0.250" in verdict.notes[0]
    )


def test_a_log_that_was_copied_from_a_web_page_loses_no_line(write):
    text = next(iter(FORMS.values()))(FALLING)
    assert "3 intervals" in api.analyze(write(text.replace(" ", "\xa0"))).notes[0]


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        (
            "Draft acceptance rate: 50.0%, Mean acceptance length: 2.00, Accepted: 100 tokens, Drafted: 200 tokens",
            100,
        ),
        ("Mean acceptance length: 1.00, Accepted: 0 tokens, Drafted: 200 tokens, Verified: 90 tokens", 100),
        (
            "Mean acceptance length: 2.00, Accepted: 100 tokens, Drafted: 150 tokens",
            100,
        ),  # n-gram's are not all whole
    ],
)
def test_steps_are_found_in_each_releases_line(fields, steps):
    rates = "0.000, 0.000" if "1.00" in fields else "0.600, 0.400"
    end = "" if fields.startswith("Draft") else ", Avg Draft acceptance rate: 50.0%"
    assert (
        parse_message(f"SpecDecoding metrics: {fields}, Per-position acceptance rate: {rates}{end}").steps
        == steps
    )


def test_a_healthy_log_passes_through_idle_spells_and_a_restart(write):
    idle = [(START + 400, stats(0, running=0))]
    entries = [*noisy(3, 40), *idle, (START + 5000, STARTED), *noisy(3, 40, START + 5100)]
    verdict = api.analyze(write(plain(entries)))
    assert verdict.verdict == "pass"
    assert "The engine restarted: its counters began again." in verdict.notes


@pytest.mark.parametrize(
    ("later", "signal"),
    [
        (noisy(1.2, 30, START + 400), "acceptance_length"),
        ([(START + 400 + 10 * i, stats(300)) for i in range(30)], "acceptance_length"),  # drafts stop
        (noisy(3, 30, START + 400, hit_rate=30), "cache_hit_rate"),  # and so more prompt tokens are computed
        ([(START + 400, "EngineCore encountered a fatal error.")], "errors"),
    ],
)
def test_a_fault_is_found(write, later, signal):
    verdict = api.analyze(write(plain([*noisy(3, 40), *later])))
    assert [finding.signal for finding in verdict.findings] == [signal]


def test_a_lost_line_on_drafts_is_no_fault(write):
    entries = noisy(3, 40)
    del entries[41], entries[-1]
    assert api.analyze(write(plain(entries))).verdict == "pass"


def test_server_errors_in_the_access_log_are_found(write):
    def answers(at):
        status = 500 if at > START + 400 else 200
        return f'INFO:     10.0.0.1:5 - "POST /v1/completions HTTP/1.1" {status} OK\n' * 5

    text = "".join(answers(entry[0]) + plain([entry]) for entry in noisy(3, 60))
    assert [finding.signal for finding in api.analyze(write(text)).findings] == ["errors"]


def test_a_log_that_ends_with_requests_and_no_tokens_does_not_pass(write):
    verdict = api.analyze(write(plain([*noisy(3, 40), (START + 400, stats(0, running=3))])))
    assert verdict.verdict == "inconclusive"
    assert "may have hung" in verdict.summary


def test_a_log_cut_down_to_its_drafts_is_judged(write):
    entries = [entry for entry in noisy(3, 40) + noisy(1.2, 30, START + 400) if "Spec" in entry[1]]
    assert [finding.signal for finding in api.analyze(write(plain(entries))).findings] == [
        "acceptance_length"
    ]


def test_engines_pods_and_files_are_told_apart(write):
    def lengths(*paths):
        return {name: engine.acceptance_length for name, engine in api.analyze(*paths).engines.items()}

    high, low = intervals([3, 3, 3]), intervals([2, 2, 2], rank=1)
    ranks = sorted(high + low, key=lambda entry: entry[0])
    assert lengths(write(plain(ranks))) == {"engine": 3, "engine 1": 2}
    low = intervals([2, 2, 2])
    pods = each(lambda _, t: f"[pod/a/vllm] {t}")(high) + each(lambda _, t: f"[pod/b/vllm] {t}")(low)
    assert lengths(write(pods)) == {"a": 3, "b": 2}
    a, b = write(plain(high), "a"), write(plain(low), "b")
    assert lengths(a, b) == {str(a): 3, str(b): 2}
    assert lengths(write(plain(intervals([2, 2, 2], START + 30)), "rotated"), a) == {"engine": 2.5}


def test_the_year_turns(write):
    new_year = datetime(2027, 1, 1, tzinfo=UTC).timestamp()
    verdict = api.analyze(write(plain(intervals([3, 2.5, 2], new_year - 10)), written_at=new_year + 9e6))
    assert verdict.started_at == new_year - 20
    assert "(3.00, 2.50, 2.00)" in verdict.notes[0]


def test_a_prompt_that_quotes_a_log_is_not_the_log(write):
    quoted = line(START, drafts(1.0))
    entries = [
        *FALLING,
        (START + 21, f"Received request 7: prompt: {quoted!r}"),
        (START + 30, stats(0, running=0)),
    ]
    assert api.analyze(write(plain(entries))).engines["engine"].acceptance_length == 2.5
    assert api.analyze(write(f'timestamp,latency_s,prompt\n{START},1,"{quoted}"\n')).requests.sent == 1
    assert api.analyze(write(json.dumps({"timestamp": START, "prompt": quoted}))).requests.sent == 1
    assert api.analyze(write(json.dumps({"time": START, "ttft_s": 1, "message": quoted}))).requests.sent == 1


@pytest.mark.parametrize("cut", [3, 12, 40, 150])
def test_a_log_that_is_cut_short_is_refused(write, cut):
    with pytest.raises(UsageError, match="line 6: the line is cut short"):
        api.analyze(write(plain(FALLING)[:-cut]))


def test_a_log_with_nothing_to_judge_or_compare_says_so(write):
    with pytest.raises(UsageError, match="--disable-log-stats"):
        api.analyze(write(plain([(START, STARTED)])))
    with pytest.raises(UsageError, match="vLLM's own log, which lists no requests"):
        api.analyze(write(plain(FALLING)), baseline=write(plain(FALLING), "old"))
