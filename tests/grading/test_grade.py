import csv
import io
import json

import pytest

from benchmarks import impairments, pcap
from tcpforensics.grading import submission_reader
from tests.grading.lab import (
    FAILING_CAPTURE,
    PART3,
    PART3_80MS,
    PASSING_CAPTURE,
    PDF_REPORT,
    build_zip,
    grade_submission,
    grade_submissions,
    run_cli,
    write_files,
)

RECORDS = list(pcap.read_records(PASSING_CAPTURE))


@pytest.fixture
def export(tmp_path):
    members = {
        "=1+1/part3.pcap": PASSING_CAPTURE,
        "<b>Zoë\x1b[2J/part3.pcap": FAILING_CAPTURE,
        "empty/part3.pcap": b"",
        "none/report.pdf": PDF_REPORT,
        "text/part3.pcap": b"No.,Time,Source\n",
    }
    return write_files(tmp_path, {"export.zip": build_zip(members)}) / "export.zip"


def test_exit_code_is_0_on_pass_1_on_failure_and_2_without_capture(tmp_path):
    write_files(tmp_path, {"empty.pcap": b""})
    paths = (PART3, PART3_80MS, tmp_path / "empty.pcap", tmp_path / "absent.pcap")
    assert [run_cli("grade", "lab-part3", path).exit_code for path in paths] == [0, 1, 2, 2]


def test_invalid_or_missing_capture_is_reported_per_student(export):
    submissions = grade_submissions("lab-part3", export)
    assert [name for name, entry in submissions.items() if entry["passed"]] == ["=1+1"]
    assert "part3.pcap: " in submissions["empty"]["problem"]
    assert submissions["none"]["problem"] == "no capture was handed in, only report.pdf"
    assert "not a capture but text" in submissions["text"]["problem"]
    assert {entry["max_score"] for entry in submissions.values()} == {submissions["=1+1"]["score"]}


def test_capture_over_frame_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(submission_reader, "MAX_FRAMES", 1000)
    assert "limit of 1,000 frames" in grade_submission("lab-part3", PART3)["problem"]


def test_data_connection_of_best_matching_capture_is_graded(tmp_path):
    write_files(tmp_path, {"first-try.pcap": FAILING_CAPTURE, "second-try.pcap": PASSING_CAPTURE})
    submission = grade_submission("lab-part3", tmp_path, "--student", "Ann")
    assert [(entry["file"].rpartition("/")[2], entry["stream"]) for entry in submission["runs"]] == [
        ("second-try.pcap", 1)
    ]
    assert "first-try.pcap" in submission["notes"][0]


def test_capture_from_standard_input():
    assert run_cli("grade", "lab-part3", "-", input=PASSING_CAPTURE).exit_code == 0


def test_workers_give_the_same_result_as_one_process(export):
    serial_output, parallel_output = (
        run_cli("grade", "lab-part3", export, "-f", "json", "--jobs", jobs).stdout for jobs in (1, 2)
    )
    assert serial_output == parallel_output


def test_class_table_escapes_control_characters(export):
    text = run_cli("grade", "lab-part3", export, "--jobs", 1).stdout
    assert "<b>Zoë\\x1b[2J" in text
    assert "5 submissions · 1 passed · 2 to review · 2 failed" in text


def test_gradebook_csv_escapes_formulas_and_has_bom(export, tmp_path):
    run_cli("grade", "lab-part3", export, "-f", "csv", "-o", tmp_path / "grades.csv", "--jobs", 1)
    content = (tmp_path / "grades.csv").read_bytes()
    failing, passing, *_ = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    assert content.startswith(b"\xef\xbb\xbf")
    assert (passing["name"], passing["passed"], passing["score"]) == ("'=1+1", "true", passing["max_score"])
    assert (failing["status"], failing["base-rtt"], failing["loss-rate"]) == ("fail", "0", "2")
    assert failing["name"] == "<b>Zoë\\x1b[2J"
    assert "the delay is set for each direction" in failing["comment"]


def test_output_does_not_overwrite_submission(tmp_path):
    write_files(tmp_path, {"ann/a.pcap": PASSING_CAPTURE})
    assert run_cli("grade", "lab-part3", tmp_path, "-o", tmp_path / "ann/a.pcap").exit_code == 2
    assert (tmp_path / "ann/a.pcap").read_bytes() == PASSING_CAPTURE


def test_gradescope_results_have_no_key_and_no_hidden_test(tmp_path):
    write_files(tmp_path, {"part3.pcap": FAILING_CAPTURE, "report.pdf": PDF_REPORT})
    results = json.loads(run_cli("grade", "lab-part3", tmp_path, "-f", "gradescope").stdout)
    tests = results["tests"]
    assert [test["name"] for test in tests if test["status"] == "failed"] == ["Base RTT"]
    assert results["score"] == sum(test["score"] for test in tests)
    assert not any(test["visibility"] != "visible" or test["name"] == "Answer key" for test in tests)


def test_force_color_does_not_affect_files_or_gradescope_key(tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run_cli("grade", "lab-part3", PART3, "-o", tmp_path / "grades.txt")
    key = json.loads(run_cli("grade", "lab-part3", PART3, "-f", "gradescope", "--key").stdout)["tests"][-1]["output"]
    assert "\x1b" not in key + (tmp_path / "grades.txt").read_text(encoding="utf-8")


def test_gradescope_results_for_an_empty_submission(tmp_path):
    results = json.loads(run_cli("grade", "lab-part3", tmp_path, "-f", "gradescope").stdout)
    assert (results["score"], results["output"]) == (0, "no capture was handed in")


def test_answer_key_has_base_rtt_wireshark_rtt_and_first_loss():
    (key,) = grade_submission("lab-part3", PART3)["runs"]
    answers = {answer["title"]: answer["measured"] for answer in key["answers"]}
    assert (round(answers["Base RTT"]), round(answers["Base RTT as Wireshark shows it"])) == (40, 20)
    assert key["losses"][0]["number"] == 1
    assert f"Frame {key['losses'][0]['resend']['frame']}" in run_cli("grade", "lab-part3", PART3, "--key").stdout


def test_feedback_pages_escape_names_and_embed_graphs(tmp_path):
    rubric = b"graphs = ['rtt']\n[[criterion]]\nid = 'long'\nmeasured = 'duration_s'\nat_least = 9"
    write_files(
        tmp_path,
        {"r.toml": rubric, "c.zip": build_zip({"<b>Al/a.pcap": FAILING_CAPTURE, "<B>al/report.pdf": PDF_REPORT})},
    )
    run_cli("grade", tmp_path / "r.toml", tmp_path / "c.zip", "--out", tmp_path / "pages", "--jobs", 1)
    assert sorted(path.name for path in (tmp_path / "pages").iterdir()) == ["B-al.2.html", "b-Al.html"]
    page = (tmp_path / "pages/b-Al.html").read_text(encoding="utf-8")
    assert "<h1>&lt;b&gt;Al</h1>" in page
    assert page.count('src="data:image/png;base64,') == 1


@pytest.mark.parametrize(
    "copy",
    [
        impairments.impair_capture(PASSING_CAPTURE, "pcapng"),
        impairments.impair_capture(PASSING_CAPTURE, "snap-68"),
        pcap.encode_capture(RECORDS[1000:2000]),
        pcap.encode_capture(
            impairments.shift_time(
                impairments.change_addresses(impairments.force_wraparound(RECORDS))[500:], 86_400_000_123
            )
        ),
        impairments.impair_capture(PASSING_CAPTURE, "clock-1ms"),
    ],
    ids=["converted", "snapped", "trimmed", "anonymised and shifted", "retimed"],
)
def test_duplicate_capture_is_flagged_without_failing(tmp_path, copy):
    submissions = grade_submissions(
        "lab-part3",
        write_files(tmp_path, {"ann/a.pcap": PASSING_CAPTURE, "bo/b.cap": copy, "cy/a.pcap": FAILING_CAPTURE}),
    )
    assert {name: entry["same_recording_as"] for name, entry in submissions.items()} == {
        "ann": ["bo"],
        "bo": ["ann"],
        "cy": [],
    }
    assert (submissions["ann"]["passed"], submissions["ann"]["needs_review"]) == (True, True)


def test_disjoint_slices_of_one_capture_are_flagged(tmp_path):
    write_files(
        tmp_path, {"a.pcap": pcap.encode_capture(RECORDS[:1500]), "b.pcap": pcap.encode_capture(RECORDS[2000:])}
    )
    assert grade_submissions("lab-part3", tmp_path)["a.pcap"]["same_recording_as"] == ["b.pcap"]
