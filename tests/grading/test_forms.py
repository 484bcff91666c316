import csv
import io

import openpyxl
import pytest

from tcpforensics.grading.typed_values import parse_quantity
from tests.commands import build_uploads
from tests.grading.lab import filter_criterion_ids, grade_submission, grade_submissions, run_cli, write_files
from tests.grading.uploads import FORM_RUBRIC, RIGHT_ANSWERS, SHORT_UPLOAD, UPLOAD, build_form


@pytest.fixture
def hand_in(tmp_path):
    """A function that writes a rubric, a capture and a form, and returns their paths."""

    def write_work(form, capture=UPLOAD, rubric=FORM_RUBRIC, name="answers.csv"):
        files = {"r.toml": rubric, "my.pcap": capture, name: form}
        return [write_files(tmp_path, files) / name for name in files]

    return write_work


@pytest.mark.parametrize(
    ("text", "unit", "readings"),
    [
        ("277,58 MS", "ms", [277.58]),
        ("0,277 s", "ms", [277]),
        ("87,5 мс", "time", [0.0875]),
        ("≈ 1.04 Mbps", "rate", [1_040_000]),
        ("1 043 399", "rate", [1_043_399]),
        ("1.043.399,5", "rate", [1_043_399.5]),
        ("5,7 Мбит/с", "rate", [5_700_000]),
        ("1.04e6 bits per second", "rate", [1_040_000]),
        ("130 kB/s", "rate", [1_040_000, 1_064_960]),
        ("1,460", "size", [1460, 1.46]),
        ("2 KiB", "size", [2048]),
        ("0,74", "share", [0.0074]),
        ("10 segments (frames 4 to 13)", "number", [10]),
        ("40 Mbit/s", "ms", []),
        ("40 or 41", "ms", []),
        ("1,2,3", "number", []),
    ],
)
def test_quantity_as_typed(text, unit, readings):
    assert parse_quantity(text, unit) == pytest.approx(readings)


def test_blank_xlsx_form_is_filled_in_and_scored(hand_in):
    rubric, capture, form = hand_in(b"", name="mine.xlsx")
    run_cli("grade", rubric, "--form", "-o", form)
    workbook = openpyxl.load_workbook(form)
    for row_id, _, _, answer in workbook.active.iter_rows(min_row=2):
        answer.value = "Yes" if row_id.value == "sack" else float(RIGHT_ANSWERS[row_id.value])
    workbook.save(form)
    submission = grade_submission(rubric, capture, form)
    assert (submission["passed"], submission["score"], submission["max_score"]) == (True, 6, 6)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace("41.875", "41,875").encode("cp1251"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace("41.875", "41,875").encode(),
        lambda text: ("My lab\n\n" + text.replace("280000", "0.28 Mbit/s")).upper().encode("utf-8-sig"),
    ],
    ids=["semicolons", "Unicode text", "unquoted decimal comma", "title, unit and upper case"],
)
def test_form_as_saved_gives_the_same_mark(hand_in, save):
    assert grade_submission(*hand_in(save(build_form(RIGHT_ANSWERS).decode())))["score"] == 6


def test_partial_wrong_blank_and_illegible_answers(hand_in):
    answers = {"rtt.1": "40.5", "rtt.2": "48", "rtt.3": "", "rate": "quite fast", "sack": "Yes, it is"}
    submission = grade_submission(*hand_in(build_form(answers)), "--key")
    assert [entry["score"] for entry in submission["criteria"].values()] == [1, 0.5, 0, 0, 0, 1]
    assert (filter_criterion_ids(submission, None), submission["review_points"]) == (["answer.rate"], 1)
    wrong = submission["criteria"]["answer.rtt.2"]
    assert (wrong["expected"], wrong["measured"], wrong["frames"]) == (41, "48", [5, 9])


def test_answers_about_another_experiment_earn_nothing(hand_in):
    assert grade_submission(*hand_in(build_form(RIGHT_ANSWERS), SHORT_UPLOAD))["score"] == 0


@pytest.mark.parametrize("output_format", ["text", "json", "csv", "gradescope"])
@pytest.mark.parametrize(
    ("reveal", "options", "is_revealed"), [("key", [], False), ("key", ["--key"], True), ("never", ["--key"], False)]
)
def test_self_check_reveals_answers_only_if_allowed(hand_in, output_format, reveal, options, is_revealed):
    paths = hand_in(build_form({"rtt.3": "1"}), rubric=f"reveal = '{reveal}'".encode() + FORM_RUBRIC)
    output = run_cli("grade", *paths, "-f", output_format, *options).stdout
    assert ("41.875" in output or "48.0" in output) is is_revealed


def test_feedback_page_gives_expected_value_and_frames(hand_in, tmp_path):
    run_cli("grade", *hand_in(build_form({"rtt.3": "<b>1"})), "--out", tmp_path / "pages")
    page = (tmp_path / "pages/my-pcap.html").read_text(encoding="utf-8")
    assert "41.875 ms ± 0.01 ms <small>from frames 6, 9</small>" in page
    assert "&lt;b&gt;1" in page and "every criterion must be met" in page


def test_class_shares_one_maximum_and_an_unreadable_form_awaits_review(tmp_path):
    files = {f"class/{name}/a.pcap": UPLOAD for name in ("ann", "bo", "cy")}
    files |= {"r.toml": FORM_RUBRIC, "class/ann/x.csv": build_form(RIGHT_ANSWERS), "class/cy/answers.ods": b"PK"}
    submissions = grade_submissions(write_files(tmp_path, files) / "r.toml", tmp_path / "class")
    assert [(entry["score"], entry["max_score"]) for entry in submissions.values()] == [(6, 6), (1, 6), (None, 6)]


def test_forms_are_scored_against_a_given_capture(tmp_path):
    files = {"r.toml": FORM_RUBRIC, "given.pcap": UPLOAD}
    files |= {"class/ann.csv": build_form(RIGHT_ANSWERS), "class/bo.csv": build_form({"sack": "y"})}
    write_files(tmp_path, files)
    submissions = grade_submissions(tmp_path / "r.toml", tmp_path / "class", "--capture", tmp_path / "given.pcap")
    assert [(entry["score"], entry["same_recording_as"]) for entry in submissions.values()] == [(6, []), (2, [])]


def test_blank_form_of_several_parts_has_unique_ids():
    rows = list(csv.DictReader(io.StringIO(run_cli("grade", "kurose-ross+stony-brook+lab-part7", "--form").stdout)))
    ids = [row["id"] for row in rows]
    assert len(set(ids)) == len(ids) and "stony-brook/flow-2/cwnd.3" in ids
    assert {row["answer"] for row in rows} == {""}


def test_stony_brook_numbers_the_flows_by_start(tmp_path):
    answers = {"flow-1/flows": "3", "flow-2/source-port": "40001", "flow-3/source-port": "40001"}
    write_files(tmp_path, {"given.pcap": build_uploads(20_000, 40_000, 500, 30_000), "ann.csv": build_form(answers)})
    submission = grade_submission("stony-brook", tmp_path / "ann.csv", "--capture", tmp_path / "given.pcap")
    assert [run["stream"] for run in submission["runs"]] == [0, 1, 3]
    passed_ids = [name for name in filter_criterion_ids(submission, True) if "answer." in name]
    assert passed_ids == ["flow-1/answer.flows", "flow-2/answer.source-port"]
