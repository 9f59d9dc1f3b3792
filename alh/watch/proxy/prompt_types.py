"""Names a request's type: as its client did, or else by the longest prefix that many prompts share."""

import re
from collections import Counter
from dataclasses import dataclass

from alh.model.records import MIXED_TRAFFIC
from alh.plugin.prompt_types import FORKS_FOR_A_TYPE, MAX_NAMED_TYPES, MAX_PREFIX_TYPES, SeenPrefixes
from alh.run.recorder import State
from alh.watch.proxy.asked import Fingerprint, Place, keyed

_LEAST_PREFIX_BYTES = 200
_GENERATION_HASHES = 50_000
_MOST_CANDIDATES = 10_000
_IDLE_S = 3600.0  # after which a type gives up its place, if another needs it
_PLAIN_NAME = re.compile(r"[\w:/.()-]{1,64}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Prefix:
    digest: bytes
    place: Place
    idle_s: float  # since a request last had it

    @property
    def name(self) -> str:
        return f"prefix-{self.digest.hex()[:10]}"


class _Places:
    """So many keys, and when each was last used. They are stored whenever one is added."""

    def __init__(self, state: State, state_key: str, most: int) -> None:
        self.used_at = state.recall(state_key, dict[bytes, float]) or {}
        self._state = state
        self._state_key = state_key
        self._most = most

    def use(self, key: bytes, now: float) -> float | None:
        """How long it had been idle, or None if there is no room for it."""
        used_at = self.used_at
        if key not in used_at:
            if len(used_at) >= self._most:
                if now - used_at[oldest := next(iter(used_at))] < _IDLE_S:
                    return None
                del used_at[oldest]
            self._state.remember(self._state_key, used_at)
        idle_s = now - used_at.pop(key, now)
        used_at[key] = now  # so the least recently used comes first
        return idle_s


class PromptTypes:
    """A prefix becomes a type once several prompts have gone on from its end in ways of their own.

    So a system prompt or a shared document becomes one. A conversation does not, since each turn goes on from
    a new place, and nor does a prompt that is only repeated.
    """

    def __init__(self, state: State, key: bytes) -> None:
        self._key = key
        self._names = _Places(state, "proxy named types", MAX_NAMED_TYPES)
        self._prefixes = _Places(state, "proxy prefix types", MAX_PREFIX_TYPES)
        self._seen = SeenPrefixes(_GENERATION_HASHES)
        self._forks: Counter[bytes] = Counter()

    def name(self, given: str | None, prefix: Prefix | None, now: float) -> str:
        if given and not _PLAIN_NAME.fullmatch(given):  # it may be anything, so it is not stored
            given = f"named-{keyed(self._key, given.encode(errors='replace'))[:10]}"
        if given and self._names.use(given.encode(), now) is not None:
            return given
        return prefix.name if prefix else MIXED_TRAFFIC

    def prefix(self, prompt: Fingerprint, now: float, learns: bool) -> Prefix | None:
        """A prompt that the server did not answer `learns` nothing: it is in no cache."""
        hashes, known = prompt.hashes, self._prefixes.used_at
        if learns and 0 < (shared := self._seen.add(hashes)) < len(hashes):
            self._count_fork(hashes[shared - 1], prompt.place(shared - 1), now)
        for index in reversed(range(len(hashes))):
            if hashes[index] in known:
                return Prefix(
                    hashes[index], prompt.place(index), self._prefixes.use(hashes[index], now) or 0.0
                )
        return None

    def _count_fork(self, digest: bytes, place: Place, now: float) -> None:
        if digest in self._prefixes.used_at or place.total_bytes < _LEAST_PREFIX_BYTES:
            return
        if len(self._forks) >= _MOST_CANDIDATES:
            self._forks.clear()
        self._forks[digest] += 1
        if self._forks[digest] >= FORKS_FOR_A_TYPE and self._prefixes.use(digest, now) is not None:
            del self._forks[digest]
