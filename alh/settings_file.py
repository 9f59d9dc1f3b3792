"""Reads a YAML file into a typed struct, with errors that name the key and suggest the right one."""

import difflib
import re
from collections.abc import Hashable, Iterator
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
    cause, _, place = problem.partition(" - at `$.")
    section = re.sub(r"\[.*?\]|`", "", place)
    known = _keys(msgspec.inspect.type_info(kind))
    if cause.startswith("Invalid enum value") and section in known:
        return (
            f"`{section}` cannot be {cause.split(maxsplit=3)[3]}; use {' or '.join(_choices(known[section]))}"
        )
    if not (unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause)):
        return problem.replace(" - at `$.", ", at `")
    key = unknown[1]
    wrong = f"{section}.{key}" if section else key
    misplaced = [name for name in known if name.rpartition(".")[2] == key]
    if guesses := misplaced or difflib.get_close_matches(wrong, known, n=1):
        return f"unknown key `{wrong}`; did you mean `{guesses[0]}`?"
    return (
        f"unknown key `{wrong}`; use one of {', '.join(k for k in known if k.rpartition('.')[0] == section)}"
    )


def _keys(info: msgspec.inspect.Type, prefix: str = "") -> dict[str, msgspec.inspect.Type]:
    """Every dotted key that the schema allows, with its type."""
    keys = {}
    for member in _members(info):
        for field in member.fields if isinstance(member, msgspec.inspect.StructType) else ():
            keys[prefix + field.name] = field.type
            keys |= _keys(field.type, f"{prefix}{field.name}.")
    return keys


def _choices(info: msgspec.inspect.Type) -> Iterator[str]:
    for member in _members(info):
        if isinstance(member, msgspec.inspect.LiteralType):
            yield from map(str, member.values)
        elif isinstance(member, msgspec.inspect.EnumType):
            yield from (str(choice.value) for choice in member.cls)


def _members(info: msgspec.inspect.Type) -> list[msgspec.inspect.Type]:
    """What a value, or an item of it, can be."""
    match info:
        case msgspec.inspect.UnionType(types=types):
            return [member for each in types for member in _members(each)]
        case msgspec.inspect.CollectionType(item_type=item):
            return _members(item)
    return [info]
