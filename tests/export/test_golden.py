"""Pins the public keys and types of each command's JSON and CSV, and values that no estimate affects.

Added fields pass. `python -m tests.export.test_golden` adds them to `golden.json`, and never removes a key.
"""

import csv
import io
import json
from collections import defaultdict
from pathlib import Path

import pytest
from click.testing import CliRunner

from tcpforensics.cli import main
from tests.commands import PACKET_LOSS_PCAP, SAMPLES, SLOW_START_PCAP, run_csv, run_json

GOLDEN_PATH = Path(__file__).with_name("golden.json")
BOTH_FORMATS = {
    "analyze": ["analyze", PACKET_LOSS_PCAP],
    "multi-file": ["analyze", PACKET_LOSS_PCAP, SLOW_START_PCAP, "-j1"],
    "transactions": ["transactions", SAMPLES / "nagle_delayed_ack.pcap.gz"],
    "events": ["events", PACKET_LOSS_PCAP],
    "series": ["series", PACKET_LOSS_PCAP],
    "compare": ["compare", PACKET_LOSS_PCAP, SLOW_START_PCAP],
    "grade": ["grade", "lab-part3", SAMPLES / "lab" / "part3.pcap.gz", "-j1"],
}
COMMANDS = {f"{name}.{suffix}": args for name, args in BOTH_FORMATS.items() for suffix in ("json", "csv")} | {
    "verbose.json": ["analyze", PACKET_LOSS_PCAP, "--verbose"],
    "explain.json": ["explain", PACKET_LOSS_PCAP],
    "explain-frame.json": ["explain", PACKET_LOSS_PCAP, "--frame", 64],
    "locate.json": ["locate", PACKET_LOSS_PCAP, SAMPLES / "packet_loss_receiver.pcap.gz"],
    "crosscheck.json": ["crosscheck", PACKET_LOSS_PCAP],
    "grade.gradescope": BOTH_FORMATS["grade"],
}


def iter_leaf_types(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iter_leaf_types(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for item in value:
            yield from iter_leaf_types(item, f"{path}[]" if path else "")
    else:
        yield path, {int: "number", float: "number", str: "string", bool: "boolean"}.get(type(value), "any")


def parse_csv_cell(cell):
    try:
        return json.loads(cell or "null")
    except ValueError:
        return cell


def collect_paths_by_type(name):
    """Return the key paths of a command's output by JSON type. The type "any" has every path, even if null."""
    output_format = name.rpartition(".")[2]
    text = CliRunner().invoke(main, [*map(str, COMMANDS[name]), "-f", output_format], catch_exceptions=False).stdout
    if output_format == "csv":
        document = [{key: parse_csv_cell(row[key]) for key in row} for row in csv.DictReader(io.StringIO(text))]
    else:
        document = json.loads(text)
    paths = defaultdict(set)
    for path, type_name in iter_leaf_types(document):
        paths[type_name].add(path)
        paths["any"].add(path)
    return paths


@pytest.mark.parametrize("name", COMMANDS)
def test_public_keys_keep_their_names_and_types(name):
    actual = collect_paths_by_type(name)
    for type_name, paths in json.loads(GOLDEN_PATH.read_text())[name].items():
        assert set(paths.split()) - actual[type_name] == set(), type_name


def test_exact_values_are_unchanged():
    report, (row,) = run_json("analyze", PACKET_LOSS_PCAP), run_csv("analyze", PACKET_LOSS_PCAP)
    (flow,) = report["flows"]
    assert (report["schema"], report["capture"]["frames"]) == (1, 1966)
    assert (flow["src"], flow["bytes"], flow["verdict"]["limit"]) == ("10.13.1.1:5201", 1_703_936, "packet_loss")
    assert (row["bytes"], row["resends"], row["verdict.limit"]) == ("1703936", "32", "packet_loss")


if __name__ == "__main__":
    golden = json.loads(GOLDEN_PATH.read_text())
    for name in COMMANDS:
        paths_by_type, recorded = collect_paths_by_type(name), golden.setdefault(name, {})
        paths_by_type["any"] -= paths_by_type["number"] | paths_by_type["string"] | paths_by_type["boolean"]
        for type_name, paths in paths_by_type.items():
            if names := {path for path in paths if " " not in path} | set(recorded.get(type_name, "").split()):
                recorded[type_name] = " ".join(sorted(names))
    GOLDEN_PATH.write_text(json.dumps(golden, indent=2) + "\n")
