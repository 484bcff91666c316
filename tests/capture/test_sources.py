"""Pipes, interrupts, progress, and rotated files read as one."""

import gzip
import io
import sys

import pytest

from tcpforensics.capture.reader import CaptureReader
from tests import packets as p

FRAMES = [
    p.build_frame(p.build_ethernet(p.build_ip(p.build_tcp(seq=n))), time=p.START_TIME_NS + n * p.NS_PER_SECOND)
    for n in range(9)
]


class FakePipe(io.RawIOBase):
    """Returns `chunk_size` bytes per read. With `interrupt_at_eof`, raises KeyboardInterrupt instead of EOF."""

    def __init__(self, data, chunk_size=1, interrupt_at_eof=False):
        self.data, self.chunk_size, self.interrupt_at_eof = io.BytesIO(data), chunk_size, interrupt_at_eof

    def readable(self):
        return True

    def readinto(self, buffer):
        count = self.data.readinto(memoryview(buffer)[: self.chunk_size])
        if self.interrupt_at_eof and not count:
            raise KeyboardInterrupt
        return count


def write_captures(directory, *captures):
    for index, data in enumerate(captures):
        (directory / f"part{index}").write_bytes(data)
    return sorted(directory.iterdir())


@pytest.mark.parametrize(
    "data", [p.build_pcap(FRAMES), p.build_pcapng(FRAMES), gzip.compress(p.build_pcap(FRAMES))], ids=range(3)
)
def test_stdin_with_one_byte_reads(data, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(FakePipe(data))))
    assert p.read_records("-") == FRAMES
    assert not sys.stdin.closed


@pytest.mark.parametrize("build", [p.build_pcap, p.build_pcapng])
def test_frames_before_an_interrupt_are_read(build):
    reader = CaptureReader([io.BufferedReader(FakePipe(build(FRAMES)[:-5], chunk_size=100, interrupt_at_eof=True))])
    with pytest.raises(KeyboardInterrupt):
        while reader.read_segment():
            pass
    reader.close()
    assert (reader.get_statistics().tcp_packets, reader.get_statistics().warnings, reader.read_segment()) == (
        8,
        [],
        False,
    )


def test_rotated_files_are_sorted_by_first_timestamp(tmp_path):
    paths = write_captures(
        tmp_path, p.build_pcap(FRAMES[6:]), p.build_pcap([]), gzip.compress(p.build_pcapng(FRAMES[:3]))
    )
    segments = p.read_segments(*paths, p.build_pcap(FRAMES[3:6]))
    assert [(segment.frame, segment.seq) for segment in segments] == [(n + 1, n) for n in range(9)]


def test_truncated_or_empty_file_does_not_stop_later_files(tmp_path):
    paths = write_captures(tmp_path, p.build_pcap(FRAMES[:3])[:-1], p.build_pcap(FRAMES[3:]), b"")
    stats = p.read_statistics(*paths)
    assert (stats.frames, stats.first_time_ns, stats.last_time_ns) == (8, FRAMES[0].time, FRAMES[-1].time)
    assert stats.warnings == [
        f"{paths[2]}: the file is empty",
        f"{paths[0]}: the file is truncated; reading stopped after frame 2",
    ]


def test_overlapping_files_produce_a_warning():
    assert (
        "overlaps the file before it" in p.read_statistics(p.build_pcap(FRAMES), p.build_pcap(FRAMES[1:])).warnings[0]
    )


def test_progress_ends_at_total_file_size(tmp_path):
    paths, calls = write_captures(tmp_path, gzip.compress(p.build_pcap(FRAMES[:3])), p.build_pcap(FRAMES[3:])), []
    reader = CaptureReader(paths, lambda done, total: calls.append((done, total)))
    while reader.read_segment():
        pass
    size = sum(path.stat().st_size for path in paths)
    assert calls == sorted(calls) and calls[-1] == (size, size)
