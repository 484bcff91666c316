"""Checks `docs/report.schema.json`. `python -m tests.export.test_schema` regenerates its `*_row` definitions."""

import json
from types import NoneType
from typing import get_args, get_origin

import jsonschema
import pytest

from tcpforensics.export.conclusions import CONCLUSIONS
from tcpforensics.export.episodes import EPISODES
from tcpforensics.export.events import EVENTS
from tcpforensics.export.flows import METRIC_FIELDS, get_flow_table
from tcpforensics.export.series import SERIES
from tcpforensics.export.services import SERVICES
from tcpforensics.export.tables import Category, Epoch, Table
from tcpforensics.export.transactions import TRANSACTIONS
from tests.commands import CONNECTION_FAILED_PCAP, PACKET_LOSS_PCAP, ROOT, run_json

SCHEMA_PATH = ROOT / "docs" / "report.schema.json"
JSON_FLOWS = Table("flows", *(column for column in get_flow_table(False).columns if column.name in METRIC_FIELDS))
TABLES = (JSON_FLOWS, EVENTS, SERIES, EPISODES, CONCLUSIONS, SERVICES, TRANSACTIONS)
JSON_TYPES = {int: "integer", float: "number", Epoch: "number", bool: "boolean", str: "string", Category: "string"}


def build_row_schema(table):
    schema = {"type": "object", "required": [], "properties": {}}
    for column in table.columns:
        is_list = get_origin(column.type) is list
        types = ["null" if item is NoneType else JSON_TYPES[item] for item in get_args(column.type) or [column.type]]
        node = schema
        for key in column.name.split("."):
            node.setdefault("type", "object")
            if key not in node.setdefault("required", []):
                node["required"].append(key)
            node = node.setdefault("properties", {}).setdefault(key, {})
        node.update(type=types if len(types) > 1 else types[0], description=column.description)
        if is_list:
            node.update(type="array", items={"type": types[0]})
        if column.unit:
            node["x-unit"] = column.unit
    return schema


def build_schema():
    schema = json.loads(SCHEMA_PATH.read_text(encoding="utf-8"))
    schema["$defs"] |= {f"{table.name}_row": build_row_schema(table) for table in TABLES}
    return schema


def test_schema_file_is_current():
    assert json.loads(SCHEMA_PATH.read_text(encoding="utf-8")) == build_schema(), __doc__


@pytest.mark.parametrize("command", ["analyze", "events", "series", "transactions"])
@pytest.mark.parametrize("path", [PACKET_LOSS_PCAP, CONNECTION_FAILED_PCAP])
def test_output_matches_schema(command, path):
    jsonschema.validate(run_json(command, path), build_schema())


if __name__ == "__main__":
    SCHEMA_PATH.write_text(json.dumps(build_schema(), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
