"""Reads YAML's unquoted scalars as people mean them: as written where text is wanted, and else as decimal.

PyYAML follows YAML 1.1, in which `0100` is 64, `1:30` is 90, `1e3` is text and the name `no` is false.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import yaml
from msgspec import inspect

_TAG = "tag:yaml.org,2002:"
_WHOLE = re.compile(r"[-+]?[0-9][0-9_]*$")
_WITH_EXPONENT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$")


@dataclass(frozen=True)
class _Scalar:
    text: str
    value: object


class Loader(yaml.CSafeLoader):
    """What it loads has to go through `as_wanted`. It refuses a repeated key, where YAML keeps the last."""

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

    def construct_both(self, node: yaml.ScalarNode) -> _Scalar:
        text = str(self.construct_scalar(node))
        if node.tag == f"{_TAG}int" and _WHOLE.match(text):
            return _Scalar(text, int(text.replace("_", "")))
        if node.tag in (f"{_TAG}int", f"{_TAG}float") and ":" in text:
            return _Scalar(text, text)
        return _Scalar(text, yaml.CSafeLoader.yaml_constructors[node.tag](self, node))


Loader.add_implicit_resolver(f"{_TAG}int", _WHOLE, "-+0")
Loader.add_implicit_resolver(f"{_TAG}float", _WITH_EXPONENT, "-+.0123456789")
for _name in ("bool", "int", "float", "timestamp"):
    Loader.add_constructor(_TAG + _name, Loader.construct_both)


def as_wanted(loaded: object, wanted: inspect.Type) -> Any:
    """Plain values, for `msgspec.convert` to check against the same type."""
    options = wanted.types if isinstance(wanted, inspect.UnionType) else (wanted,)
    match loaded:
        case _Scalar(text, value):
            if any(isinstance(option, inspect.StrType) for option in options):
                return text
            is_whole = isinstance(value, float) and value.is_integer() and _WITH_EXPONENT.match(text)
            is_count = any(isinstance(option, inspect.IntType) for option in options)
            return int(float(text)) if is_whole and is_count else value
        case list():
            return [as_wanted(item, _part_type(options, None)) for item in loaded]
        case dict():
            named = {key.text if isinstance(key, _Scalar) else key: item for key, item in loaded.items()}
            return {key: as_wanted(item, _part_type(options, key)) for key, item in named.items()}
    return loaded


def _part_type(options: tuple[inspect.Type, ...], key: object) -> inspect.Type:
    """Of a mapping's value at `key`, or with no key, of a list's items."""
    for option in options:
        match option:
            case inspect.CollectionType(item_type=part) if key is None:
                return part
            case inspect.DictType(value_type=part):
                return part
            case inspect.StructType(fields=fields):
                for field in fields:
                    if field.encode_name == key:
                        return field.type
    return inspect.AnyType()
