"""What is remembered of one type's sentinels: their baseline, their last readings, and how a fall has gone."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from alh.analysis.sentinels.readings import Answer, Comparison, Reading, compare, pooled_length

_MAX_PROMPTS = 100
_READINGS_KEPT = 3  # more would average away a noise that may belong to the prompt, not to the reading
_TWIN_RETRY_SWEEPS = 5


@dataclass
class Track:
    baseline: list[Reading] = field(default_factory=list)
    recent: list[Reading] = field(default_factory=list)
    open: dict[bool, Reading] = field(default_factory=dict)  # by whether it is a twin
    twin: Reading | None = None
    twin_length: float | None = None  # of the last twin, on the prompts of `lengths`
    loss_beside_twin: float = 0.0  # the sentinels' own, when the twin was sent
    well_twins: int = 0  # in a row, during this fall
    well_at_s: float = 0.0
    loss: float = 0.0
    loss_before: float = 0.0
    last_drop: float = 0.0  # the largest within two readings, since a step may come in the middle of one
    fell_in_sweep: int | None = None
    explained: bool = False  # a finding carries its twin
    began_damaged: bool = False  # so its baseline is no baseline

    @property
    def latest(self) -> Comparison | None:
        """The last reading against the baseline."""
        return compare(self.baseline, self.recent[-1:]) if self.recent else None

    @property
    def lengths(self) -> tuple[float | None, float | None]:
        """AL at the baseline and at the last sweep, on the same prompts."""
        if seen := self.latest:
            return seen.before, seen.after
        return pooled_length([a for reading in self.baseline for a in reading.answers.values()]), None

    @property
    def wants_quiet_reading(self) -> bool:
        return sum(reading.quiet for reading in self.recent) < _READINGS_KEPT

    @property
    def wants_twin(self) -> bool:
        if self.fell_in_sweep is None or self.explained:
            return False
        if self.twin is None or self.twin.sweep < self.fell_in_sweep:
            return True
        age = self.recent[-1].sweep - self.twin.sweep
        return age >= _TWIN_RETRY_SWEEPS or (age > 0 and (self.recent[-1].quiet or self.well_twins == 1))

    def add_to_baseline(self, prompt: int, answer: Answer, new: Reading) -> None:
        if not self.baseline or prompt in self.baseline[-1].answers:
            self.baseline = [*self.baseline[-_READINGS_KEPT + 1 :], new]
        if len(self.baseline[-1].answers) < _MAX_PROMPTS:
            self.baseline[-1].answers[prompt] = answer
        self.well_at_s = new.at_s

    def completed_by(self, prompt: int, answer: Answer, is_twin: bool, new: Reading) -> Reading | None:
        """The reading that this answer makes whole, if any. `new` is begun unless one of its sweep is open."""
        if not self.baseline or prompt not in self.baseline[0].answers:
            return None
        first = self.baseline[0].answers[prompt]
        if (
            answer.trace and not first.trace and answer.text_crc == first.text_crc
        ):  # it was taken without logprobs
            self.baseline[0].answers[prompt] = structs.replace(first, trace=answer.trace)
        reading = self.open.get(is_twin)
        if reading is None or reading.sweep != new.sweep:
            reading = self.open[is_twin] = new
        reading.answers[prompt], reading.load = answer, max(reading.load, new.load)
        return self.open.pop(is_twin) if len(reading.answers) == len(self.baseline[0].answers) else None

    def add_reading(self, reading: Reading) -> None:
        self.recent = [*self.recent[-_READINGS_KEPT + 1 :], reading]

    def take_loss(self, loss: float) -> None:
        self.last_drop = max(self.last_drop, loss - min(self.loss, self.loss_before))
        self.loss_before, self.loss = self.loss, loss

    def add_twin(self, twin: Reading) -> None:
        self.twin, self.loss_beside_twin = twin, self.loss
        fresh = compare(self.baseline, [twin])
        if fresh and (baseline := self.lengths[0]):
            self.twin_length = baseline * (1 - fresh.loss)
        self.well_twins = self.well_twins + 1 if fresh and twin.sweep and fresh.loss <= self.loss / 2 else 0

    def recover(self) -> None:
        self.recent, self.twin, self.explained = self.recent[-1:], None, False
        if self.began_damaged:
            self.begin_again()

    def begin_again(self) -> None:
        """With the last reading as the baseline."""
        self.recent = self.recent[-1:]
        self.baseline, self.began_damaged = [replace(self.recent[-1], sweep=0)], False
