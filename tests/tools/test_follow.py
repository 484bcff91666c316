import os
import re
from random import Random

import pytest

from tcpforensics.capture.flags import ACK, FIN, RST, SYN
from tests import packets as p
from tests.commands import get_error_line, run_cli, spawn_cli
from tests.tools.wireshark import require_tshark, run_tshark

ISN = 2**32 - 5  # every test crosses the sequence number wraparound


def build_client_packet(offset, payload, flags=ACK):
    return p.build_ip(p.build_tcp(payload, seq=ISN + 1 + offset, ack=1, flags=flags))


def build_server_packet(payload=b"", acked=0, flags=ACK):
    segment = p.build_tcp(payload, sport=80, dport=40000, seq=0 if flags & SYN else 1, ack=ISN + 1 + acked, flags=flags)
    return p.build_ip(segment, src=p.SERVER, dst=p.CLIENT)


def build_capture(*packets, syn=b"", snap=None):
    handshake = [p.build_ip(p.build_tcp(syn, seq=ISN, ack=0, flags=SYN)), build_server_packet(flags=SYN | ACK)]
    frames = enumerate(map(p.build_ethernet, [*handshake, *packets]))
    return p.build_pcap(
        p.build_frame(data, time=p.START_TIME_NS + index * p.NS_PER_SECOND // 5, snaplen=snap) for index, data in frames
    )


def run_follow(data, *arguments):
    return run_cli("follow", "-", *arguments, stdin=data)


@pytest.mark.parametrize("seed", range(20))
def test_reordered_and_overlapping_segments_are_reassembled(seed):
    random = Random(seed)
    message = random.randbytes(400)
    byte_ranges = [(start, start + 40) for start in range(0, 400, 40)]
    byte_ranges += [(start, start + random.randint(1, 90)) for start in random.sample(range(400), 12)]
    random.shuffle(byte_ranges)
    result = run_follow(build_capture(*(build_client_packet(start, message[start:end]) for start, end in byte_ranges)))
    assert result.stdout_bytes == message
    assert "warning" not in result.stderr


def test_long_flow_preserves_gap_offsets():
    message = Random(1).randbytes(200_000)
    data = build_capture(
        *(
            build_client_packet(start, message[start : start + 1000])
            for start in range(0, 200_000, 1000)
            if start != 90_000
        )
    )
    assert run_follow(data, "--fill").stdout_bytes == message[:90_000] + bytes(1000) + message[91_000:]


def test_includes_fast_open_data_but_not_keep_alive_or_rst_payload():
    packets = [
        build_client_packet(4, b"/ HTTP"),
        build_server_packet(acked=10),
        build_client_packet(9, b"\0"),
        build_client_packet(10, b"go away", RST),
    ]
    assert run_follow(build_capture(*packets, syn=b"GET ")).stdout_bytes == b"GET / HTTP"


def test_selects_larger_direction_unless_reversed():
    data = build_capture(build_client_packet(0, b"ask"), build_server_packet(b"a long reply", acked=3))
    assert (run_follow(data).stdout, run_follow(data, "--reverse").stdout) == ("a long reply", "ask")
    assert run_follow(build_capture(build_client_packet(0, b"ask")), "--reverse").stdout == ""


def test_gaps_are_reported_filled_or_listed():
    data = build_capture(
        build_client_packet(0, b"one"), build_client_packet(6, b"three"), build_client_packet(15, b"", FIN | ACK)
    )
    result = run_follow(data, "--skip-gaps")
    assert result.stdout == "onethree"
    assert "lacks 7 bytes in 2 gaps: 3 at offset 3 (before frame 4), 4 at offset 11 (the end)" in result.stderr
    assert run_follow(data, "--fill").stdout_bytes == b"one\0\0\0three\0\0\0\0"
    assert run_follow(data, "--gaps").stdout.split() == [
        "offset,length,frame,cause",
        "3,3,4,not_captured",
        "11,4,,not_captured",
    ]


@pytest.mark.parametrize(
    ("offset", "snap", "reason"),
    [(9, None, "the capture lacks 3 bytes at offset 6"), (6, 58, "the snap length cut 2 bytes at offset 4")],
)
def test_stream_with_a_gap_fails_and_leaves_no_file(tmp_path, offset, snap, reason):
    data = build_capture(build_client_packet(0, b"abcdef"), build_client_packet(offset, b"ghi"), snap=snap)
    assert reason in run_cli("follow", "-", "-o", tmp_path / "out", stdin=data, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_snap_length_truncation_is_reported():
    result = run_follow(
        build_capture(build_client_packet(0, b"abcdef"), build_client_packet(6, b"ghijkl"), snap=58), "--text"
    )
    assert result.stdout == "abcd[2 bytes missing]ghij[2 bytes missing]\n"
    assert "the snap length cut 4 bytes off 2 segments" in result.stderr


def test_text_decodes_utf8_and_crlf_across_segments():
    data = build_capture(
        build_client_packet(0, b"caf\xc3"),
        build_client_packet(4, b"\xa9\r"),
        build_client_packet(6, b"\n\x1b[2J\r\xff\xc2\x9b"),
    )
    assert run_follow(data, "--text").stdout == "café\n\\x1b[2J\\r\\xff\\x9b\n"


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_terminal_output_is_escaped():
    master_fd, slave_fd = os.openpty()
    spawn_cli("follow", "-", stdout=slave_fd).communicate(build_capture(build_client_packet(0, b"\x1b]0;title\x07")))
    assert os.read(master_fd, 100).strip() == rb"\x1b]0;title\x07"
    os.close(master_fd)
    os.close(slave_fd)


def test_rotated_files_are_joined(tmp_path):
    frames = p.read_records(build_capture(build_client_packet(0, b"one "), build_client_packet(4, b"two")))
    (tmp_path / "a").write_bytes(p.build_pcap(frames[3:]))
    assert run_cli("follow", "--join", tmp_path / "a", "-", stdin=p.build_pcap(frames[:3])).stdout == "one two"


def test_missing_file_is_a_one_line_error(tmp_path):
    assert "No such file" in get_error_line("follow", tmp_path / "absent")


@require_tshark()
@pytest.mark.parametrize("name", ["packetlife_TCP_SACK.cap", "pcpp_one_tcp_stream_max_seq.pcap", "zeek_ssh-dups.pcap"])
def test_payload_matches_tshark(name, shared_directory):
    if not (path := shared_directory / "public" / name).exists():
        pytest.skip(f"{path} does not exist")
    lines = re.findall(r"^(\t?)([0-9a-f]+)$", run_tshark("-q", "-r", path, "-z", "follow,tcp,raw,0"), re.M)
    expected = {
        bytes.fromhex("".join(data for indent, data in lines if indent == direction_indent))
        for direction_indent in ("", "\t")
    }
    assert {
        run_cli("follow", path, "--stream", 0, "--skip-gaps", *arguments).stdout_bytes
        for arguments in ([], ["--reverse"])
    } == expected
