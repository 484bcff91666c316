"""Records one scenario, as process 1 of private network, mount, PID and IPC namespaces."""

import gzip
import json
import os
import struct
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.incidents.case import SCENARIOS, verify_capture
from benchmarks.incidents.lab import Lab

MAX_FILE_BYTES = 130_000  # a larger compressed capture is written with the next smaller snap length
SNAP_LENGTHS = (65535, 256, 128)
SOURCE = "recorded by benchmarks.incidents with real programs over an emulated path; model-labelled"


def load_scenarios() -> None:
    for path in sorted(Path(__file__).parent.glob("scenarios_*.py")):
        import_module(f"benchmarks.incidents.{path.stem}")


def truncate_capture(data: bytes, snap_length: int) -> bytes:
    output = bytearray(data[:16] + struct.pack("<I", snap_length) + data[20:24])
    offset = 24
    while offset < len(data):
        seconds, microseconds, captured_length, wire_length = struct.unpack_from("<IIII", data, offset)
        packet = data[offset + 16 : offset + 16 + min(captured_length, snap_length)]
        output += struct.pack("<IIII", seconds, microseconds, len(packet), wire_length) + packet
        offset += 16 + captured_length
    return bytes(output)


def record_scenario(name: str, seed_text: str, asset_directory: Path, output_path: Path) -> dict[str, object]:
    if os.getpid() != 1:
        raise RuntimeError("worker.py must run in private namespaces; use `python -m benchmarks.incidents`")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"], check=True)
    directory = Path("/run/scenario")
    directory.mkdir()
    lab = Lab(seed_text, directory, asset_directory)
    case = SCENARIOS[name](lab)
    data = lab.stop_capture().read_bytes()
    for snap_length in SNAP_LENGTHS[SNAP_LENGTHS.index(lab.snap_length) :]:
        compressed = gzip.compress(truncate_capture(data, snap_length), mtime=0)
        if len(compressed) <= MAX_FILE_BYTES:
            break
    candidate_path = directory / "candidate.pcap.gz"
    candidate_path.write_bytes(compressed)
    verify_capture(candidate_path, case.checks)
    output_path.write_bytes(compressed)
    case.what += (
        f" (Capture point: {lab.capture_point}; base RTT {lab.rtt_s * 1000:.0f} ms;"
        f" snap length {'full' if snap_length == SNAP_LENGTHS[0] else snap_length}.)"
    )
    return {"file": output_path.name} | case.build_entry() | {"source": SOURCE}


if __name__ == "__main__":
    scenario_name, scenario_seed, assets, output = sys.argv[1:]
    load_scenarios()
    try:
        print(json.dumps(record_scenario(scenario_name, scenario_seed, Path(assets), Path(output))), flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # the kernel ends the servers when process 1 of their PID namespace exits
