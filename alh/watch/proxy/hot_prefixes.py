"""`--hot-prefixes`: keeps the busiest prefixes in memory, and sends sentinels that read them as users' requests do.

A sentinel is the prefix and a task of alh's own, so it holds no one's question. It is made from the prefix alone, so
its baseline holds once a restarted watch has seen that prefix again.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NoReturn

from msgspec.structs import replace

from alh.errors import NotReadyError, UsageError
from alh.run.fitting import Fit
from alh.watch.fleet_sentinels import FleetSentinels
from alh.watch.proxy.asked import Asked, Place, text_of
from alh.watch.proxy.prompt_types import Prefix
from alh.watch.proxy.tap import Tap
from alh.watch.replica_sentinels import ReplicaProgress, ReplicaSentinels, sets_of
from alh.watch.sources.replicas import Replica
from alh.workload.lengths import Lengths
from alh.workload.prompt import Prompt
from alh.workload.spec import Sentinels, Spec

# It only serves to survey the server. Known answers are left to `--workload`.
SURVEY_SPEC = Spec(
    tokens=Lengths(shared=64, hot_type=128, cold_type=128), sentinels=Sentinels(known_answers=0)
)

_NAMES = "proxy sentinel names"
_UPSTREAM = "the upstream"  # and not its address, which may change while baselines hold
_MOST_NAMES = 500
_LEAST_REQUESTS = 10
_LEAST_BYTES = 512
_HALF_LIFE_S = 600.0
_PATIENCE_S = 3600.0  # for a baseline and a reading
_MOST_COUNTED = 2000
_PROMPTS, _OUTPUT_TOKENS = 12, 40
_QUOTE = re.compile(r"(?:\S+\s+){0,5}\S+")
_QUOTE_CHARACTERS = 60
_SENTENCE_START = re.compile(r"(?<=[.!?\n])\s+(?=\S)|(?<=。)")
_TASK = "\n\nRepeat the text above word for word, going on from: "

_Key = tuple[str, bytes]  # a type, and the hash of a prefix that its requests have


@dataclass
class _Use:
    prefix_bytes: int
    requests: float = 0.0  # lately


@dataclass
class _Kept:
    since: float
    sets: list[str]


@dataclass
class HotPrefixes(FleetSentinels):
    tap: Tap

    def __post_init__(self) -> None:
        super().__post_init__()
        self._uses: dict[_Key, _Use] = {}
        self._counted_at = self.clock.now()
        self._wanted: set[_Key] = set()
        self._caught: dict[_Key, tuple[Asked, Prefix]] = {}
        self._kept: dict[_Key, _Kept] = {}
        self._unfit: set[_Key] = set()

    def count(self, name: str, prefix: Prefix, asked: Asked | None) -> None:
        key = name, prefix.digest
        if (
            key not in self._uses
            and len(self._uses) < _MOST_COUNTED
            and prefix.place.total_bytes >= _LEAST_BYTES
        ):
            self._uses[key] = _Use(prefix.place.total_bytes)
        if use := self._uses.get(key):
            use.requests += 1
        if asked and key in self._wanted:
            self._caught[key] = asked, prefix
            self._want(self._wanted - {key})

    async def _serve(self, replica: Replica, suffix: str, unread: Container[str]) -> NoReturn:
        sender = None
        while True:
            began_at, pause_s = self.clock.now(), 0.0
            if self._caught and sender is None:
                asked, _ = next(iter(self._caught.values()))
                self.spec = replace(self.spec, api="completions" if asked.messages is None else "chat")
                sender = await self._admit(replica, suffix, unread)
            if sender:
                while self._caught:
                    self._adopt(sender, *self._caught.popitem())
                pause_s = await sender.send_round()
                if self.options.heal:
                    await self._healer.tend(sender)
            self._choose(sender)
            await self.clock.sleep_until(max(began_at + self.interval_s, self.clock.now() + pause_s))

    async def _sender(self, replica: Replica, suffix: str) -> ReplicaSentinels:
        try:
            self._fit: Fit = await self._survey(replica)
        except UsageError as error:  # it is tried again, since the watch must go on beside the traffic
            raise NotReadyError(str(error)) from None
        stored = self.recorder.state.recall(ReplicaProgress.key(_UPSTREAM), ReplicaProgress)
        progress = stored or ReplicaProgress(prompts_digest="")
        return ReplicaSentinels(
            _UPSTREAM, self._fit, [], progress, self.recorder, self.options.tokens_per_hour
        )

    def _choose(self, sender: ReplicaSentinels | None) -> None:
        """By the bytes that requests read of each. One that is kept gives way only to twice as many, or to disuse."""
        now = self.clock.now()
        left, self._counted_at = 0.5 ** ((now - self._counted_at) / _HALF_LIFE_S), now
        uses = self._uses = {
            key: _Use(use.prefix_bytes, use.requests * left)
            for key, use in self._uses.items()
            if use.requests >= 0.5
        }
        self._unfit &= uses.keys()
        alerting = {finding.prompt_type for finding in self.recorder.open_alerts}
        staying = {
            key
            for key, kept in self._kept.items()
            if alerting & {*kept.sets}
            or (sender and now < kept.since + _PATIENCE_S and sender.lacks_reading(kept.sets))
        }
        heat = {
            key: use.requests * use.prefix_bytes * (2 if key in self._kept else 1)
            for key, use in uses.items()
            if key in self._kept or use.requests >= _LEAST_REQUESTS
        }
        ranked = sorted(heat.keys() - staying - self._unfit, key=heat.__getitem__, reverse=True)
        chosen = staying | {*ranked[: self.options.hot_prefixes - len(staying)]}
        for key in self._kept.keys() - chosen:
            assert sender
            sender.remove(self._kept.pop(key).sets)
        self._caught = {key: caught for key, caught in self._caught.items() if key in chosen}
        self._want(chosen - self._kept.keys() - self._caught.keys())

    def _want(self, keys: set[_Key]) -> None:
        self._wanted, self.tap.wanted = keys, frozenset(digest for _, digest in keys)

    def _adopt(self, sender: ReplicaSentinels, key: _Key, caught: tuple[Asked, Prefix]) -> None:
        asked, prefix = caught
        try:
            if asked.model not in (None, self._fit.server.model.id):
                raise UsageError("its requests are for another model than --model")
            sets = list(
                sets_of(self._fit, [sentinels_of(asked, prefix.place, self._name(key[0], prefix))], "")
            )
            self._check_budget(sets)
        except UsageError as error:
            self._unfit.add(key)
            self.recorder.note(f"{key[0]} is hot, and gets no sentinels: {error}.")
            return
        sender.add(sets)
        self._kept[key] = _Kept(self.clock.now(), [each.name for each in sets])
        self.recorder.display.phase(f"sending sentinels for {sets[0].name}, whose prefix is kept in memory")

    def _name(self, type_name: str, prefix: Prefix) -> str:
        """A baseline goes by this name, so it stands for one prefix for good. A named type may have several."""
        digests = self.recorder.state.recall(_NAMES, dict[str, bytes]) or {}
        name = type_name if digests.get(type_name) in (None, prefix.digest) else f"{type_name}/{prefix.name}"
        if name not in digests and len(digests) >= _MOST_NAMES:
            raise UsageError(f"this folder has the baselines of {_MOST_NAMES} prefixes; give a new --out")
        self.recorder.state.remember(_NAMES, digests | {name: prefix.digest})
        return name


def sentinels_of(asked: Asked, end: Place, name: str) -> list[Prompt]:
    """Each has the model repeat another passage, so that together their drafts lean on all of the prefix."""
    messages = [*(asked.messages or ())][: end.message + 1]
    texts = [asked.prompt_text] if asked.messages is None else list(map(text_of, messages))
    if not texts or None in texts:
        raise UsageError("its prefix is not all text")
    last = (texts[-1] or "").encode()[: end.message_bytes].decode(errors="ignore")
    is_open = not messages or messages[-1].get("role") == "user"  # so the task goes on in the same message
    if last != texts[-1]:
        last = last.rpartition(" ")[0] or last
    if messages:
        messages[-1:] = [] if is_open else [{**messages[-1], "content": last}]
    fields = {
        "tools": asked.tools,
        "chat_template_kwargs": asked.chat_template_kwargs,
        "cache_salt": asked.cache_salt,
    }
    if asked.tool_choice == "none":
        fields["tool_choice"] = "none"
    return [
        Prompt(
            name,
            number,
            _TASK + quote,
            _OUTPUT_TOKENS,
            api="completions" if asked.messages is None else "chat",
            prefix=last if is_open else "",
            messages=messages,
            body={name: value for name, value in fields.items() if value},
            users_own=True,
        )
        for number, quote in enumerate(_quotes("\n".join([*map(str, texts[:-1]), last])))
    ]


def _quotes(text: str) -> Sequence[str]:
    """The first words of sentences that are spread evenly over the text."""
    quotes = []
    for at in (len(text) * step // (_PROMPTS + 1) for step in range(_PROMPTS)):
        sentence = _SENTENCE_START.search(text, at, at + len(text) // _PROMPTS)
        if words := _QUOTE.search(text, sentence.end() if sentence else at):
            quotes.append(words[0][:_QUOTE_CHARACTERS])
    if not quotes:
        raise UsageError("its prefix is blank")
    return quotes
