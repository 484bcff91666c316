import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from tcpforensics.errors import InputError
from tcpforensics.grading import submission_scanner
from tcpforensics.grading.submissions import find_submissions
from tests import packets
from tests.grading.lab import PDF_REPORT, build_7z, build_zip, write_files

CAPTURE = packets.build_pcap([packets.build_frame(packets.build_ethernet(packets.build_ip(packets.build_tcp(10))))])
ROSTER = b"""---
submission_1001:
  :submitters:
  - :name: Ann Lee
    :sid: '007'
    :email: ann@example.edu
  :created_at: 2025-01-31 09:30:00.000000000 Z
submission_1002:
  :submitters:
  - :name: Bo Chen
    :sid:
    :email: bo@example.edu
  - :name: Cy Diaz
    :sid: '9'
"""


@pytest.fixture
def find(tmp_path_factory):
    scanner = submission_scanner.SubmissionScanner(tmp_path_factory.mktemp("scratch"))
    return lambda *paths: find_submissions(list(map(str, paths)), scanner)


@pytest.fixture(params=["zip", "directory"])
def students(request, tmp_path, find):
    """A function that lists (name, id, capture count) for an export, parametrised as a zip and as a directory."""

    def list_students(members):
        if request.param == "zip":
            submissions = find(write_files(tmp_path, {"export.zip": build_zip(members)}) / "export.zip")
        else:
            submissions = find(write_files(tmp_path, members))
        return [
            (submission.student.name, submission.student.id, len(submission.captures)) for submission in submissions
        ]

    return list_students


def test_canvas_export(students):
    assert students(
        {
            "leeann_4411_900001_part3.pcap": CAPTURE,
            "leeann_4411_900002_report.pdf": PDF_REPORT,
            "chenbo_LATE_4412_900003_lab.zip": build_zip({"lab/a.pcapng": CAPTURE, "lab/b.pcap": CAPTURE}),
            "diazcy_4413_text.html": b"<p>sorry",
        }
    ) == [("chenbo", "4412", 2), ("diazcy", "4413", 0), ("leeann", "4411", 1)]


def test_moodle_export_with_both_layouts_and_duplicate_names(students):
    assert students(
        {
            "Ann Lee_71_assignsubmission_file_/part3.pcap": CAPTURE,
            "Ann Lee_71_assignsubmission_onlinetext_/onlinetext.html": b"<p>",
            "Ann Lee_72_assignsubmission_file/part3.pcap": CAPTURE,
            "Zoe\u0308 Ng_73_assignsubmission_file_part3.pcap": CAPTURE,
        }
    ) == [("Ann Lee (71)", "71", 1), ("Ann Lee (72)", "72", 1), ("Zoë Ng", "73", 1)]


def test_blackboard_export(students):
    assert students(
        {
            "Lab_3_alee_attempt_2025-01-31-09-30-00.txt": b"Name: Ann Lee (alee)",
            "Lab_3_alee_attempt_2025-01-31-09-30-00_my_run.pcap": CAPTURE,
            "Lab_3_bchen_attempt_2025-01-31-10-00-00.txt": b"Name: Bo Chen (bchen)",
        }
    ) == [("alee", "alee", 1), ("bchen", "bchen", 0)]


def test_gradescope_export_takes_names_from_its_roster(students):
    assert students(
        {
            "assignment_5_export/submission_metadata.yml": ROSTER,
            "assignment_5_export/submission_1001/part3.pcap": CAPTURE,
            "assignment_5_export/submission_1002/part3.pcap": CAPTURE,
        }
    ) == [("Ann Lee", "007", 1), ("Bo Chen, Cy Diaz", "bo@example.edu, 9", 1)]


@pytest.mark.parametrize("roster", [b"[" * 200_000, b"just text", b"a: {"])
def test_malformed_roster_is_rejected(students, roster):
    with pytest.raises(InputError, match="not as Gradescope writes it"):
        students({"submission_metadata.yml": roster, "submission_1001/a.pcap": CAPTURE})


def test_student_directories_are_found_below_common_prefix(students):
    assert students(
        {
            "class/notes.txt": b"",
            "class/lab3/ann/captures/no-extension": CAPTURE,
            "class/lab3/ann/report.docx": build_zip({"word/document.xml": b""}),
            "class/lab3/bo.zip": build_zip({"x.PCAP": CAPTURE}),
            "class/lab3/cy/graph.png": b"\x89PNG",
            "class/lab3/di.pcap": CAPTURE,
            "__MACOSX/class/lab3/._di.pcap": b"\0\5\26\7",
        }
    ) == [("ann", "", 1), ("bo", "", 1), ("cy", "", 0), ("di.pcap", "", 1)]


def test_student_file_names_are_not_parsed_as_lms_names(students):
    assert students(
        {
            "ann/run_20250131_093000_reno.pcap": CAPTURE,
            "bo/run_20250131_101500_reno.pcap": CAPTURE,
            "cy/submission_001/reno.pcap": CAPTURE,
        }
    ) == [("ann", "", 1), ("bo", "", 1), ("cy", "", 1)]


def test_nested_lms_name_does_not_override_owner(students):
    inner = build_zip({"Bo Chen_72_assignsubmission_file_/a.pcap": CAPTURE})
    assert students({"Ann Lee_71_assignsubmission_file_/lab.zip": inner}) == [("Ann Lee", "71", 1)]


def test_equal_names_in_two_paths_are_separate_submissions(tmp_path, find):
    write_files(tmp_path, {"ann/a.pcap": CAPTURE, "bo/a.pcap": CAPTURE})
    paths = [tmp_path / "ann/a.pcap", tmp_path / "bo/a.pcap"]
    assert [submission.student.name for submission in find(*paths)] == list(map(str, paths))
    assert [submission.student.name for submission in find(tmp_path / "ann", tmp_path / "bo")] == ["ann", "bo"]


def test_7z_and_bzip2_members_are_read(tmp_path, find):
    members = {
        "ann/lab.7z": build_7z({"run/a.pcap": CAPTURE, "report.pdf": PDF_REPORT, "empty.txt": b""}),
        "bo/lab.zip": build_zip({"a.pcap": CAPTURE}, zipfile.ZIP_BZIP2),
    }
    submissions = find(write_files(tmp_path, members))
    assert [Path(file.path).read_bytes() for entry in submissions for file in entry.captures] == [CAPTURE, CAPTURE]


def test_groups_of_students_are_not_students(students):
    files = {f"{path}/a.pcap": CAPTURE for path in ("group1/ann", "group1/bo", "group2/ann", "group2/cy")}
    assert [name for name, *_ in students(files)] == ["bo", "cy", "group1/ann", "group2/ann"]


def test_parts_of_a_team_are_one_submission(students):
    files = {f"group{team}/part{part}/a.pcap": CAPTURE for team in (1, 2) for part in (2, 3)}
    assert students(files) == [("group1", "", 2), ("group2", "", 2)]


def test_blackboard_receipt_separates_title_from_common_user_prefix(students):
    assert students(
        {
            "Lab_3_stu_01_attempt_2025-01-31-09-30-00.txt": b"Name: Ann Lee (stu_01)\r\nAssignment: Lab_3",
            "Lab_3_stu_02_attempt_2025-01-31-09-30-00_a.pcap": CAPTURE,
        }
    ) == [("stu_01", "stu_01", 0), ("stu_02", "stu_02", 1)]


def test_numbers_in_canvas_names_are_told_from_ids(students):
    assert students(
        {
            "group_1_4411_900001_a.pcap": CAPTURE,
            "3amigos_4412_900002_a.pcap": CAPTURE,
            "leeann_7_900003_20250131_a.pcap": CAPTURE,
            "group_2_4413_text.html": b"<p>",
        }
    ) == [("3amigos", "4412", 1), ("group_1", "4411", 1), ("group_2", "4413", 0), ("leeann", "7", 1)]


def test_run_parameters_in_file_names_are_not_canvas_ids(students):
    files = {f"{name}/reno_40_{size}_a.pcap": CAPTURE for name in ("ann", "bo") for size in (100, 1000)}
    assert students(files) == [("ann", "", 2), ("bo", "", 2)]


def test_tar_symlinks_are_skipped(tmp_path, find):
    with tarfile.open(tmp_path / "ann.tar.gz", "w:gz") as archive:
        capture, link = tarfile.TarInfo("./a.pcap"), tarfile.TarInfo("link.pcap")
        capture.size, link.type, link.linkname = len(CAPTURE), tarfile.SYMTYPE, "../bo.pcap"
        archive.addfile(capture, io.BytesIO(CAPTURE))
        archive.addfile(link)
    ann, _ = find(write_files(tmp_path, {"bo.pcap": CAPTURE}))
    assert (ann.student.name, [file.parts for file in ann.captures]) == ("ann", [("a.pcap",)])


def test_archive_extraction_prevents_path_traversal(tmp_path):
    names = ["../escaped.pcap", f"{tmp_path}/absolute.pcap", "..\\windows.pcap"]
    write_files(tmp_path, {"export.zip": build_zip(dict.fromkeys(names, CAPTURE))})
    (temp_directory := tmp_path / "scratch").mkdir()
    submission_scanner.SubmissionScanner(temp_directory).scan_path(str(tmp_path / "export.zip"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["1", "2", "3", "export.zip", "scratch"]


def build_nested_zip(depth):
    return build_zip({"a.zip": build_nested_zip(depth - 1)} if depth > 1 else {"a.pcap": CAPTURE})


@pytest.mark.parametrize(
    ("limit", "content", "cause"),
    [
        ({}, build_zip({"a.pcap": CAPTURE})[:-30], "not a complete zip"),
        ({}, build_nested_zip(submission_scanner.MAX_ARCHIVE_DEPTH), "archives nest more than"),
        ({}, b"Rar!\x1a\x07\x01\x00", "RAR archives are not read"),
        ({}, build_7z({"a.pcap": CAPTURE}, password="secret"), "password"),
        ({"MAX_EXTRACTED_BYTES": 9000}, build_7z({"a.txt": bytes(5000), "b.txt": bytes(5000)}), "in all"),
        ({}, build_zip({"a.pcap": CAPTURE}, zipfile.ZIP_STORED).replace(CAPTURE, CAPTURE[:-1] + b"!"), "Bad CRC"),
        ({"MAX_MEMBERS": 10}, build_zip({f"{n}.txt": b"" for n in range(11)}), "limit of 10 files"),
        ({"MAX_MEMBER_BYTES": 9000}, build_zip({"a.pcap": CAPTURE + bytes(9000)}), "unpacks to more than"),
        ({"MAX_EXTRACTED_BYTES": 9000}, build_zip({"a.txt": bytes(5000), "b.txt": bytes(5000)}), "in all"),
    ],
    ids=["cut", "deep", "rar", "7z password", "large 7z", "damaged", "many", "large", "large in all"],
)
def test_invalid_archive_affects_only_its_submission(tmp_path, find, monkeypatch, limit, content, cause):
    for name, value in limit.items():
        monkeypatch.setattr(submission_scanner, name, value)
    members = {"ann/lab.zip": content, "bo/lab.zip": build_zip({"a.pcap": CAPTURE})}
    ann, bo = find(write_files(tmp_path, {"export.zip": build_zip(members)}) / "export.zip")
    assert cause in ann.captures[0].error
    assert [file.error for file in bo.captures] == [None]
