"""What the start of a trace tells about all of it: its prompt types, and its longest prompt."""

from collections import Counter
from collections.abc import Iterable, Sequence

from alh.model.records import ALL_TRAFFIC, MIXED_TRAFFIC
from alh.workload.traces.prefixes import Chain, chain_of, leading
from alh.workload.traces.rows import RealPrompt, Row

OTHER_TRAFFIC = "other"

# A sample ends at either limit, so that it takes under a second and about 30 MB.
_MOST_REQUESTS = 10_000
_MOST_BLOCKS = 150_000
_TEXT_BLOCK_COST = 4  # its text is held too
# Of the sample's requests: so many must part ways at a prefix's end. A conversation only ever forks in two.
_FORK_SHARE = 0.004
_LEAST_FORKS = 3


class TraceSample:
    """Types come from the rows' labels or else from shared prefixes. What is left over is one pool."""

    def __init__(self, requests: Iterable[Row], max_types: int) -> None:
        self.rows = _head(requests)
        self.is_real = isinstance(self.rows[0][0], RealPrompt)
        self._is_labelled = any(row.label for row, _ in self.rows)
        self._names: dict[str | int | None, str] = {}  # by label, or by the key at a prefix's end
        self._common = _common_keys([chain for _, chain in self.rows])
        self._prefix_ends: set[int] = set()
        if self._is_labelled:
            labels = Counter(row.label for row, _ in self.rows if row.label)
            self._names = {label: label for label, _ in labels.most_common(max_types)}
        else:
            self._name_prefixes(max_types)
        self._pool = MIXED_TRAFFIC if self.is_real else OTHER_TRAFFIC if self._names else ALL_TRAFFIC
        members: dict[str, list[tuple[Row, Chain]]] = {}
        for row, chain in self.rows:
            members.setdefault(self.type_of(row, chain), []).append((row, chain))
        self.members = dict(sorted(members.items(), key=lambda item: -len(item[1])))  # the busiest first
        self._type_keys = {name: _common_keys([c for _, c in rows]) for name, rows in self.members.items()}

    @property
    def has_times(self) -> bool:
        return self.rows[-1][0].time_s != self.rows[0][0].time_s

    def type_of(self, row: Row, chain: Chain) -> str:
        return self._names.get(row.label if self._is_labelled else self._deepest_end(chain), self._pool)

    def type_blocks(self, name: str, chain: Chain) -> int:
        """How many of the chain's first blocks are the prefix that the requests of its type share."""
        return leading(chain.keys, self._type_keys.get(name, self._common), self._common)

    def _deepest_end(self, chain: Chain) -> int | None:
        found = self._prefix_ends.intersection(chain.keys)
        return max(found, key=chain.keys.index, default=None)

    def _name_prefixes(self, max_types: int) -> None:
        seen: set[int] = set()
        forks: Counter[int] = Counter()
        for _, chain in self.rows:
            if 0 < (shared := leading(chain.keys, seen)) < len(chain.keys):
                forks[chain.keys[shared - 1]] += 1
            seen.update(chain.keys)
        least = max(_LEAST_FORKS, _FORK_SHARE * len(self.rows))
        ends = {key for key, count in forks.items() if count + 1 >= least}
        # An opening that every prompt has tells none apart. Of real prompts, it does show that they are of a kind.
        self._prefix_ends = (ends - self._common) or (ends if self.is_real else set())
        counts = self._count_ends()
        self._prefix_ends = {key for key, count in counts.most_common(max_types) if count >= least}
        self._names = {
            key: f"prefix-{rank:02}" for rank, (key, _) in enumerate(self._count_ends().most_common())
        }

    def _count_ends(self) -> Counter[int]:
        return Counter(end for _, chain in self.rows if (end := self._deepest_end(chain)) is not None)


def _head(requests: Iterable[Row]) -> list[tuple[Row, Chain]]:
    rows: list[tuple[Row, Chain]] = []
    blocks = 0
    for row in requests:
        rows.append((row, chain := chain_of(row)))
        blocks += len(chain.keys) * (_TEXT_BLOCK_COST if isinstance(row, RealPrompt) else 1)
        if len(rows) == _MOST_REQUESTS or blocks >= _MOST_BLOCKS:
            break
    return rows


def _common_keys(chains: Sequence[Chain]) -> set[int]:
    """One prompt by itself shares nothing."""
    return set(chains[0].keys).intersection(*(chain.keys for chain in chains)) if chains[1:] else set()
