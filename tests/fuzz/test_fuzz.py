"""Whole runs of the fuzzer against scripted servers, each with one narrow fault."""

import json
import subprocess
import sys
import threading
from itertools import count
from types import SimpleNamespace
from zlib import crc32

import pytest

from alh.canary import ADAPTER_MARKS
from alh.errors import UsageError
from alh.fuzz import hunt, player, write_up
from alh.fuzz.cases import Feature
from alh.fuzz.run import FuzzOptions, fuzz
from alh.launch.target import Target
from tests.fuzz.reciter import BLOCK, Reciter, serving

TRIALS = 12  # of features, which come before the waves


@pytest.fixture(autouse=True)
def a_second_for_each_wave(monkeypatch):
    monkeypatch.setattr(hunt, "time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr(player, "_POLL_S", 0)
    monkeypatch.setattr(write_up, "_MOST_ATTEMPTS", 3)


def fuzzed(server, folder, waves=60, **options):
    with serving(server) as url:
        target = Target(urls=(url,))
        return fuzz(
            FuzzOptions(target=target, duration_s=TRIALS + waves, shrink_s=500, out=folder, **options)
        )


def repro(server, folder):
    with serving(server) as url:
        return subprocess.run([sys.executable, "-IS", folder / "repro.py", url], check=False).returncode


class WrongAtAnEdge(Reciter):
    def answer(self, body, prompt):
        answer = super().answer(body, prompt)
        return [*answer[:-1], " zuru"] if len(prompt) % BLOCK == 1 and "logprobs" in body else answer


class DamagesTheLastPrefix(Reciter):
    """A prompt that ends just short of a block spoils the drafts of the prefix before it."""

    last, damaged = None, frozenset()

    def steps(self, body, prompt, answer):
        own = (body.get("cache_salt"), *prompt[:BLOCK])
        is_damaged = own in self.damaged
        if len(prompt) % BLOCK == BLOCK - 1 and self.last not in (None, own):
            self.damaged |= {self.last}
        self.last = own
        return [[word] for word in answer] if is_damaged else super().steps(body, prompt, answer)


class IgnoresSalts(Reciter):
    def hit(self, body, prompt):
        return super().hit({}, prompt)


class NeverHitsTokenIds(Reciter):
    def hit(self, body, prompt):
        return 0 if isinstance(body.get("prompt"), list) else super().hit(body, prompt)


class HitsOnlyWhatWasSharedBefore(Reciter):
    """As a hybrid model whose state at a prompt's end is lost: a prefix first hits on its third send."""

    def __init__(self):
        super().__init__()
        self.first_sends = Reciter()

    def hit(self, body, prompt):
        shared = self.first_sends.hit(body, prompt)
        return super().hit(body, prompt[: shared + BLOCK + 1]) if shared else 0


class CountsOneChoice(Reciter):
    def chunks(self, body, prompt):
        chunks = super().chunks(body, prompt)
        chunks[-1]["usage"]["completion_tokens"] //= body.get("n", 1)
        return chunks


class FinishesTwice(Reciter):
    def chunks(self, body, prompt):
        *chunks, usage = super().chunks(body, prompt)
        return [*chunks, *chunks[-1:] * ("stop" in body and "messages" in body), usage]


class LeaksOnMinTokens(Reciter):
    def answer(self, body, prompt):
        self.usage += 0.001 * ("min_tokens" in body)
        return super().answer(body, prompt)


class BreaksForGood(Reciter):
    is_broken = False

    def post(self, body):
        self.is_broken |= "presence_penalty" in body
        return (500, "```\nEngineDeadError") if self.is_broken else super().post(body)


def test_a_sound_server_passes_and_what_it_refuses_is_left_out(tmp_path):
    verdict = fuzzed(Reciter(), tmp_path, waves=8)
    assert (verdict.verdict, verdict.findings) == ("pass", [])
    checked = [entry.detail.split()[1] for entry in verdict.coverage if entry.state == "checked"]
    assert checked == ["text", "steps", "hits", "usage", "form", "errors", "blocks", "liveness"]
    left_out = [entry.detail.split()[2] for entry in verdict.coverage if entry.state == "not_applicable"]
    assert sorted(left_out) == ["json-schema", "lora", "reset", "tools"]
    assert json.loads((tmp_path / "verdict.json").read_text())["verdict"] == "pass"
    assert not (tmp_path / "repro.py").exists()


@pytest.mark.parametrize(
    ("faulty", "oracle", "most", "features"),
    [
        pytest.param(WrongAtAnEdge, "text", 1, "with logprobs", marks=pytest.mark.slow),
        (IgnoresSalts, "hits", 2, ""),
        (NeverHitsTokenIds, "hits", 2, "with token-ids"),
        (HitsOnlyWhatWasSharedBefore, "hits", 2, ""),
        (CountsOneChoice, "usage", 1, "with n"),
        pytest.param(FinishesTwice, "form", 1, "with chat, stop", marks=pytest.mark.slow),
        (LeaksOnMinTokens, "blocks", 1, "with min-tokens"),
        (BreaksForGood, "errors", TRIALS, ""),
    ],
)
def test_a_narrow_fault_is_found_shrunk_and_shown_by_its_script(faulty, oracle, most, features, tmp_path):
    verdict = fuzzed(faulty(), tmp_path)
    [config], [finding] = verdict.configs, verdict.findings
    assert (verdict.verdict, config.oracle) == ("regression", oracle)
    assert config.shrunk_to <= most
    assert features in finding.message.partition(":")[0]
    assert "server: 1.2.3" in (tmp_path / "report.md").read_text()
    assert (repro(faulty(), tmp_path), repro(Reciter(), tmp_path)) == (1, 0)


def test_a_fault_that_needs_neighbours_keeps_them_and_chunks_stand_in_for_steps(tmp_path):
    (faulty := DamagesTheLastPrefix()).gives_counts = False
    [config] = fuzzed(faulty, tmp_path).configs
    assert config.oracle == "steps"
    assert 3 <= config.shrunk_to <= 20
    assert (repro(DamagesTheLastPrefix(), tmp_path), repro(Reciter(), tmp_path)) == (1, 0)


class HasAdapters(Reciter):
    def page(self, path):
        if path != "/v1/models":
            return super().page(path)
        adapters = [{"id": name, "parent": self.model} for name in (*ADAPTER_MARKS, "a stranger's")]
        return json.dumps({"data": [*json.loads(super().page(path))["data"], *adapters]})

    def mark(self, model):
        return ADAPTER_MARKS.get(model, " :" if model == self.model else " ?")

    def answer(self, body, prompt):
        return [self.mark(body["model"]) if word == " :" else word for word in super().answer(body, prompt)]


def test_the_canarys_adapters_must_each_give_their_own_answer(tmp_path):
    class MixesThemUp(HasAdapters):
        def mark(self, model):
            return super().mark("canary-dash" if model in ADAPTER_MARKS else model)

    assert fuzzed(HasAdapters(), tmp_path / "sound", waves=8).verdict == "pass"
    [finding] = fuzzed(MixesThemUp(), tmp_path / "faulty").findings
    assert finding.message.startswith("Wrong text, in 1 request with lora")


def test_one_prompt_that_the_model_gets_wrong_is_no_fault(tmp_path):
    class Stumbles(Reciter):
        hard = None

        def answer(self, body, prompt):
            if not self.hard and self.requests > 40 and body.get("stream") and len(prompt) > 100:
                self.hard = "stop" not in body and prompt
            return [" zuru"] * body["max_tokens"] if prompt == self.hard else super().answer(body, prompt)

    verdict = fuzzed(Stumbles(), tmp_path, waves=6, without=(Feature.CANCEL,))
    assert verdict.verdict == "pass"
    assert any("1 of the answers missed the text oracle" in note for note in verdict.notes)


def test_a_hybrid_canarys_wrong_text_from_the_cache_is_not_taken_for_its_own(tmp_path):
    class RarelyWrongFromTheCache(Reciter):
        model, is_wrong = "canary-delta-net", False

        def chunks(self, body, prompt):
            key = hash((body.get("cache_salt"), *prompt[:BLOCK]))
            self.is_wrong = key in self.blocks and crc32("".join(prompt).encode()) % 120 == 0
            return super().chunks(body, prompt)

        def answer(self, body, prompt):
            return [" zuru"] * body["max_tokens"] if self.is_wrong else super().answer(body, prompt)

    [config] = fuzzed(RarelyWrongFromTheCache(), tmp_path, waves=35).configs
    assert (config.verdict, config.oracle) == ("regression", "text")


def test_one_hard_record_in_a_hot_prefix_is_no_fault(tmp_path):
    class Stumbles(Reciter):
        hard, stumbles = None, 0

        def steps(self, body, prompt, answer):
            if not self.hard and self.requests > 60 and 70 < len(prompt) < 130:  # the shortest hot prefix
                self.hard = prompt[prompt.index(" :") - 1 :][:4]
            if not self.hard or "".join(self.hard) not in "".join(answer):
                return super().steps(body, prompt, answer)
            self.stumbles += 1
            return [[word] for word in answer]

    assert fuzzed(server := Stumbles(), tmp_path, waves=10).verdict == "pass"
    assert server.stumbles > 10


def test_a_failure_that_never_recurs_forbids_a_pass(tmp_path):
    class FailsOnce(Reciter):
        def post(self, body):
            has_failed, self.has_failed = hasattr(self, "is_done"), "min_tokens" in body
            if self.has_failed and not has_failed:
                self.is_done = True
                return 500, "oops"
            return super().post(body)

    verdict = fuzzed(FailsOnce(), tmp_path, waves=5)
    assert (verdict.verdict, verdict.requests.failed) == ("inconclusive", 1)


def test_a_hang_is_a_violation_and_ends_the_schedule():
    release = threading.Event()

    class Hangs(Reciter):
        def post(self, body):
            release.wait()
            return 200, ""

    request = {"wait": player.DRAIN, "path": "/v1/completions", "body": {"stream": True}, "expect": {}}
    with serving(Hangs()) as url:
        playing = player.Player(player.Address(url), {"stall_s": 0.05}, is_fresh=False)
        violations = playing.play([request, request], "liveness")
        release.set()
    assert ([found.oracle for found in violations], playing.played) == (["liveness"], 1)


def test_an_earlier_result_is_never_overwritten(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(UsageError, match="is not empty"):
        fuzz(FuzzOptions(duration_s=1, out=tmp_path))
