import json

import pytest

from tcpforensics.metrics import METRICS
from tcpforensics.tools.tables.definitions import DEFINITIONS, TABLE_COLUMNS
from tests import packets as p
from tests.commands import build_upload, get_error_line, run_cli, run_csv, run_json
from tests.grading.uploads import UPLOAD, UPLOAD_TIMELINE, build_capture, build_frames

LOSS_TIMELINE = """
    0.000 > 1:1001 lost
    0.001 > 1001:6001 split
    0.041 < ack 1 sack 1001:2001 win 59000
    0.042 < ack 1 sack 1001:3001 win 61000
    0.043 < ack 1 sack 1001:4001 win 62000
    0.044 > 1:1001
    0.084 < ack 6001
    0.085 > 6001:7001 lost
    0.400 > 6001:7001
    0.440 < ack 7001
"""


def read_values(capture, *options):
    return run_json("tables", "-", *options, stdin=capture)["flows"][0]


@pytest.mark.parametrize("origin", [1_000_000, 2**32 - 1000])
def test_segments_acks_and_rounds(origin):
    values = read_values(build_capture(UPLOAD_TIMELINE, origin=origin))
    assert [(row["seq"], row["ack_frame"], row["rtt_ms"], row["estimated_rtt_ms"]) for row in values["first_segments"]][
        :3
    ] == [
        (1, 7, 40, 40),
        (501, 9, 48, 41),
        (1501, 9, 48, 41.875),
    ]
    assert values["first_segments"][2]["seq_raw"] == (values["syn_seq_raw"] + 1501) % 2**32
    assert [row["acked_bytes"] for row in values["ack_steps"]] == [500, 2000, 1000]
    assert [row["segments"] for row in values["round_table"]] == [3, 1]
    assert (values["acked_bytes"], values["throughput_bps"], values["first_flight_segments"]) == (3500, 280_000, 3)


def test_retransmissions_have_the_textbook_label_and_wiresharks():
    values = read_values(build_capture(LOSS_TIMELINE), *(f"--table={name}" for name in TABLE_COLUMNS))
    assert [(row["seq"], row["textbook"], row["wireshark"]) for row in values["retransmission_table"]] == [
        (1, "triple duplicate ACK", "Retransmission"),
        (6001, "timeout", "Retransmission"),
    ]
    assert [row["wireshark"] for row in values["first_triple_acks"]] == ["Window Update"] * 3
    assert all(tuple(row) == columns for name, columns in TABLE_COLUMNS.items() for row in values[name])


def test_csv_has_one_table_and_text_has_every_digit():
    assert [row["acked_bytes"] for row in run_csv("tables", "-", "-t", "ack_steps", stdin=UPLOAD)] == [
        "500",
        "2000",
        "1000",
    ]
    assert "exactly one --table" in get_error_line("tables", "-", "-f", "csv")
    assert " 280000 " in run_cli("tables", "-", stdin=UPLOAD).stdout


def test_no_value_has_the_name_of_a_metric():
    assert not DEFINITIONS.keys() & METRICS.keys()


def test_kurose_ross_finds_the_upload_among_larger_flows():
    upload = build_frames("0.000 > 1:150001 split\n0.040 < ack 150001", scale=4)
    others = [
        frame for port in range(40) for frame in build_upload(1000, port=41000 + port, start=p.START_TIME_NS + 10**9)
    ]
    download = build_frames(
        "2.000 > syn isn 9\n2.040 < syn ack 1\n2.040 > ack 1\n2.1 < 1:300001 split", handshake=False
    )
    result = run_json("grade", "kurose-ross", "-", "--key", stdin=p.build_pcap([*upload, *others, *download]))
    answers = {answer["id"]: answer["measured"] for answer in result["submissions"][0]["runs"][0]["answers"]}
    assert (answers["stream"], answers["bytes"], answers["segments_per_round"]) == (0, 150_000, [150])


def test_kurose_ross_key_matches_real_uploads(shared_directory):
    if not (path := shared_directory / "cases" / "courses" / "answers.json").exists():
        pytest.skip("--shared-directory has no captures of other courses")
    for case in json.loads(path.read_bytes()):
        if case["assignment"] == "kurose-ross":
            (run,) = run_json("grade", "kurose-ross", path.with_name(case["file"]), "--key")["submissions"][0]["runs"]
            assert {answer["id"]: answer["measured"] for answer in run["answers"]} == case["answers"]
