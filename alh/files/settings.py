"""Reads a YAML file into a typed struct, with errors that name the key and suggest the right one."""

import difflib
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from alh.errors import UsageError
from alh.files.text import read_text
from alh.files.yaml_scalars import Loader, as_wanted

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
# What an alias stands for counts each time, so that a small file cannot expand without bound.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * 1024 * 1024
_LONGEST_KEY = 80  # that a message quotes
_SLIPS = (
    (r"^ *\t", "indent with spaces, not tabs"),
    (r"(^ *|:)\xa0", "replace the no-break space with a plain one"),
    (r"^```", "remove the Markdown fence"),
)

_Settings = TypeVar("_Settings", bound=msgspec.Struct)

# An argument or a variable's value. One from a file is always text, as it was written.
Word = str | int | float | bool


def as_word(word: Word) -> str:
    return str(word).lower() if isinstance(word, bool) else str(word)


def read_settings(path: Path, kind: type[_Settings]) -> _Settings:
    text = read_text(path, MAX_BYTES, "YAML file")
    try:
        _refuse_excess(text)
        document = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        if not (mark := error.problem_mark):
            raise UsageError(f"{path}: {error.problem}") from None
        problem = f"{error.problem}{_hint(text, mark.line)}"
        if (start := error.context_mark) and start.line < mark.line:  # an open quote is noticed much later
            problem = f"{error.context} that starts on line {start.line + 1}, {problem}"
        raise UsageError(f"{path}, line {mark.line + 1}: {problem}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None
    if document is None:
        raise UsageError(f"{path} is empty")
    try:
        return msgspec.convert(as_wanted(document, msgspec.inspect.type_info(kind)), kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {_explain(str(error), kind)}") from None


def _hint(text: str, line: int) -> str:
    """For slips that the parser cannot name, and that may be invisible. It can notice one a line late."""
    near = "\n".join(text.split("\n")[max(0, line - 1) : line + 1])
    return next((f"; {hint}" for pattern, hint in _SLIPS if re.search(pattern, near, re.MULTILINE)), "")


def _refuse_excess(text: str) -> None:
    """Before the document is built, which expands its merge keys."""
    depth = characters = 0
    for event in yaml.parse(text, Loader):  # libyaml would compose any depth, and overflow the stack
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _limit(depth, MAX_DEPTH, "levels of nesting", event.start_mark)
    nodes = [(yaml.compose(text, Loader), 1)]
    for node, depth in nodes:  # which grow, by an alias's node each time that it is used
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            _limit(characters, MAX_CHARACTERS, "characters", node.start_mark)
        elif node:
            parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            nodes.extend((part, depth + 1) for part in parts)
            _limit(len(nodes), MAX_VALUES, "values", node.start_mark)
            _limit(depth, MAX_DEPTH, "levels of nesting", node.start_mark)


def _limit(amount: int, limit: int, unit: str, mark: Any) -> None:
    if amount > limit:
        problem = f"it expands to more than the limit of {limit:,} {unit}"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _explain(problem: str, kind: type[msgspec.Struct]) -> str:
    cause, _, place = problem.partition(" - at `$.")
    section = re.sub(r"\[.*?\]|`", "", place)
    known = _keys(msgspec.inspect.type_info(kind))
    if cause.startswith("Invalid enum value") and section in known:
        return (
            f"`{section}` cannot be {cause.split(maxsplit=3)[3]}; use {' or '.join(_choices(known[section]))}"
        )
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", cause, re.DOTALL):
        return _explain_key(unknown[1][:_LONGEST_KEY], section, list(known))
    if cause.startswith("Expected `object") and (keys := _keys_under(section, list(known))):
        return f"{f'`{section}`' if section else 'the file'} takes keys, such as {', '.join(keys)}"
    return problem.replace(" - at `$.", ", at `")


def _explain_key(key: str, section: str, known: list[str]) -> str:
    wrong = f"{section}.{key}" if section else key
    beside = _keys_under(section, known)
    spelled = key.lower().replace("-", "_")

    def alike(names: list[str], cutoff: float) -> list[str]:
        leaves = difflib.get_close_matches(spelled, {name.rpartition(".")[2] for name in names}, 1, cutoff)
        return [name for name in names if name.rpartition(".")[2] in leaves]

    guesses = (
        alike(beside, 0.8)
        or alike(known, 1)  # in the wrong section
        or alike(beside, 0.6)
        or alike(known, 0.8)
        or [name for name in beside if spelled in name.rpartition(".")[2].split("_")]
    )
    if wrong in known:
        return f"unknown key `{wrong}`; write each part of it on its own line, indented under the one before"
    if guesses:
        return f"unknown key `{wrong}`; did you mean {' or '.join(f'`{name}`' for name in guesses)}?"
    return f"unknown key `{wrong}`; use one of {', '.join(beside)}"


def _keys_under(section: str, known: list[str]) -> list[str]:
    return [name for name in known if name.rpartition(".")[0] == section]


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
