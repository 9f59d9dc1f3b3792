"""Which vLLM releases have which bug. The patches and the notes on known-bad releases both read this."""

import re
from dataclasses import dataclass

NEWEST_KNOWN = "0.36.0"
SAMPLER_SERIES = "0.36"  # whose sampler the patch of that name was written against

_VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})\.(\d{1,4})(?:\.\d+)?(?P<early>\.?(?:a|b|rc|dev)\d)?")


def release_order(version: str) -> tuple[int, ...] | None:
    """A key that sorts releases, each after its own candidates. None if `version` names no release.

    A build without tags calls itself `0.1.dev123`, or `0.0.0`. Suffixes such as `+cpu` and `.post1` are ignored.
    """
    match = _VERSION.match(version.strip())
    if match is None:
        return None
    numbers = tuple(int(number) for number in match.groups()[:3])
    return (*numbers, 0 if match["early"] else 1) if any(numbers) else None


def _known(release: str) -> tuple[int, ...]:
    order = release_order(release)
    assert order is not None
    return order


def is_newer_than_known(version: str) -> bool:
    return (release_order(version) or ()) > _known(NEWEST_KNOWN)


@dataclass(frozen=True)
class Bug:
    patch: str
    first: str
    last: str
    fixed: str
    also_earlier: bool = False  # releases before `first` have the bug too, but the patch does not fit them

    @property
    def releases(self) -> str:
        return self.first if self.first == self.last else f"{self.first} to {self.last}"

    def needs_patch(self, version: str) -> bool | None:
        """None where the version does not tell, as with a build made between two releases."""
        order = release_order(version)
        if order is None:
            return None
        if order >= _known(self.fixed):
            return False
        if _known(self.first) <= order <= _known(self.last):
            return True
        if order[:3] < _known(self.first)[:3] and not self.also_earlier:
            return False
        return None

    def is_in(self, version: str) -> bool:
        order = release_order(version)
        earlier = self.also_earlier and order is not None and order < _known(self.first)
        return earlier or bool(self.needs_patch(version))


LOOKAHEAD = Bug("lookahead", first="0.10.1", last="0.22.1", fixed="0.23.0")
HYBRID_EAGLE = Bug("hybrid-eagle", first="0.14.0", last="0.19.1", fixed="0.20.0")
PREEMPT_DRAFTS = Bug("preempt-drafts", first="0.13.0", last="0.13.0", fixed="0.14.0", also_earlier=True)
EAGLE_RETENTION = Bug("eagle-retention", first="0.27.0", last="0.29.0", fixed="0.30.0")
BUGS = (LOOKAHEAD, HYBRID_EAGLE, PREEMPT_DRAFTS, EAGLE_RETENTION)
