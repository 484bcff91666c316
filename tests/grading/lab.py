"""Sample lab captures, and helpers to package and grade submissions."""

import io
import json
import zipfile
from pathlib import Path

import py7zr
from click.testing import CliRunner

from benchmarks import pcap
from tcpforensics.cli import main

REPOSITORY_ROOT = Path(__file__).parents[2]
SAMPLES = REPOSITORY_ROOT / "sample_pcaps"
PART2, PART3, PART3_80MS, PART6 = (
    SAMPLES / "lab" / f"{name}.pcap.gz" for name in ("part2", "part3", "part3-wrong-delay", "part6")
)
PASSING_CAPTURE, FAILING_CAPTURE = pcap.load_capture(PART3), pcap.load_capture(PART3_80MS)
PDF_REPORT = b"%PDF-1.7 my report"


def build_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_7z(members, password=None):
    with py7zr.SevenZipFile(buffer := io.BytesIO(), "w", password=password) as archive:
        for name, content in members.items():
            archive.writestr(content, name)
    return buffer.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def run_cli(*args, **options):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)


def grade_submissions(*args):
    """Run `grade` and return the submissions by name, each with its criteria by id."""
    submissions = json.loads(run_cli("grade", *args, "--format", "json", "--jobs", 1).stdout)["submissions"]
    return {entry["name"]: {**entry, "criteria": {c["id"]: c for c in entry["criteria"]}} for entry in submissions}


def grade_submission(*args):
    (submission,) = grade_submissions(*args).values()
    return submission


def filter_criterion_ids(submission, passed):
    return [name for name, criterion in submission["criteria"].items() if criterion["passed"] is passed]
