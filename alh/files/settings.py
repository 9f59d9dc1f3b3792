"""Reads a YAML file into a typed struct, with errors that name the key and suggest the right one."""

import difflib
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from alh.errors import UsageError
from alh.files.text import read_text
from alh.files.yaml_scalars import ScalarLoader, as_wanted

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


class _Loader(ScalarLoader):
    """Refuses a repeated key, where plain YAML would silently keep the last."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML's, for such as the date 2026-13-01
            problem = f"this is no valid {node.tag.rpartition(':')[2]}; if it is text, put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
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
        _refuse_excess(text)
        document = yaml.load(text, _Loader)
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
    """Goes by the parser's events, since merge keys expand and nesting recurses while a document is built."""
    values = characters = 0
    sizes: dict[str | None, tuple[int, int, int]] = {}  # of each anchor: values, characters and depth
    opened: list[tuple[str | None, int, int]] = []  # each collection's anchor, and the counts before it
    deepest = [0]  # the level reached within the document, and within each of them
    for event in yaml.parse(text, _Loader):
        size = 0, 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            deepest.append(0)
            sizes[event.anchor] = MAX_VALUES + 1, 0, 0  # within itself, it would expand for ever
            size = 1, 0, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            size = 0, 0, deepest.pop() - len(opened)
            sizes[anchor] = values - values_before, characters - characters_before, size[2]
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, size)
        values, characters = values + size[0], characters + size[1]
        deepest[-1] = max(deepest[-1], len(opened) + size[2])
        for amount, limit, problem in (
            (values, MAX_VALUES, "it expands to more than the limit of {:,} values"),
            (characters, MAX_CHARACTERS, "it expands to more than the limit of {:,} characters"),
            (deepest[-1], MAX_DEPTH, "it is nested deeper than the limit of {} levels"),
        ):
            if amount > limit:
                mark: Any = event.start_mark  # libyaml's has a class of its own
                raise yaml.MarkedYAMLError(problem=problem.format(limit), problem_mark=mark)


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
