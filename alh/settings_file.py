"""Reads a YAML file into a typed struct, with errors that name the key and suggest the right one."""

import difflib
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from alh.errors import UsageError
from alh.text_file import read_text

MAX_BYTES = 256 * 1024
_MAX_NODES = 100_000  # aliases count each time, so that a small file cannot expand without bound

_Settings = TypeVar("_Settings", bound=msgspec.Struct)

# An argument or a variable's value, which people write without quotes when it is a number or a boolean.
Word = str | int | float | bool


def as_word(word: Word) -> str:
    return str(word).lower() if isinstance(word, bool) else str(word)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where plain YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"`{key.value}` is repeated", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_settings(path: Path, kind: type[_Settings]) -> _Settings:
    text = read_text(path, MAX_BYTES, "YAML file")
    try:
        document = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None
    if document is None:
        raise UsageError(f"{path} is empty")
    _refuse_expansion(path, document)
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {_explain(str(error), kind)}") from None


def _refuse_expansion(path: Path, document: object) -> None:
    pending = [document]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, dict | list):
            pending += node.values() if isinstance(node, dict) else node
        if len(pending) > _MAX_NODES:
            break
    raise UsageError(f"{path} expands to more than the limit of {_MAX_NODES:,} values")


def _explain(problem: str, kind: type[msgspec.Struct]) -> str:
    unknown = re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `\$\.(.*)`)?", problem)
    if not unknown:
        return problem.replace(" - at `$.", ", at `")
    key, section = unknown[1], re.sub(r"\[.*?\]", "", unknown[2] or "")
    wrong = f"{section}.{key}" if section else key
    known = _keys(msgspec.inspect.type_info(kind))
    misplaced = [name for name in known if name.rpartition(".")[2] == key]
    if guesses := misplaced or difflib.get_close_matches(wrong, known, n=1):
        return f"unknown key `{wrong}`; did you mean `{guesses[0]}`?"
    return (
        f"unknown key `{wrong}`; use one of {', '.join(k for k in known if k.rpartition('.')[0] == section)}"
    )


def _keys(info: msgspec.inspect.Type, prefix: str = "") -> list[str]:
    """Every dotted key that the schema allows."""
    match info:
        case msgspec.inspect.StructType(fields=fields):
            return [key for f in fields for key in (prefix + f.name, *_keys(f.type, f"{prefix}{f.name}."))]
        case msgspec.inspect.UnionType(types=types):
            return [key for member in types for key in _keys(member, prefix)]
        case msgspec.inspect.CollectionType(item_type=item):
            return _keys(item, prefix)
    return []
