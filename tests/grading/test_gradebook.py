import csv
import io
import zipfile

import openpyxl
import pytest

from tests.grading.lab import PDF_REPORT, build_zip, grade_submissions, run_cli, write_files
from tests.grading.uploads import SHORT_UPLOAD, UPLOAD

RUBRIC = b"""
graphs = []
[[criterion]]
id = "data"
measured = "bytes"
at_least = 1
[[criterion]]
id = "size"
points = 3
measured = "bytes"
at_least = 3000
"""
# (file name, content, score), in rotation through a class
WORK = [("a.pcap", UPLOAD, "4"), ("a.pcap", SHORT_UPLOAD, "1"), ("a.pdf", PDF_REPORT, "0"), ("a.rar", b"Rar!", "")]
# (member name, id); surnames repeat, and so do whole names where the site has an id
LAYOUTS = {
    "moodle": ("Ann Lee{half}_{n}_assignsubmission_file_/{file}", "{n}"),
    "moodle anonymous": ("Participant_{n}_assignsubmission_file/{file}", "{n}"),
    "moodle groups": ("Team {n}_{n}_assignsubmission_file_{file}", "{n}"),
    "canvas": ("leeann{half}_{n}_9000{n:02}_{file}", "{n}"),
    "canvas anonymous": ("LATE_anon_aB{n:03}_9000{n:02}_{file}", "anon_aB{n:03}"),
    "canvas groups": ("group_{n}_44{n:02}_9000{n:02}_{file}", "44{n:02}"),
    "blackboard": ("Lab 3_u{n}_lee_attempt_2025-01-31-09-30-00_{file}", "u{n}_lee"),
    "blackboard groups": ("Lab_3_Group {n}_attempt_2025-01-31-09-30-00_{file}", "Group {n}"),
    "brightspace": ("{n}-67890 - Ann Lee{half} - Jan 31, 2025 930 AM/{file}", "{n}"),
    "brightspace groups": ("{n}-67890 - Group {n} - Ann Lee - 31 January, 2025 1130 PM - {file}", "{n}"),
}
MOODLE_SHEET = """Identifier,Full name,Status,Group,Grade,Maximum Grade,Last modified (grade),Feedback comments
Participant 71,Ann Lee,Submitted,Red team,,100.00,-,
Participant 72,Bo Chen,Submitted,Red team,,100.00,-,
Participant 73,Cy Diaz,Submitted,Default group,,100.00,-,
Participant 74,Di Ng,No submission,Blue team,,100.00,-,
"""
CANVAS_SHEET = """Student,ID,SIS User ID,SIS Login ID,Section,Lab 3 (55),Lab 30 (56),Final Score
,,,,,Manual Posting,,
    Points Possible,,,,,20.00,5.00,(read only)
"Lee, Ann",4411,007,alee,A,,3.00,10
"Chen, Bo",4412,008,bchen,A,,,
"Diaz, Cy",4413,009,cdiaz,A,EX,,
"""


@pytest.fixture
def grade_export(tmp_path):
    """A function that grades a zip of `members`, with `sheet` as the gradebook if there is one."""

    def run_grade(members, *options, sheet=None):
        write_files(tmp_path, {"r.toml": RUBRIC, "export.zip": build_zip(members), "sheet.csv": (sheet or "").encode()})
        options += ("--gradebook", tmp_path / "sheet.csv") if sheet else ()
        return run_cli("grade", tmp_path / "r.toml", tmp_path / "export.zip", "--jobs", 1, *options)

    return run_grade


def read_column(result, name, delimiter=","):
    return [row[name] for row in csv.DictReader(io.StringIO(result.stdout.lstrip("\ufeff")), delimiter=delimiter)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_class_of_60_has_60_right_rows(grade_export, layout):
    member_format, id_format = LAYOUTS[layout]
    work = {n: WORK[n % len(WORK)] for n in range(1, 61)}
    members = {member_format.format(n=n, half=n // 2, file=file): content for n, (file, content, _) in work.items()}
    result = grade_export(members, "-f", "csv")
    rows = sorted(zip(read_column(result, "id"), read_column(result, "score"), strict=True))
    assert rows == sorted((id_format.format(n=n), score) for n, (_, _, score) in work.items())


@pytest.mark.parametrize(
    "names",
    [
        ["Lab_ann_attempt_2025-01-30-09-30-00_a.pcap", "Lab_ann_attempt_2025-01-31-09-30-00_a.pcap"],
        ["1-2 - Ann Lee - Jan 31, 2025 930 AM/a.pcap", "1-2 - Ann Lee - Jan 31, 2025 105 PM/a.pcap"],
    ],
)
def test_best_or_last_attempt(grade_export, names):
    members = dict(zip(names, (UPLOAD, SHORT_UPLOAD), strict=True))
    scores = [read_column(grade_export(members, "-f", "csv", "--attempt", a), "score") for a in ("best", "last")]
    assert scores == [["4"], ["1"]]


def test_moodle_sheet_is_filled_for_all_but_those_who_await_review(grade_export):
    members = {
        "Ann Lee_71_assignsubmission_file_/a.pcap": UPLOAD,
        "Bo Chen_72_assignsubmission_file_/a.pcap": SHORT_UPLOAD,
        "Cy Diaz_73_assignsubmission_file_/a.rar": b"Rar!",
    }
    result = grade_export(members, sheet=MOODLE_SHEET)
    assert read_column(result, "Grade") == ["100", "25", "", "0"]
    assert read_column(result, "Last modified (grade)") == ["-"] * 4
    assert read_column(result, "Feedback comments")[1].startswith("1/4. size: expected at least 3 kB")
    assert "await review: Cy Diaz" in result.stderr


def test_moodle_group_id_is_not_a_participant_id_and_each_member_gets_feedback(grade_export, tmp_path):
    members = {
        "Red team_74_assignsubmission_file/a.pcap": UPLOAD,
        "Default group_assignsubmission_file/a.pcap": SHORT_UPLOAD,
    }
    result = grade_export(members, "--out", tmp_path / "feedback.zip", sheet=MOODLE_SHEET)
    assert read_column(result, "Grade") == ["100", "100", "25", "0"]
    names = sorted(zipfile.ZipFile(tmp_path / "feedback.zip").namelist())
    assert names == [f"{n}_assignsubmission_file_/feedback.html" for n in ("Ann Lee_71", "Bo Chen_72", "Cy Diaz_73")]


def test_translated_anonymous_moodle_sheet_keeps_its_decimal_comma(grade_export):
    sheet = "Идентификатор;Статус;Оценка;Максимальная оценка\nУчастник71;-;;10,00\n"
    result = grade_export({"Участник_71_assignsubmission_file_/a.pcap": SHORT_UPLOAD}, sheet=sheet)
    assert read_column(result, "Оценка", ";") == ["2,5"]


def test_canvas_sheet_keeps_other_columns_and_excused_students(grade_export, tmp_path):
    members = {"leeann_4411_900001_a.pcap": UPLOAD}
    assert "--column: Lab 3 (55); Lab 30 (56)" in grade_export(members, sheet=CANVAS_SHEET).stderr
    result = grade_export(members, "--column", "lab 3", "--out", tmp_path / "feedback.zip", sheet=CANVAS_SHEET)
    assert read_column(result, "Lab 3 (55)") == ["Manual Posting", "20.00", "20", "0", "EX"]
    assert (read_column(result, "Lab 30 (56)")[2], read_column(result, "SIS User ID")[2]) == ("3.00", "007")
    assert zipfile.ZipFile(tmp_path / "feedback.zip").namelist() == ["leeann_4411_900001_feedback.html"]


def test_canvas_group_members_get_no_zero(grade_export, tmp_path):
    members = {"team_1_4411_900001_a.pcap": UPLOAD}
    result = grade_export(members, "--column", 55, sheet=CANVAS_SHEET)
    assert read_column(result, "Lab 3 (55)")[2:4] == ["20", ""] and "--groups" in result.stderr
    write_files(tmp_path, {"groups.csv": b"name,canvas_user_id,group_name\nAnn,4411,Team_1\nBo,4412,Team_1\n"})
    result = grade_export(members, "--column", 55, "--groups", tmp_path / "groups.csv", sheet=CANVAS_SHEET)
    assert read_column(result, "Lab 3 (55)")[2:4] == ["20", "20"]


def test_wrong_sheet_or_output_is_refused(grade_export, tmp_path):
    members = {"Zed Wu_71_assignsubmission_file_/a.pcap": UPLOAD}
    assert "no row matches a submission" in grade_export(members, sheet=MOODLE_SHEET).stderr
    assert "not Moodle's grading worksheet" in grade_export(members, sheet="name,score\n").stderr
    assert "never overwritten" in grade_export(members, "-o", tmp_path / "sheet.csv", sheet=MOODLE_SHEET).stderr


def test_parts_are_totalled_in_xlsx_and_one_capture_serves_one_part(tmp_path):
    files = {"long.toml": RUBRIC, "short.toml": RUBRIC.replace(b"at_least = 3000", b"at_most = 600")}
    files |= {"class/=ann/a.pcap": UPLOAD, "class/=ann/b.pcap": SHORT_UPLOAD, "class/bo/a.pcap": UPLOAD}
    write_files(tmp_path, files)
    rubrics = f"{tmp_path / 'long.toml'}+{tmp_path / 'short.toml'}"
    run_cli("grade", rubrics, tmp_path / "class", "-o", tmp_path / "grades.xlsx", "--jobs", 1)
    sheet = openpyxl.load_workbook(tmp_path / "grades.xlsx").active
    header, *rows = sheet.values
    columns = [header.index(name) for name in ("name", "score", "max_score", "long", "short")]
    assert [[row[index] for index in columns] for row in rows] == [["=ann", 8, 8, 4, 4], ["bo", 4, 8, 4, 0]]
    assert sheet["A2"].data_type == "s"


def test_zip_encoding_is_asked_for_and_applied(tmp_path):
    content = build_zip({"XXXX/a.pcap": UPLOAD, "bo/a.pcap": UPLOAD}).replace(b"XXXX", "Анна".encode("cp866"))
    paths = [write_files(tmp_path, {"r.toml": RUBRIC, "c.zip": content}) / name for name in ("r.toml", "c.zip")]
    assert "--zip-encoding" in run_cli("grade", *paths, "--jobs", 1).stderr
    assert list(grade_submissions(*paths, "--zip-encoding", "cp866")) == ["bo", "Анна"]
    assert run_cli("grade", *paths, "--zip-encoding", "rot13").exit_code == 2


def test_depth_names_the_level_of_students(grade_export):
    members = {"monday/ann/a.pcap": UPLOAD, "monday/bo/a.pcap": SHORT_UPLOAD, "friday/cy/a.pcap": UPLOAD}
    assert "monday; if they hold students, give --depth" in grade_export(members).stderr
    assert read_column(grade_export(members, "-f", "csv", "--depth", 2), "name") == ["ann", "bo", "cy"]
