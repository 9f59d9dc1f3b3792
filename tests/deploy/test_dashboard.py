"""The dashboard's form. tests/deploy/test_end_to_end.py runs its queries."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from alh.alerts.grafana import dashboard_path

DASHBOARD = json.loads(dashboard_path().read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
SCHEMAS = Path(__file__).parents[3] / "shared" / "grafana"


def check(value, schema_name, definition):
    path = SCHEMAS / f"{schema_name}.jsonschema.json"
    if not path.exists():
        pytest.skip(f"the JSON Schemas of grafana-foundation-sdk are not in {SCHEMAS}")
    definitions = json.loads(path.read_text())["definitions"]
    Draft7Validator({"definitions": definitions, "$ref": f"#/definitions/{definition}"}).validate(value)


def test_it_passes_grafanas_schemas():
    check(DASHBOARD, "dashboard", "Dashboard")
    for annotation in DASHBOARD["annotations"]["list"]:
        check(annotation["target"], "dashboard", "AnnotationTarget")
    for panel in PANELS:
        for target in panel["targets"]:
            check(target, "prometheus", "Dataquery")
        if panel["type"] != "table":
            check(panel["options"], panel["type"], "Options")
        if panel["type"] == "timeseries":
            check(panel["fieldConfig"]["defaults"].get("custom", {}), "timeseries", "FieldConfig")


def test_panels_are_distinct_do_not_overlap_and_use_the_chosen_data_source():
    boxes = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = Counter(
        cell
        for b in boxes
        for cell in product(range(b["x"], b["x"] + b["w"]), range(b["y"], b["y"] + b["h"]))
    )
    assert set(cells.values()) == {1}
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(boxes)
    assert {panel["datasource"]["uid"] for panel in PANELS} == {"${datasource}"}
