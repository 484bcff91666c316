"""Written pcapng files round-trip through `CaptureReader`, dpkt and tshark."""

import io
import shutil
import subprocess

import dpkt
import pytest

from tcpforensics.capture.record import FrameRecord
from tcpforensics.capture.writer import PcapngWriter
from tests import packets as p

FRAMES = [
    p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(n))), time=p.START_TIME_NS + n, snaplen=58) for n in range(8)
]
RAW_IP_FRAME = p.build_frame(p.build_ip(p.build_tcp()), link_type=101)
NAMED_INTERFACES_PCAPNG = b"".join(
    [
        p.build_section_block(">"),
        p.build_interface_block(101, options=[(2, b"tun0")], order=">"),
        p.build_interface_block(1, options=[(2, b"eth0")], order=">"),
        p.build_packet_block(FRAMES[7]._replace(interface=1, comments=["theirs"]), order=">"),
        p.build_packet_block(RAW_IP_FRAME, order=">"),
    ]
)


def copy_capture(*captures, comments=()):
    reader, file = p.open_reader(*captures), io.BytesIO()
    writer = PcapngWriter(file)
    while reader.read_frame():
        writer.write(reader.get_record(), comments)
    writer.flush()
    return file.getvalue()


@pytest.mark.parametrize(
    "captures",
    [
        [p.build_pcap([])],
        [p.build_pcap(FRAMES)],
        [NAMED_INTERFACES_PCAPNG],
        [p.build_pcapng(FRAMES) + p.build_block(0xBAD, bytes(8)) + NAMED_INTERFACES_PCAPNG],
        [p.build_pcap([RAW_IP_FRAME]), p.build_pcap(FRAMES)],
    ],
    ids=["empty", "pcap", "interfaces", "sections", "joined"],
)
def test_frames_are_unchanged(captures):
    assert p.read_records(copy_capture(*captures)) == p.read_records(*captures)


def test_comments_are_appended_to_existing_comments():
    records = p.read_records(copy_capture(NAMED_INTERFACES_PCAPNG, comments=["één", "ours"]))
    assert [frame.comments for frame in records] == [("theirs", "één", "ours"), ("één", "ours")]


def test_long_comment_is_truncated_at_a_character_boundary():
    assert p.read_records(copy_capture(p.build_pcap([RAW_IP_FRAME]), comments=["é" * 40_000]))[0].comments == (
        "é" * 32_767,
    )


def test_records_without_interface_descriptions():
    frames, file = [FRAMES[0]._replace(interface=2), RAW_IP_FRAME, FRAMES[1]], io.BytesIO()
    writer = PcapngWriter(file)
    for frame in frames:
        writer.write(FrameRecord(*frame[:5]))
    assert p.read_records(file.getvalue()) == frames


def test_dpkt_reads_output():
    file = io.BytesIO(copy_capture(p.build_pcap(FRAMES), comments=["a"]))
    assert [data for _, data in dpkt.pcapng.Reader(file)] == [frame.data for frame in FRAMES]


@pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")
def test_tshark_reads_output():
    fields = [f"-eframe.{name}" for name in ("time_epoch", "len", "cap_len", "interface_name", "comment")]
    command = ["tshark", "-n", "-r", "-", "-Tfields", *fields, "-etcp.len"]
    output = subprocess.run(
        command, input=copy_capture(NAMED_INTERFACES_PCAPNG, comments=["ours"]), capture_output=True, check=True
    ).stdout
    assert [line.split("\t") for line in output.decode().splitlines()] == [
        ["1700000000.000000007", "61", "58", "eth0", "theirs,ours", "7"],
        ["1700000000.000000000", "40", "40", "tun0", "ours", "0"],
    ]
