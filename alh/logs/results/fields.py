"""What the readers of results share."""

from collections.abc import Iterator
from typing import TypeVar

import msgspec

from alh.errors import UsageError
from alh.files.text import TextFile
from alh.logs.columns import Remark
from alh.logs.json_rows import Row

_Form = TypeVar("_Form")

Rows = Iterator[tuple[int, Row] | Remark]  # each row after its line, with the keys of alh's own log


def as_struct(value: object, form: type[_Form], file: TextFile, line: int) -> _Form:
    try:
        return msgspec.convert(value, form, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file.path}, line {line}: {error}") from None
