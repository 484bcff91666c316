"""Uses an installed tcpforensics from an empty directory. The argument is the form to expect: compiled or plain."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SAMPLES = CHECKOUT / "sample_pcaps"
PROGRAM = Path(sysconfig.get_path("scripts"), "tcpforensics")
API = "import sys, tcpforensics as t; print(t.__file__); print(t.analyze(sys.argv[1]).flows['bytes'][0])"


def check_installation(form: str, directory: Path) -> None:
    def run_command(*arguments: str | Path) -> str:
        return subprocess.run(arguments, cwd=directory, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert f"({form}" in run_command(PROGRAM, "--version")

    capture = SAMPLES / "packet_loss.pcap"
    report = run_command(PROGRAM, "analyze", capture, "--format", "json", "--html", "page.html")
    verdict = json.loads(report)["flows"][0]["verdict"]
    assert verdict["limit"] == "packet_loss" and verdict["fix"], "the rules are missing"
    assert "<script" in (directory / "page.html").read_text(encoding="utf-8")

    grades = run_command(PROGRAM, "grade", "lab-part3", SAMPLES / "lab" / "part3.pcap.gz", "--format", "json")
    assert json.loads(grades)["submissions"][0]["criteria"]

    run_command(PROGRAM, "plot", capture, "--kind", "cwnd", "-o", "cwnd.png")
    assert (directory / "cwnd.png").read_bytes().startswith(b"\x89PNG")

    module, size = run_command(sys.executable, "-c", API, capture).splitlines()
    assert Path(module).parent != CHECKOUT / "tcpforensics" and size == "1703936"


with tempfile.TemporaryDirectory() as temporary_directory:
    check_installation(sys.argv[1], Path(temporary_directory))
print(f"The installed {sys.argv[1]} form works.")
