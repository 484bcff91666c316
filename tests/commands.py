"""Runs the CLI in-process, or in a subprocess for tests of pipes and signals."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from tcpforensics.capture.flags import ACK, SYN
from tcpforensics.cli import main
from tests import packets as p

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_pcaps"
PACKET_LOSS_PCAP = (
    SAMPLES / "packet_loss.pcap"
)  # 1,966 frames; 1,703,936 bytes in 1,209 segments, of which 32 were lost
SLOW_START_PCAP = SAMPLES / "slow_start.pcap.gz"
CONNECTION_FAILED_PCAP = SAMPLES / "connection_failed.pcap.gz"


def run_cli(*args, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, args)), stdin, catch_exceptions=False, prog_name="tcpforensics")
    assert result.exit_code == status, result.output
    return result


def get_error_line(*args):
    """Assert that the command exits with status 2, and return its single stderr line."""
    result = run_cli(*args, status=2)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    return line


def run_json(*args, **options):
    return json.loads(run_cli(*args, "--format", "json", **options).stdout)


def run_csv(*args, **options):
    return list(csv.DictReader(io.StringIO(run_cli(*args, "--format", "csv", **options).stdout)))


def spawn_cli(*args, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    return subprocess.Popen([sys.executable, "-m", "tcpforensics", *map(str, args)], env=environment, **pipes | options)


def build_upload(size, *, port=40000, start=p.START_TIME_NS):
    """Return the frames of a handshake, one segment of `size` bytes and its ACK, 10 ms apart."""
    forward_ports, reverse_ports = {"sport": port, "dport": 80}, {"sport": 80, "dport": port}
    reverse_addresses = {"src": p.SERVER, "dst": p.CLIENT}
    packets = [
        p.build_ip(p.build_tcp(seq=0, ack=0, flags=SYN, **forward_ports), ip_id=1),
        p.build_ip(p.build_tcp(seq=0, ack=1, flags=SYN | ACK, **reverse_ports), ip_id=1, **reverse_addresses),
        p.build_ip(p.build_tcp(size, seq=1, ack=1, **forward_ports), ip_id=2),
        p.build_ip(p.build_tcp(seq=1, ack=1 + size, **reverse_ports), ip_id=2, **reverse_addresses),
    ]
    return [p.build_frame(p.build_ethernet(packet), time=start + index * 10**7) for index, packet in enumerate(packets)]


def build_uploads(*sizes):
    """Return a capture of one upload per second, from consecutive ports starting at 40000."""
    frame_lists = (
        build_upload(size, port=40000 + index, start=p.START_TIME_NS + index * p.NS_PER_SECOND)
        for index, size in enumerate(sizes)
    )
    return p.build_pcap(frame for frames in frame_lists for frame in frames)
