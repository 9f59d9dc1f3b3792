"""Hours of users' traffic, from the tap to the verdict, on a simulated clock."""

import time
from random import Random
from types import SimpleNamespace

import msgspec
import pytest

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import MIXED_TRAFFIC, Event, EventKind, RequestRecord, Role
from alh.model.verdict import Outcome, Signal
from alh.watch.proxy.asked import Asked, fingerprint
from alh.watch.proxy.ledger import Ledger
from alh.watch.proxy.tap import Sighting, Tap, Unread
from tests.watch.proxy.proxying import chat, prose

REQUESTS, HOURS = 3000, 2
APPS = [
    (prose(app, 100 * app + 100), 2 + app / 2) for app in range(5)
]  # a system prompt, and acceptance length


def sighting(rng, done, loss):
    """The mix moves: one app fades, one is launched, chats grow longer, and fewer clients stream."""
    [app] = rng.choices([*range(5), None], [3 - 2.9 * done, 1, 1 + 2 * done, 0.02, 3 * (done > 0.6), 1])
    system, length = ("", 3.5 - done) if app is None else APPS[app]
    history_words = int(rng.expovariate(1 / (50 + 400 * done)))
    body = chat(system, f"{rng.random()}{' history' * history_words}")
    prefix_tokens = len(system) // 4
    prompt_tokens = prefix_tokens + 2 * history_words + 20
    cached_tokens = prefix_tokens // 16 * 16 * (app != 3 or rng.random() > done)  # the rare one gets evicted
    if app == 2 and done > 0.5:
        length *= 1 - loss
    steps = rng.randint(5, 60)
    accepted = round(steps * (length - 1) * rng.lognormvariate(0, 0.15))
    ttft_s = (0.03 + (prompt_tokens - cached_tokens) / 20_000) * rng.lognormvariate(0, 0.2)
    outcome = {
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": 1 + steps + accepted,
        "spec_steps": steps,
        "accepted_tokens": accepted,
        "is_degenerate": rng.random() < 0.005,
        "ttft_s": ttft_s if rng.random() > 0.2 + 0.5 * done else None,
        "latency_s": ttft_s + 0.02 * steps * rng.lognormvariate(0, 0.1),
    }
    if (luck := rng.random()) < 0.01:
        return Sighting(None, Unread.SEVERAL)
    if luck < (0.3 if 0.7 < done < 0.8 else 0.04):
        outcome = {"error": rng.choice(["HTTP 400 (BadRequestError)", "HTTP 401"]), "latency_s": 0.01}
    elif luck > 0.95 - 0.1 * done:
        outcome = {"role": Role.CANCELLED, "latency_s": rng.uniform(0, 1)}
    record = RequestRecord(timestamp=3600 * HOURS * done - outcome["latency_s"], **outcome)
    return Sighting(record, fingerprint=fingerprint(msgspec.convert(body, Asked), b"key"))


def verdict_of(loss=0.0, seed=0):
    rng, tap, records = Random(seed), Tap(b"key", 60), []
    state = SimpleNamespace(recall=lambda *_: None, remember=lambda *_: None)
    ledger = Ledger(tap, SimpleNamespace(now=lambda: 1.8e9 + time.monotonic()))
    ledger.attach(SimpleNamespace(state=state, add=records.append, note=lambda *_, **__: None))
    for number in range(REQUESTS):
        tap.put(sighting(rng, number / REQUESTS, loss))
    ledger.collect()
    detector = Detector(Policy(resolve_alerts=True))
    detector.feed(Batch.of(records))
    return detector.verdict()


def test_healthy_traffic_passes_though_its_mix_moves_and_its_clients_err_and_hang_up():
    verdict = verdict_of()
    assert (verdict.findings, verdict.verdict) == ([], Outcome.PASS)
    assert len(verdict.types.keys() - {MIXED_TRAFFIC}) == len(APPS)


@pytest.mark.slow
def test_one_types_loss_is_named_in_the_same_traffic():
    verdict = verdict_of(loss=0.3)
    busiest = max(verdict.types, key=lambda name: verdict.types[name].requests)
    assert [(f.signal, f.prompt_type) for f in verdict.findings] == [(Signal.ACCEPTANCE_LENGTH, busiest)]


def test_traffic_from_before_a_healing_does_not_page_again():
    def answers(at_s, steps, count, **fields):
        counts = {
            "prompt_type": "hot",
            "spec_steps": steps,
            "accepted_tokens": 40 - steps,
            "output_tokens": 41,
        }
        fixed = [{"prompt_id": n, **fields} if fields else {} for n in range(count)]
        return [RequestRecord(timestamp=at_s + n / count, **counts, **fixed[n]) for n in range(count)]

    records = [Event(observed_at=1.0, kind=EventKind.TRAFFIC_STARTED)]
    for second in range(2, 60):
        steps = 33 if 30 <= second < 47 else 13
        records += answers(second, steps, 5)
        if second < 5 or second in (20, 42, 48):
            records += answers(second, steps, 12, role=Role.SENTINEL, sweep=second * (second > 5))
    records += answers(44, 13, 12, role=Role.TWIN, sweep=42)
    records += [Event(observed_at=47.0, kind=EventKind.CACHE_RESET)]
    detector = Detector(Policy(resolve_alerts=True))
    detector.feed(Batch.of(sorted(records, key=lambda record: record.observed_at)))
    [finding] = detector.verdict().findings
    assert finding.cache_damaged
    assert finding.resolved_at_s
