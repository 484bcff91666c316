"""A mutation fuzzer for the readers, payload parsers and analysis, compiled under AddressSanitizer (Linux and gcc)."""

import faulthandler
import gzip
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from random import Random

import click

from benchmarks.options import CONTEXT_SETTINGS
from tcpforensics.capture.reader import CaptureReader
from tcpforensics.capture.record import FrameRecord
from tcpforensics.capture.sources import InputStream
from tcpforensics.capture.writer import PcapngWriter
from tcpforensics.errors import InputError
from tcpforensics.pipeline.capture_analyzer import AnalysisRequest, CaptureAnalyzer
from tcpforensics.rule_engine.rules import RuleSet
from tcpforensics.tracking.tracker import ConnectionTracker

ROOT = Path(__file__).parents[1]
SEED_BYTES = 4096  # file prefix: the file header and the first frames
SEED_FRAMES = 2000  # enough to reach a transfer's first losses
MAX_PAYLOAD_FRAMES = 60
HEADER_BYTES = 128
RULES = RuleSet()
HANG_TIMEOUT_S = 20
BOUNDARY_VALUES = (0, 1, 0x7F, 0x80, 0xFF, 0xFFFF, 2**24, 2**31 - 1, 2**31, 2**32 - 1)
# Protocol numbers, EtherTypes and ports that select a tunnel, a fragment or an extension header.
PROTOCOL_VALUES = (
    4, 6, 17, 41, 43, 44, 47, 53, 58, 0x0304, 0x0800, 0x2000, 0x6558, 0x8100, 0x86DD, 0x8847, 2152, 4789, 6081,
)  # fmt: skip
INTERESTING_VALUES = BOUNDARY_VALUES + PROTOCOL_VALUES
get_segment_fields = attrgetter(
    "frame", "time_ns", "encapsulation_id", "src_low", "seq", "ack", "payload_len", "tsval", "mss", "sack_count"
)


@dataclass
class FuzzSeed:
    file_prefix: bytes
    frames: list[FrameRecord]


def load_seed(path: Path) -> FuzzSeed:
    stream = InputStream(path)
    seed = FuzzSeed(bytes(stream.fill_buffer(0, SEED_BYTES)[:SEED_BYTES]), [])
    stream.close()
    with suppress(InputError):
        reader = CaptureReader([path])
        while len(seed.frames) < SEED_FRAMES and reader.read_frame():
            seed.frames.append(reader.get_record())
        reader.close()
    return seed


def mutate_bytes(rng: Random, original: bytes, max_offset: int) -> bytes:
    data, offset, size = (
        bytearray(original),
        rng.randrange(min(len(original), max_offset) + 1),
        rng.choice((1, 1, 2, 4)),
    )
    match rng.randrange(10):
        case 0:
            del data[offset:]
        case 1:
            del data[offset : offset + rng.randrange(32)]
        case 2:
            data[offset:offset] = original[rng.randrange(offset + 1) :][: rng.randrange(64)]
        case 3 | 4:
            data[offset : offset + size] = rng.randbytes(size)
        case 5 | 6:
            data[offset : offset + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[offset : offset + 1])
        case _:
            data[offset : offset + size] = (rng.choice(INTERESTING_VALUES) % 256**size).to_bytes(
                size, rng.choice(("big", "little"))
            )
    return bytes(data)


def mutate_frames(rng: Random, frames: list[FrameRecord]) -> None:
    index = rng.randrange(len(frames))
    old = frames[index]
    new = FrameRecord(old.time, old.original_length, old.data, old.link_type, old.interface)
    match rng.randrange(8):
        case 0:
            del frames[index + 1 : index + rng.choice((2, 10, 100))]
        case 1:
            frames[index:index] = frames[rng.randrange(len(frames)) :][: rng.choice((1, 10))]
        case 2:
            new.time = abs(old.time + rng.choice((-1, 1)) * rng.getrandbits(rng.randrange(62)))
            frames[index] = new
        case _:
            for _ in range(rng.randint(1, 3)):
                new.data = mutate_bytes(rng, new.data, HEADER_BYTES)
            frames[index] = new


def encode_frames(frames: list[FrameRecord]) -> bytes:
    file = io.BytesIO()
    writer = PcapngWriter(file)
    for frame in frames:
        writer.write(frame)
    return file.getvalue()


def generate_mutated_frames(rng: Random, seed: FuzzSeed, max_frames: int = SEED_FRAMES) -> bytes:
    """Return a valid capture file of up to `max_frames` frames of `seed`, with mutations applied."""
    start = rng.choice((0, rng.randrange(len(seed.frames) + 1)))
    frames = seed.frames[start : start + rng.randint(1, max_frames)]
    for _ in range(rng.choice((1, 5, 40)) if frames else 0):
        mutate_frames(rng, frames)
    return encode_frames(frames)


def generate_mutated_file(rng: Random, seed: FuzzSeed) -> bytes:
    if rng.random() < 0.5:
        return generate_mutated_frames(rng, seed, max_frames=10)
    data = gzip.compress(seed.file_prefix, 1, mtime=0) if rng.random() < 0.1 else seed.file_prefix
    for _ in range(rng.randint(1, 5)):
        data = mutate_bytes(rng, data, rng.choice((HEADER_BYTES, SEED_BYTES)))
    return data


def decode_capture(data: bytes) -> tuple[list[FrameRecord], list[object]]:
    reader, frames = CaptureReader([io.BytesIO(data)]), []
    segments: list[object] = []
    while reader.read_frame():
        frames.append(reader.get_record())
        if reader.decode_frame():
            segments.append((get_segment_fields(reader.segment), reader.get_payload()))
    reader.get_statistics()
    return frames, segments


def check_readers(data: bytes) -> None:
    """Detect out-of-bounds reads: a rewritten copy has different bytes between frames, so it would decode
    differently."""
    frames, segments = decode_capture(data)
    assert decode_capture(encode_frames(frames))[1] == segments, "the rewritten capture decodes to different segments"


def check_tracker(data: bytes) -> None:
    ConnectionTracker(CaptureReader([io.BytesIO(data)])).run()


def generate_mutated_payloads(rng: Random, seed: FuzzSeed) -> bytes:
    """Mutate bytes anywhere in the first frames, which hold the DNS messages, TLS hellos and HTTP heads."""
    frames = seed.frames[: rng.randint(1, MAX_PAYLOAD_FRAMES)]
    for index in rng.sample(range(len(frames)), min(len(frames), rng.choice((1, 4, 16)))):
        old = frames[index]
        data = mutate_bytes(rng, old.data, max(1, len(old.data)))
        frames[index] = FrameRecord(old.time, old.original_length, data, old.link_type, old.interface)
    return encode_frames(frames)


def check_conclusions(data: bytes) -> None:
    assert CaptureAnalyzer("", AnalysisRequest(), RULES).run([io.BytesIO(data)]).conclusions


TARGETS: dict[str, tuple[Callable[[Random, FuzzSeed], bytes], Callable[[bytes], None]]] = {
    "readers": (generate_mutated_file, check_readers),
    "tracker": (generate_mutated_frames, check_tracker),
    "payloads": (generate_mutated_payloads, check_conclusions),
    "conclusions": (generate_mutated_frames, check_conclusions),
}


def fuzz_target(target: str, seeds: list[FuzzSeed], rng: Random, duration_s: float, output_directory: Path) -> int:
    """Return the number of distinct error locations. Each input is saved first: a crash or hang ends the process."""
    generate_input, check = TARGETS[target]
    error_locations, run_count, deadline = set(), 0, time.monotonic() + duration_s
    input_path = output_directory / f"{target}-current"
    faulthandler.enable()
    while time.monotonic() < deadline:
        data = generate_input(rng, rng.choice(seeds))
        input_path.write_bytes(data)
        faulthandler.dump_traceback_later(HANG_TIMEOUT_S, exit=True)
        run_count += 1
        try:
            with suppress(InputError):
                check(data)
        except Exception as error:
            location = traceback.extract_tb(error.__traceback__)[-1][:2]
            if location not in error_locations:
                error_locations.add(location)
                traceback.print_exc()
                click.echo(f"saved as {input_path.replace(output_directory / f'{target}-{len(error_locations)}')}")
    faulthandler.cancel_dump_traceback_later()
    input_path.unlink(missing_ok=True)
    click.echo(f"{target}: {run_count:,} inputs, {len(error_locations)} distinct errors")
    return len(error_locations)


def run_sanitized(arguments: list[str]) -> int:
    """Build a copy of the package with AddressSanitizer and run the fuzzer in it with `arguments`."""
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as build_directory:
        shutil.copytree(ROOT, build_directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "build", "*.so"))
        build_env = {"CFLAGS": "-fsanitize=address -fwrapv", "TCPFORENSICS_BUILD": "compiled"}
        subprocess.run(
            [sys.executable, "setup.py", "-q", "build_ext", "-i"],
            cwd=build_directory,
            env=os.environ | build_env,
            check=True,
        )
        run_env = {"LD_PRELOAD": library, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
        command = [sys.executable, "-m", "benchmarks.fuzz", "--no-sanitize", *arguments]
        return subprocess.call(command, cwd=build_directory, env=os.environ | run_env)


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("target", type=click.Choice(list(TARGETS)))
@click.argument("captures", nargs=-1, type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.option("--minutes", default=10.0)
@click.option("--seed", default=0, help="The same seed generates the same inputs.")
@click.option(
    "--out", default="build/fuzz", type=click.Path(resolve_path=True, path_type=Path), help="For failing inputs."
)
@click.option("--sanitize/--no-sanitize", default=True, help="Rebuild with AddressSanitizer.")
def main(target: str, captures: tuple[Path, ...], minutes: float, seed: int, out: Path, sanitize: bool) -> None:
    """Run the target on mutations of CAPTURES (default: the samples). Exit with status 1 if an input fails."""
    if sanitize:
        sys.exit(run_sanitized([target, f"--minutes={minutes}", f"--seed={seed}", f"--out={out}", *map(str, captures)]))
    out.mkdir(parents=True, exist_ok=True)
    seeds = [load_seed(path) for path in captures or sorted(ROOT.glob("sample_pcaps/**/*.pcap*"))]
    sys.exit(1 if fuzz_target(target, seeds, Random(seed), minutes * 60, out) else 0)


if __name__ == "__main__":
    main()
