"""A corrupt file yields its readable frames and a warning; a non-capture file yields a one-line error."""

import gzip
import io
import lzma
import random
import struct

import pytest

from tcpforensics.capture.reader import CaptureReader
from tcpforensics.errors import InputError
from tests import packets as p

FRAMES = [p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(n))), time=p.START_TIME_NS + n) for n in range(4)]
BOTH_FORMATS = pytest.mark.parametrize("build", [p.build_pcap, p.build_pcapng])


def format_stop_warning(cause, frame):
    return [f"the capture: {cause}; reading stopped after frame {frame}"]


@BOTH_FORMATS
def test_truncation_at_any_offset(build):
    ends = [len(build(FRAMES[:count])) for count in range(1, 5)]
    for length in range(ends[0], ends[-1]):
        data, complete_count = build(FRAMES)[:length], sum(end <= length for end in ends)
        assert p.read_records(data) == FRAMES[:complete_count]
        assert p.read_statistics(data).warnings == (
            [] if length in ends else format_stop_warning("the file is truncated", complete_count)
        )


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_truncated_compressed_stream(compress):
    frames = [p.build_frame(random.Random(n).randbytes(100)) for n in range(100)]
    data = compress(p.build_pcap(frames))[:-300]
    records = p.read_records(data)
    assert len(records) >= 95 and records == frames[: len(records)]
    assert p.read_statistics(data).warnings == format_stop_warning("the compressed data is truncated", len(records))


def test_bad_gzip_checksum():
    stats = p.read_statistics(gzip.compress(p.build_pcap(FRAMES))[:-8] + bytes(8))
    assert stats.frames == 4 and "CRC check failed" in stats.warnings[0]


@BOTH_FORMATS
def test_zero_filled_tail(build):
    assert p.read_statistics(build(FRAMES) + bytes(4096)).warnings == format_stop_warning(
        "the rest of the file is zero-filled", 4
    )


@BOTH_FORMATS
@pytest.mark.parametrize("seed", range(20))
def test_mid_file_corruption(build, seed):
    stats = p.read_statistics(build(FRAMES[:2]) + random.Random(seed).randbytes(200) + build(FRAMES))
    assert stats.frames == 2 and stats.warnings[0].endswith("reading stopped after frame 2")


@pytest.mark.parametrize(
    "block",
    [
        p.build_packet_block(FRAMES[0]._replace(interface=1)),
        p.build_packet_block(FRAMES[0])[:-4] + b"\x20\0\0\0",
        p.build_block(6, struct.pack("<5I", 0, 0, 0, 500, 500)),
        p.build_block(6, b""),
        p.build_block(3, b""),
        p.build_block(1, b""),
        p.build_block(0x0A0D0D0A, bytes(16)),
    ],
)
def test_malformed_blocks(block):
    assert p.read_statistics(
        p.build_pcapng(FRAMES) + block + p.build_packet_block(FRAMES[0])
    ).warnings == format_stop_warning("the file is corrupt", 4)


@pytest.mark.parametrize(
    "data",
    [
        p.build_pcap(FRAMES) + struct.pack("<4I", 1, 0, 17 << 20, 17 << 20),
        p.build_pcapng(FRAMES) + struct.pack("<3I", 6, 17 << 20, 0),
    ],
    ids=["pcap", "pcapng"],
)
def test_record_size_limit(data):
    assert "limit of 16 MiB; reading stopped after frame 4" in p.read_statistics(data).warnings[0]


def test_interface_count_limit():
    assert (
        "limit of 65,536"
        in p.read_statistics(p.build_pcapng(FRAMES) + p.build_interface_block(resolution=None) * 65536).warnings[0]
    )


@BOTH_FORMATS
def test_empty_capture_is_valid(build):
    stats = p.read_statistics(build([]))
    assert (stats.frames, stats.first_time_ns, stats.warnings) == (0, 0, [])


REJECTED_INPUTS = [
    (b"", "the file is empty"),
    (gzip.compress(b""), "the file is empty"),
    (b"\x1f\x8b\x08", "the compressed data is truncated"),
    (p.build_pcap([])[:20], "truncated in its header"),
    (p.build_pcapng([])[:20], "truncated in its header"),
    (b"No", "text"),
    (b'"No.","Time","Source"\r\n"1","0.0","10.0.0.1"\r\n', "CSV export"),
    ("12:00:00.1 IP 10.0.0.1".encode("utf-16"), "PowerShell"),
    (b"tcpdump: listening on eth0\n" + p.build_pcap(FRAMES), "leave out `2>&1`"),
    (bytes(1000), "nothing but zeros"),
    (b"PK\3\4" + bytes(30), "zip archive"),
    (gzip.compress(b"a.pcap".ljust(257, b"\0") + b"ustar"), "tar archive"),
    (gzip.compress(gzip.compress(p.build_pcap(FRAMES))), "compressed twice"),
    (b"snoop\0\0\0" + bytes(8), "a snoop capture; convert it with: editcap -F pcapng 'my file' 'my file.pcapng'"),
    (bytes(range(200)), "neither pcap nor pcapng"),
    (p.build_pcap(FRAMES, link_type=189), r"link type 189 \(USB_LINUX\) is not supported"),
    (p.build_pcapng([p.build_frame(b"usb", link_type=189)]), "link type 189"),
]


@pytest.mark.parametrize(("data", "cause"), REJECTED_INPUTS, ids=[cause for _, cause in REJECTED_INPUTS])
def test_format_error_message(data, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my file").write_bytes(data)
    with pytest.raises(InputError, match=f"^my file: .*{cause}.*$"):
        p.read_statistics("my file")


@pytest.mark.parametrize("name", ["absent", ".", "line\nbreak", "nul\0"])
def test_unreadable_paths(name, tmp_path):
    with pytest.raises(InputError) as error_info:
        CaptureReader([tmp_path / name])
    assert str(error_info.value).isprintable()


def test_text_mode_file_is_rejected():
    with pytest.raises(InputError, match="mode 'rb'"):
        CaptureReader([io.StringIO()])


def test_one_unsupported_interface_produces_a_warning():
    stats = p.read_statistics(p.build_pcapng([*FRAMES, p.build_frame(b"usb", link_type=189, interface=1)]))
    assert stats.tcp_packets == 4 and "link type 189" in stats.warnings[0]
