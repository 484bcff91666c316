"""Input captures of the speed benchmark, generated on first use and stored in a cache directory."""

import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click

from benchmarks import convert, impairments, interleaving, pcap, server_load, stress
from benchmarks.recorders import record_set
from benchmarks.testbed.long_flow import record_long_flow

SAMPLES = Path(__file__).parent.parent / "sample_pcaps"
SMALL_CAPTURE, SMALL_DOWNSTREAM_CAPTURE = SAMPLES / "packet_loss.pcap", SAMPLES / "packet_loss_receiver.pcap.gz"
INTERLEAVED_INPUTS = {  # workload, packet count, pad_frames
    "bulk500k": (interleaving.BULK, 500_000, False),
    "bulk5m": (interleaving.BULK, 5_000_000, False),
    "web3m": (interleaving.WEB, 3_000_000, False),
    "full2m": (interleaving.BULK, 2_000_000, True),
}
SYNTHETIC_INPUTS = {
    "syns1m": (stress.generate_unanswered_syns, 1_000_000),
    "syns10m": (stress.generate_unanswered_syns, 10_000_000),
    "halflost100k": (stress.generate_alternating_loss, 100_000),
    "halflost1m": (stress.generate_alternating_loss, 1_000_000),
    "oneway1m": (stress.generate_unacked_flow, 1_000_000),
    "oneway10m": (stress.generate_unacked_flow, 10_000_000),
    "short50k": (stress.generate_short_connections, 50_000),
    "short1m": (stress.generate_short_connections, 1_000_000),
}
COMPRESSORS = {"gz": ("gzip",), "zst": ("zstd",), "xz": ("xz", "-1", "-T1")}  # xz's default level takes many minutes
SERVER_PACKET_COUNT = 3_000_000
LONG_FLOW_BYTES = 5 * 2**30
SOURCE_SEEDS = (1, 2, 3)
DOWNSTREAM_LOSS_RATE, DOWNSTREAM_DELAY_US = 0.001, 5000


@dataclass(frozen=True)
class InputCache:
    cache: Path
    scale: float = 1
    recordings: Path | None = None
    incidents: Path | None = None
    existing_captures: dict[str, Path] = field(default_factory=dict)  # by name; they replace the generated ones

    def get_capture(self, name: str) -> Path:
        """Return the path for `name`: "small", "long", "server3m", or a key of the tables of inputs."""
        if name in self.existing_captures:
            return self.existing_captures[name]
        if name == "small":
            return SMALL_CAPTURE
        if name == "long":
            return self._get_or_create(
                "long.pcap", partial(record_long_flow, size_bytes=self._scale_count(LONG_FLOW_BYTES))
            )
        return self._get_or_write(f"{name}.pcap", lambda: self._generate_chunks(name))

    def get_converted(self, name: str, output_format: str) -> Path:
        return self._get_or_write(
            f"{self._get_cache_key(name)}-{output_format}.cap",
            lambda: convert.FORMATS[output_format](self._read_records(name)),
        )

    def get_compressed(self, name: str, extension: str) -> Path:
        def write_compressed(output_path: Path) -> None:
            with output_path.open("wb") as sink:
                subprocess.run([*COMPRESSORS[extension], "-c", self.get_capture(name)], stdout=sink, check=True)

        return self._get_or_create(f"{self._get_cache_key(name)}.pcap.{extension}", write_compressed)

    def get_downstream(self, name: str) -> Path:
        """Return the same traffic at a downstream capture point, for `locate`."""
        if name == "small":
            return SMALL_DOWNSTREAM_CAPTURE

        def generate_chunks() -> Iterator[bytes]:
            arrived = impairments.drop_frames(self._read_records(name), DOWNSTREAM_LOSS_RATE)
            return pcap.encode_chunks(impairments.shift_time(arrived, DOWNSTREAM_DELAY_US))

        return self._get_or_write(f"{self._get_cache_key(name)}-downstream.pcap", generate_chunks)

    def get_submissions(self, part: str, count: int) -> Path:
        """Return a directory of `count` submissions. All are copies of one sample, so each is flagged as a
        duplicate."""

        def write_submissions(output_path: Path) -> None:
            output_path.mkdir(exist_ok=True)
            for student in range(self._scale_count(count)):
                shutil.copyfile(SAMPLES / "lab" / f"{part}.pcap.gz", output_path / f"student{student:03}.pcap.gz")

        return self._get_or_create(f"class-{part}-{count}", write_submissions)

    def _generate_chunks(self, name: str) -> Iterator[bytes]:
        if name in SYNTHETIC_INPUTS:
            build, count = SYNTHETIC_INPUTS[name]
            return pcap.encode_chunks(build(self._scale_count(count)))
        if name == "server3m":
            directory = self.incidents or self._record_sources(
                "incidents", SOURCE_SEEDS[:1], server_load.SCENARIO_PATTERNS
            )
            return pcap.encode_chunks(
                server_load.generate_server_load(directory, self._scale_count(SERVER_PACKET_COUNT))
            )
        workload, packets, pad_frames = INTERLEAVED_INPUTS[name]
        patterns = [f"{family}-*" for family in workload.families]
        directory = self.recordings or self._record_sources("ordinary", SOURCE_SEEDS, patterns)
        return interleaving.interleave_recordings(workload, self._scale_count(packets), directory, pad_frames)

    def _record_sources(self, set_name: str, seeds: Sequence[int], patterns: Sequence[str]) -> Path:
        record_set(set_name, self.cache / set_name, seeds, patterns)
        return self.cache / set_name

    def _get_cache_key(self, name: str) -> str:
        """Return the stem of the files derived from capture `name`. Existing captures can share a name."""
        path = self.existing_captures.get(name)
        return f"{name}-{path.stat().st_size}-{path.stat().st_mtime_ns}" if path else name

    def _read_records(self, name: str) -> Iterator[pcap.PcapRecord]:
        return pcap.read_records(pcap.load_capture(self.get_capture(name)))

    def _scale_count(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def _get_or_write(self, name: str, generate_chunks: Callable[[], Iterable[bytes]]) -> Path:
        def write_chunks(output_path: Path) -> None:
            with output_path.open("wb") as sink:
                sink.writelines(generate_chunks())

        return self._get_or_create(name, write_chunks)

    def _get_or_create(self, name: str, create: Callable[[Path], None]) -> Path:
        path = self.cache / (name if self.scale == 1 else f"scale-{self.scale:g}/{name}")
        if not path.exists():
            click.echo(f"generating {path}", err=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path = path.with_name(f"{name}.part")
            create(partial_path)
            partial_path.rename(path)
        return path
