"""Which heading stands for which column: the user's own choice, then alh's name, then the usual ones.

A nested key is a heading too, written as a path such as `usage.prompt_tokens`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType

from alh.errors import UsageError
from alh.logs.columns import KINDS, Naming, column_named, squash

NESTED = "nested "  # starts the name of a column whose cells are JSON objects, written as text

# The likeliest first. A name that leaves the unit or the meaning open, such as `latency`, must not be here.
_USUAL = {
    "timestamp": "start_time request_start_time started_at sent_at arrival_time time ts datetime created_at created",
    "ended_at": "end_time request_end_time finished_at completed_at",
    "first_token_at": "completion_start_time",
    "prompt_tokens": "input_tokens num_prompt_tokens num_input_tokens prompt_token_count prompt_len input_len",
    "output_tokens": "completion_tokens generated_tokens num_output_tokens num_generation_tokens output_len",
    "cached_tokens": "num_cached_tokens cached_prompt_tokens cached_input_tokens prompt_cache_hit_tokens",
    "spec_steps": "num_spec_steps num_drafts spec_decode_steps spec_decode_num_drafts spec_verify_ct",
    "accepted_tokens": "num_accepted_draft_tokens accepted_draft_tokens num_accepted_tokens",
    "acceptance_length": "mean_acceptance_length spec_decode_acceptance_length",
    "ttft_s": "ttft_sec ttft_seconds time_to_first_token_s time_to_first_token_seconds",
    "ttft_ms": "time_to_first_token_ms",
    "latency_s": "latency_sec latency_seconds e2e_latency_s e2e_s duration_s duration_seconds",
    "latency_ms": "e2e_latency_ms e2e_ms request_latency_ms duration_ms response_time_ms",
    "error": "error_message error_msg error_type exception",
    "status_code": "http_status http_status_code response_code response_status",
    "success": "ok is_success succeeded",
    "failed": "is_error",
}
_BY_SQUASHED: Mapping[str, tuple[str, int]] = MappingProxyType(
    {
        squash(heading): (name, rank)
        for name in KINDS
        for rank, heading in enumerate([name, *_USUAL.get(name, "").split()])
    }
)
# Under any other key, `input_tokens` could as well be a limit or a price.
_PARENTS = frozenset(
    {"usage", "usageobject", "prompttokensdetails", "inputtokensdetails", "metrics", "speculativedecoding"}
    | {"response", "http"}
)
_OBJECTS_AS_TEXT = ("usage", "metrics", "metadata", "attributes")
_GIVEN, _GATEWAY, _A_LEVEL_DOWN = -1, 50, 100  # ranks

# Headings that mean something only in one program's log, after the squashed headings that tell it.
_GATEWAYS: Mapping[tuple[str, ...], Mapping[str, str]] = MappingProxyType(
    {
        ("starttime", "duration", "responsecode"): {  # Envoy
            "duration": "latency_ms",
            "responseflags": "envoy_flags",
        },
        ("starttime", "completionstarttime", "calltype"): {  # LiteLLM
            "cachehit": "gateway_cache_hit",
            "errorinformationerrorcode": "status_code",
            "metadataerrorinformationerrorcode": "status_code",
        },
    }
)


class Names:
    """A `Naming` for one log."""

    def __init__(self, given: Mapping[str, str] = MappingProxyType({})) -> None:
        """`given` has a path for each column that the user named. An empty one says that the log has none."""
        self.given = given
        self._given = {squash(path): name for name, path in given.items() if path}
        self._gateway: Mapping[str, str] = {}
        self._objects = {*_OBJECTS_AS_TEXT, *(squash(path.split(".")[0]) for path in given.values())}
        self._meaning = lru_cache(maxsize=4096)(self._look_up)

    @classmethod
    def of_options(cls, options: Sequence[str]) -> "Names":
        return cls(_parse_options(options))

    def __call__(self, heading: str) -> str | None:
        return self._meaning(heading)[0]

    def rank(self, heading: str) -> int:
        """Of two headings for one column, the lower is read."""
        return self._meaning(heading)[1]

    def recognise(self, headings: Iterable[str]) -> None:
        """Learns from a header, or a row's keys, whether a gateway that alh knows wrote them."""
        squashed = set(map(squash, headings))
        for telling, gateway in _GATEWAYS.items():
            if squashed.issuperset(telling) and gateway is not self._gateway:
                self._gateway = gateway
                self._meaning.cache_clear()

    def _look_up(self, heading: str) -> tuple[str | None, int]:
        if name := self._given.get(squashed := squash(heading)):
            return name, _GIVEN
        *parents, leaf = map(squash, heading.split("."))
        name, rank = _BY_SQUASHED.get(squashed, (self._gateway.get(squashed), _GATEWAY))
        if not name and parents and parents[-1] in _PARENTS and leaf in _BY_SQUASHED:
            name, rank = _BY_SQUASHED[leaf]
            rank += _A_LEVEL_DOWN * len(parents)
        if not name and squashed and squashed in self._objects:
            return NESTED + squashed, 0
        return None if self.given.get(name or "") == "" else name, rank


def _parse_options(options: Sequence[str]) -> dict[str, str]:
    """Of `--column NAME=PATH`."""
    given: dict[str, str] = {}
    for option in options:
        word, equals, path = option.partition("=")
        name, rank = _BY_SQUASHED.get(squash(word), ("", 1))
        if not equals:
            raise UsageError(f"--column takes NAME=PATH, such as cached_tokens=usage.cached, not {option!r}")
        if rank:
            known = ", ".join(name for name in KINDS if not name.startswith("alh_"))
            raise UsageError(f"--column: alh has no column {word!r}; it has {known}")
        if name in given or (path and squash(path) in map(squash, given.values())):
            raise UsageError(f"--column {option} repeats an earlier name or path")
        given[name] = path.strip()
    return given


def rank_of(heading: str, named: Naming) -> int:
    return named.rank(heading) if isinstance(named, Names) else 0


def locate_columns(headings: Collection[str], where: str, named: Naming = column_named) -> dict[str, int]:
    """The position of each known column."""
    if isinstance(named, Names):
        named.recognise(headings)
    best: dict[str, tuple[int, int]] = {}
    for position, heading in enumerate(headings):
        if name := named(heading):
            rank = rank_of(heading, named)
            if name in best and rank == best[name][0] < _GATEWAY:
                both = f"columns {best[name][1] + 1} and {position + 1}"
                raise UsageError(f"{where}: {both} are both `{name}`; remove or rename one")
            best[name] = min(best.get(name, (rank, position)), (rank, position))
    return {name: position for name, (_, position) in best.items()}
