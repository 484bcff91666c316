"""Frames round-trip through every file format and compression."""

import bz2
import gzip
import io
import lzma
import struct
from compression import zstd

import dpkt
import pytest

from tcpforensics.capture.sources import CHUNK_BYTES
from tests import packets as p

FRAMES = [
    p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(n, seq=n))), time=p.START_TIME_NS + n * 1000, snaplen=70)
    for n in range(30)
]
PCAPNG_HEADER = p.build_section_block() + p.build_interface_block()
DATA = FRAMES[1].data
BOTH_BYTE_ORDERS = pytest.mark.parametrize("order", "<>")


@BOTH_BYTE_ORDERS
@pytest.mark.parametrize("form", [{"nanoseconds": True}, {"nanoseconds": False}, {"modified": True}])
def test_pcap(order, form):
    assert p.read_records(p.build_pcap(FRAMES, order=order, **form)) == FRAMES


@BOTH_BYTE_ORDERS
def test_pcapng(order):
    assert p.read_records(p.build_pcapng(FRAMES, order=order)) == FRAMES


@pytest.mark.parametrize("module", [dpkt.pcap, dpkt.pcapng])
def test_files_written_by_dpkt(module):
    file = io.BytesIO()
    module.Writer(file).writepkt(DATA, ts=1000.25)
    assert p.read_records(file.getvalue()) == [p.build_frame(DATA, time=1000_250_000_000)]


@pytest.mark.parametrize("build", [p.build_pcap, p.build_pcapng])
def test_nanoseconds_are_exact(build):
    assert [record.time for record in p.read_records(build([p.build_frame(DATA, time=p.START_TIME_NS + 99)]))] == [
        p.START_TIME_NS + 99
    ]


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress, zstd.compress])
def test_single_and_multi_member_compression(compress):
    data = p.build_pcap(FRAMES)
    assert p.read_records(compress(data)) == p.read_records(compress(data[:500]) + compress(data[500:])) == FRAMES


def test_file_extension_is_ignored(tmp_path):
    path = tmp_path / "capture.pcap.gz"
    path.write_bytes(p.build_pcapng(FRAMES))
    assert p.read_records(path) == p.read_records(str(path)) == FRAMES


@pytest.mark.parametrize("build", [p.build_pcap, p.build_pcapng])
def test_frames_spanning_read_chunks(build):
    frames = [
        p.build_frame(bytes([n]) * size)
        for n, size in enumerate([CHUNK_BYTES - 50, 100, 3 * CHUNK_BYTES, 100, CHUNK_BYTES])
    ]
    assert p.read_records(build(frames)) == frames


def test_concatenated_pcap_files():
    raw = [p.build_frame(p.build_ip(p.build_tcp()), link_type=101)]
    data = (
        p.build_pcap(FRAMES) + p.build_pcap([]) + p.build_pcap(raw, order=">", nanoseconds=False) + p.build_pcap(FRAMES)
    )
    assert p.read_records(data) == FRAMES + raw + FRAMES


def test_legacy_pcap_with_swapped_lengths():
    header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 2, 0, 0, 96, 1) + struct.pack("<4I", 1, 0, 1500, len(DATA))
    assert [(record.original_length, record.data) for record in p.read_records(header + DATA)] == [(1500, DATA)]


def test_pcap_link_type_with_fcs_bits():
    assert p.read_records(p.build_pcap(FRAMES, link_type=0x24000001)) == FRAMES


def test_each_section_has_its_own_byte_order_and_interfaces():
    raw = [
        p.build_frame(p.build_ip(p.build_tcp()), link_type=101),
        p.build_frame(DATA, interface=1, comments=["één", "two"]),
    ]
    assert p.read_records(p.build_pcapng(FRAMES) + p.build_pcapng(raw, order=">")) == FRAMES + raw


@BOTH_BYTE_ORDERS
@pytest.mark.parametrize(
    ("resolution", "offset", "time"),
    [
        (None, 0, 3072_000),
        (3, 0, 3072_000_000),
        (12, 0, 3),
        (0x8A, 0, 3 * p.NS_PER_SECOND),
        (0, -72, 3000 * p.NS_PER_SECOND),
    ],
)
def test_per_interface_timestamp_resolution_and_offset(order, resolution, offset, time):
    second = p.build_interface_block(
        resolution=resolution, options=[(14, struct.pack(order + "q", offset))], order=order
    )
    blocks = [p.build_packet_block(p.build_frame(DATA, time=3072, interface=n), order=order) for n in (0, 1)]
    data = b"".join([p.build_section_block(order), p.build_interface_block(order=order), second, *blocks])
    assert [record.time for record in p.read_records(data)] == [3072, time]


def test_times_before_1970_keep_their_intervals():
    blocks = [p.build_packet_block(p.build_frame(DATA, time=2**64 - micros)) for micros in (900, 200)]
    first, second = p.read_records(p.build_section_block() + p.build_interface_block(resolution=6) + b"".join(blocks))
    assert second.time - first.time == 700_000


def test_simple_packet_block_inherits_previous_timestamp():
    data = p.build_section_block() + p.build_interface_block(snaplen=55) + p.build_packet_block(FRAMES[0])
    data += p.build_block(3, struct.pack("<I", 1000) + DATA)
    assert p.read_records(data)[1] == (p.START_TIME_NS, 1000, DATA, 1, 0, ())
    assert p.read_statistics(data).warnings == ["1 packet had no timestamp, so timings are unreliable"]


def test_obsolete_packet_blocks():
    data = PCAPNG_HEADER + p.build_block(2, struct.pack("<HH4I", 0, 3, 1, 5, len(DATA), 99) + DATA)
    assert p.read_records(data) == [(2**32 + 5, 99, DATA, 1, 0, ())]
    assert p.read_statistics(data).interface_drops == 3


def test_frames_are_numbered_as_in_wireshark():
    names, custom = p.build_block(4, bytes(4)), p.build_block(0xBAD, bytes(8))
    data = PCAPNG_HEADER + names + p.build_packet_block(FRAMES[0]) + custom + p.build_packet_block(FRAMES[1])
    assert [segment.frame for segment in p.read_segments(data)] == [1, 3]
    assert p.read_statistics(data).skipped == {"not a packet": 1}


def build_statistics_block(count):
    return p.build_block(5, bytes(12), [(5, struct.pack("<q", count))])


def test_drops_are_counted_once():
    packet = p.build_packet_block(FRAMES[0], options=[(4, struct.pack("<q", 2))])
    stats = p.read_statistics(
        PCAPNG_HEADER
        + packet
        + build_statistics_block(5)
        + build_statistics_block(7)
        + build_statistics_block(-1)
        + PCAPNG_HEADER
        + build_statistics_block(1)
    )
    assert stats.interface_drops == 8
    assert stats.warnings[0].startswith("8 packets got dropped by the capturing machine")
