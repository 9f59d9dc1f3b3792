"""The records of a made-up soak, in the order in which a real one sends its prompts."""

import zlib
from random import Random

from alh.analysis.detector import Detector
from alh.model.batch import Batch
from alh.model.policy import Policy
from alh.model.records import Event, EventKind, Pulse, RequestRecord, Role

START = 1_800_000_000.0
NAMES = [f"type-{index:02}" for index in range(15)]
HOT = 5


class Server:
    """Exact and healthy. Tests override what goes wrong."""

    def __init__(self, seed=0):
        self.rng = Random(seed)
        self.progress = 0.0  # of the traffic
        self.loaded = False

    def steps(self, kind, prompt, role):
        return Random(f"{kind}/{prompt}").randint(10, 15)

    def text(self, kind, prompt):
        return f"{kind}/{prompt}"

    def traffic(self):
        return {}


class Soak:
    def __init__(self, server, seconds=90, sends_twins=True, policy=None):
        self.server, self.sends_twins = server, sends_twins
        self.detector = Detector(policy or Policy(), is_soak=True)
        self.records, self.alerts, self.now, self._fed = [], [], START, 0
        for kind in (*range(HOT, len(NAMES)), *range(HOT), *range(HOT)):
            self._ask(kind, Role.SENTINEL, 0)
        self._ask(0, Role.TWIN, 0)
        self._event(EventKind.TRAFFIC_STARTED)
        server.loaded = True
        sweeps = seconds // 15
        for sweep in range(1, sweeps + 1):
            server.progress = sweep / (sweeps + 1)
            self._traffic(15)
            self._sweep(sweep, [*range(HOT), *range(HOT + 5 * (sweep % 2), HOT + 5 + 5 * (sweep % 2))])
        self._event(EventKind.TRAFFIC_ENDED)
        server.loaded, server.progress = False, 1.0
        self._sweep(sweeps + 1, range(HOT))
        self._feed()
        self.verdict = self.detector.verdict()

    def _sweep(self, sweep, kinds):
        for kind in kinds:
            self._ask(kind, Role.SENTINEL, sweep)
        self._feed()
        for name in self.detector.wants_twins() if self.sends_twins else ():
            self._ask(NAMES.index(name), Role.TWIN, sweep)

    def _ask(self, kind, role, sweep):
        for prompt in range(12 if kind < HOT else 4):
            steps, text = self.server.steps(kind, prompt, role), self.server.text(kind, prompt)
            self._request(
                kind, steps, role=role, sweep=sweep, prompt_id=prompt, text_crc=zlib.crc32(text.encode())
            )

    def _traffic(self, seconds):
        rng = self.server.rng
        for _ in range(seconds):
            for _ in range(10):
                self.now += 0.09
                kind = rng.randrange(HOT) if rng.random() < 0.6 else rng.randrange(HOT, len(NAMES))
                self._request(kind, rng.randint(10, 15), **self.server.traffic())
            self.records.append(Pulse(observed_at=self.now, in_flight=1, silent_s=0.0))

    def _request(self, kind, steps, **changes):
        usual = {"prompt_tokens": 900, "cached_tokens": 800, "cacheable_tokens": 850, "output_tokens": 40}
        counts = {"spec_steps": steps, "accepted_tokens": 39 - steps}
        self.records.append(
            RequestRecord(
                timestamp=self.now, prompt_type=NAMES[kind], latency_s=0.005, **(usual | counts | changes)
            )
        )
        self.now += 0.01

    def _event(self, kind):
        self.records.append(Event(observed_at=self.now, kind=kind))

    def _feed(self):
        self.alerts += self.detector.feed(Batch.of(self.records[self._fed :]))
        self._fed = len(self.records)


class DamagedCache(Server):
    """By the end, the first three types' aged prompts need an extra step on 12, 9 and 6 of their 12 prompts."""

    def steps(self, kind, prompt, role):
        damaged = role is Role.SENTINEL and kind < 3 and prompt < self.progress * (12 - 3 * kind)
        return super().steps(kind, prompt, role) + damaged


def verdict_of(records, policy=None):
    """Made-up records stand for a soak if they have a pulse."""
    records = list(records)
    detector = Detector(policy or Policy(), is_soak=any(isinstance(record, Pulse) for record in records))
    detector.feed(Batch.of(records))
    return detector.verdict()


def found(verdict):
    return {(f.signal, f.prompt_type, f.shape) for f in verdict.findings}
