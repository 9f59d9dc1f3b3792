"""What a run remembers beside its records, such as its place in a log, so that a later process can go on."""

from typing import TypeVar, cast

import msgspec

from alh.errors import UsageError
from alh.store.run import RunWriter

_Value = TypeVar("_Value")


class State:
    """The recorder commits a value together with the records that were added before it, so no crash parts them."""

    def __init__(self, store: RunWriter) -> None:
        self.folder = store.folder
        self._saved = store.state()  # as JSON
        self._changed: dict[str, object] = {}

    def recall(self, key: str, kind: type[_Value]) -> _Value | None:
        if key in self._changed:
            return cast(_Value, self._changed[key])
        try:
            return msgspec.json.decode(self._saved[key], type=kind) if key in self._saved else None
        except msgspec.DecodeError as error:
            raise UsageError(f"cannot read the state {key!r} in {self.folder}: {error}") from None

    def remember(self, key: str, value: object) -> None:
        self._changed[key] = value

    def take_changes(self) -> dict[str, bytes]:
        """Encoded now, since their owners go on changing them while they wait for the disk."""
        changes = {key: msgspec.json.encode(value) for key, value in self._changed.items()}
        self._saved |= changes
        self._changed = {}
        return changes
