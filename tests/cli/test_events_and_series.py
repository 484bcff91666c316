"""`events` and `series`, and the writer of their rows."""

import csv
import io
import json
import random
from decimal import Decimal

import numpy as np
import pytest
from msgspec.json import encode

from tcpforensics.analysis.query import Query
from tcpforensics.export import series
from tcpforensics.export.columns import BATCH_ROWS, EpochArray, LabelArray, TableWriter
from tcpforensics.export.tables import Category, Column, Epoch, Table
from tcpforensics.pipeline.scan import find_largest_flows
from tcpforensics.timeseries import packets, sender_series
from tests import packets as p
from tests.commands import PACKET_LOSS_PCAP, build_upload, build_uploads, get_error_line, run_cli, run_csv, run_json


def build_keep_alive(time):
    return p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(seq=100, ack=1), ip_id=time)), time=time)


def test_retransmission_event_includes_evidence():
    retransmissions = run_json("events", PACKET_LOSS_PCAP, "--event", "retransmit")["events"]
    first = retransmissions[0]
    assert len(retransmissions) == 32
    assert (first["frame"], first["event"], first["src"]) == (64, "retransmit_fast", "10.13.1.1:5201")
    assert (first["earlier_frame"], first["trigger_frame"], first["duplicate_acks"]) == (22, 63, 3)


def test_table_formats_evidence():
    first = run_cli("events", PACKET_LOSS_PCAP, "-e", "retransmit_fast").stdout.splitlines()[1]
    assert first.endswith("repeats frame 22, 0.0 ms after frame 63, 3 dupACKs before it")


def test_a_duplicate_ack_belongs_to_the_side_that_sent_it():
    assert {row["src"] for row in run_csv("events", PACKET_LOSS_PCAP, "-e", "duplicate_ack")} == {"10.13.2.2:36832"}


def test_epochs_equal_frame_timestamps_after_backward_clock_step():
    times = [
        p.START_TIME_NS + 86_400 * p.NS_PER_SECOND + 1,
        p.START_TIME_NS + 50 * p.NS_PER_SECOND + 7,
        p.START_TIME_NS + 60 * p.NS_PER_SECOND + 999_999_999,
    ]
    rows = run_csv("events", "-", stdin=p.build_pcap([*build_upload(100), *map(build_keep_alive, times)]))
    assert rows[-1]["frame"] == "7"
    assert [Decimal(row["epoch"]) * p.NS_PER_SECOND for row in rows] == [times[int(row["frame"]) - 5] for row in rows]


def test_empty_event_list_is_valid_document():
    assert run_json("events", "-", stdin=build_uploads(100)) == {"schema": 1, "events": []}
    assert run_cli("events", "-", "-f", "csv", stdin=build_uploads(100)).stdout.startswith(
        "frame,epoch,stream,src,dst,event,"
    )


def test_series_has_every_flow_in_time_order():
    rows = run_csv("series", "-", stdin=build_uploads(100, 200))
    actual = [(row["src"], row["in_flight_bytes"]) for row in rows]
    assert actual == [
        ("10.0.0.1:40000", "100"),
        ("10.0.0.1:40000", "0"),
        ("10.0.0.1:40001", "200"),
        ("10.0.0.1:40001", "0"),
    ]
    assert [row["epoch"] for row in rows] == sorted(row["epoch"] for row in rows)


def test_series_is_independent_of_batch_size(monkeypatch):
    expected = run_cli("series", PACKET_LOSS_PCAP).stdout
    monkeypatch.setattr(series, "BATCH_ROWS", 100)
    assert len(expected.splitlines()) > 1000
    assert run_cli("series", PACKET_LOSS_PCAP).stdout == expected


def test_columns_are_independent_of_batch_size(monkeypatch):
    capture, (flow,) = find_largest_flows([PACKET_LOSS_PCAP], Query())
    expected = sender_series.build_state_series(flow), packets.get_events(capture)
    monkeypatch.setattr(packets, "BATCH_ROWS", 7)
    monkeypatch.setattr(sender_series, "BATCH_ROWS", 7)
    np.testing.assert_equal((sender_series.build_state_series(flow), packets.get_events(capture)), expected)


def test_float_uses_shortest_form_with_six_decimals():
    rng = random.Random(2)
    values = np.array([0.0, -1e-9, *(rng.uniform(-1, 1) * 10 ** rng.randrange(-7, 18) for _ in range(2000))])
    TableWriter(file := io.BytesIO(), "csv", Table("rows", Column("value", float, "", ""))).write({"value": values})
    assert file.getvalue().split()[1:] == [encode(value) for value in values.round(6).tolist()]


@pytest.mark.parametrize("command", ["events", "series"])
def test_several_captures_need_join(command):
    assert "--join" in get_error_line(command, PACKET_LOSS_PCAP, PACKET_LOSS_PCAP)


@pytest.mark.parametrize(("output_format", "origin"), [("csv", 0), ("json", p.START_TIME_NS + 1)])
def test_table_round_trips(output_format, origin):
    rng, size = random.Random(1), BATCH_ROWS + 5
    counts = [rng.choice([None, 0, -1, 7, 7, 2**52]) for _ in range(size)]
    float_values = [rng.choice([None, 0.0, 1e-6, 1.5, -40.125, 1e9]) for _ in range(size)]
    epochs = [rng.choice([0, 1, -1, -p.NS_PER_SECOND - 5, 86_400 * p.NS_PER_SECOND + 10**8 + 1]) for _ in range(size)]
    labels = [rng.randrange(2) for _ in range(size)]
    batch = {
        "count": np.array(counts, dtype=float),
        "float_value": np.array(float_values, dtype=float),
        "epoch": EpochArray(np.array(epochs) / p.NS_PER_SECOND, origin),
        "label": LabelArray(np.array(labels), ["[fd00::1]:80", 'a,"b"']),
    }
    types = {"count": int | None, "float_value": float | None, "epoch": Epoch, "label": Category}
    table = Table("rows", *(Column(name, value_type, "", "") for name, value_type in types.items()))
    writer = TableWriter(file := io.BytesIO(), output_format, table)
    writer.write(batch)
    writer.write_footer()
    text = file.getvalue().decode()
    is_json = output_format == "json"
    rows = json.loads(text, parse_float=str)["rows"] if is_json else list(csv.DictReader(io.StringIO(text)))
    assert [None if row["count"] in (None, "") else int(row["count"]) for row in rows] == counts
    assert [float(row["float_value"]) if row["float_value"] else None for row in rows] == float_values
    assert [Decimal(row["epoch"]) * p.NS_PER_SECOND - origin for row in rows] == epochs
    assert [row["label"] for row in rows] == [batch["label"].names[label] for label in labels]
