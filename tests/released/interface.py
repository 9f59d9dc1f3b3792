"""Lists what programs may rely on, a line for each thing. `python -m tests.released.interface` prints it."""

import inspect
import re
from pathlib import Path

import msgspec.inspect as schema
import typer.main

from alh import api
from alh.cli import commands, output
from alh.experiments.ablate.result import Ablation
from alh.launch.command import EngineFile
from alh.logs.columns import COLUMNS
from alh.model.verdict import Verdict
from alh.probes.result import ProbeVerdict
from alh.workload.describe import Description
from alh.workload.spec import Spec

ROOT = Path(__file__).parents[2]
DOCUMENTS = {
    "json verdict": Verdict,
    "json probe": ProbeVerdict,
    "json ablate": Ablation,
    "json workload": Description,
    "yaml workload": Spec,
    "yaml engine": EngineFile,
}


def flags(command, name):
    for parameter in command.params:
        yield from (
            f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag[0] == "-"
        )
    for word, child in getattr(command, "commands", {}).items():
        yield f"{name} {word}"
        yield from flags(child, f"{name} {word}")


def keys(kind, path):
    match kind:
        case schema.StructType():
            for field in kind.fields:
                yield f"{path}.{field.encode_name}"
                yield from keys(field.type, f"{path}.{field.encode_name}")
        case schema.EnumType():
            yield from (f"{path}={member.value}" for member in kind.cls)
        case schema.LiteralType():
            yield from (f"{path}={value}" for value in kind.values)
        case schema.UnionType():
            yield from (line for member in kind.types for line in keys(member, path))
        case schema.DictType():
            yield from (*keys(kind.key_type, path), *keys(kind.value_type, path))
        case schema.CollectionType():
            yield from keys(kind.item_type, path)
        case schema.Metadata():
            yield from keys(kind.type, path)


def python():
    for name in api.__all__:
        yield f"python {name}"
        if inspect.isfunction(value := getattr(api, name)):
            yield from (f"python {name}({argument})" for argument in inspect.signature(value).parameters)


def interface():
    source = "".join(path.read_text() for path in (ROOT / "alh").rglob("*.py"))
    return {
        *flags(typer.main.get_command(commands()), "alh"),
        *(line for name, kind in DOCUMENTS.items() for line in keys(schema.type_info(kind), name)),
        *python(),
        *(f"exit {name}={code}" for name, code in vars(output).items() if name.startswith("EXIT_")),
        *(f"column {name}" for name in COLUMNS),
        *(f"workload {path.stem}" for path in (ROOT / "workloads").glob("*.yaml")),
        *(f"route {route}" for route in re.findall(r'(?:web\.|\.add_)(?:get|post)\("(/[^"]*)"', source)),
        *(f"variable {name}" for name in re.findall(r'"(ALH_[A-Z_]+)"', source)),
        # The exporter's own test holds this page to what it serves.
        *(f"metric {name}" for name in re.findall(r"`(alh_\w+)", (ROOT / "docs/metrics.md").read_text())),
    }


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
