"""Which of a watch's URLs are fronts, which of their workers it may read, and which stay unseen."""

from collections.abc import Collection

from alh.model.records import EventKind
from alh.run.recorder import Recorder
from alh.server.access import Access
from alh.server.endpoint import Endpoint
from alh.server.fronts import MAX_WORKERS, Front

_KEY = "unseen behind fronts"
_DESCRIBED_FRONTS = 3


class Fronts:
    def __init__(self, named: Collection[str], access: Access, recorder: Recorder) -> None:
        """`named` has the names of the replicas that the user gave."""
        self._named = named
        self._access = access
        self._recorder = recorder
        self._fronts: dict[str, Front] = {}
        self.workers: dict[str, Endpoint] = {}  # by name: those that are listed and allowed, and not named
        self._tell_detector()  # an earlier watch of this folder may have had other URLs

    def get(self, name: str) -> Front | None:
        return self._fronts.get(name)

    def set(self, name: str, front: Front | None) -> None:
        if front == (before := self._fronts.get(name)):
            return
        if front:
            self._fronts[name] = front
        else:
            del self._fronts[name]
        listed = (worker for each in self._fronts.values() for worker in each.allowed_workers(self._access))
        found = {worker.name: worker for worker in listed if worker.name not in self._named}
        self.workers = dict(list(found.items())[: max(MAX_WORKERS - len(self._named), 0)])
        if front and not before:
            read = sum(map(self._is_read, front.workers))
            seen = f"{name} is {front.kind}; alh reads {read:,} of the {len(front.workers):,} workers that it lists."
            self._recorder.note(seen if read else front.describe(name, "--url"))
        self._tell_detector()

    def stands_aside(self, name: str) -> bool:
        """Whether its own page shows no more than that it is up."""
        front = self._fronts.get(name)
        return front is not None and (not front.is_transparent or any(map(self._is_read, front.workers)))

    def _is_read(self, url: str) -> bool:
        name = url.partition("://")[2]
        return name in self._named or name in self.workers

    def _tell_detector(self) -> None:
        gaps = []
        for name, front in sorted(self._fronts.items()):
            unread = tuple(url for url in front.workers if not self._is_read(url))
            # Where it lists none, the other URLs are taken to be its workers.
            is_alone = not front.workers and len(self._named) == len(self._fronts)
            if self.stands_aside(name) and (unread or is_alone):
                gaps.append(Front(front.kind, unread).describe(name, "--url"))
        message, state = " ".join(gaps[:_DESCRIBED_FRONTS]), self._recorder.state
        if message != (state.recall(_KEY, str) or ""):
            state.remember(_KEY, message)
            self._recorder.event(EventKind.FRONT, message)
