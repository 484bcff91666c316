"""Record incidents with real programs, verify them with tshark, and merge them into OUTPUT_DIR/cases.json."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.incidents.case import SCENARIOS
from benchmarks.incidents.services import create_assets
from benchmarks.incidents.worker import load_scenarios

UNSHARE = ["unshare", "--net", "--mount", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/run/scenario", "LC_ALL": "C"}
ENVIRONMENT["PYTHONPATH"] = str(Path(__file__).parents[2])
WORKER_TIMEOUT_S = 150


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUTPUT_DIR")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="record these scenarios only")
    parser.add_argument("--neutral-names", action="store_true", help="name files SEED-NUMBER.pcap.gz")
    parser.add_argument("--jobs", type=int, default=6, help="scenarios to record in parallel")
    parser.add_argument("--attempts", type=int, default=2, help="attempts before a scenario is dropped")
    return parser.parse_args()


def assign_file_names(seed: int, is_neutral: bool) -> dict[str, str]:
    if not is_neutral:
        return {name: f"{name}-{seed}.pcap.gz" for name in SCENARIOS}
    names = random.Random(seed).sample(sorted(SCENARIOS), len(SCENARIOS))
    return {name: f"{seed}-{index:03}.pcap.gz" for index, name in enumerate(names, 1)}


def run_worker(name: str, file_name: str, assets: str, arguments: argparse.Namespace) -> dict[str, object] | None:
    """Return the entry for cases.json, or None if every attempt failed."""
    for attempt in range(arguments.attempts):
        command = [*UNSHARE, sys.executable, "-m", "benchmarks.incidents.worker", name]
        command += [f"{name}/{arguments.seed}/{attempt}", assets, str(arguments.output_directory / file_name)]
        try:
            result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=WORKER_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            print(f"{name}: timeout after {WORKER_TIMEOUT_S} s", file=sys.stderr)
            continue
        if result.returncode == 0:
            return {**json.loads(result.stdout), "scenario": name}
        print(f"{name}: attempt {attempt + 1} failed: {result.stderr.strip()[-400:]}", file=sys.stderr)
    return None


def merge_entry(index_path: Path, entry: dict[str, object]) -> None:
    entries = {item["file"]: item for item in json.loads(index_path.read_text())} if index_path.exists() else {}
    entries[entry["file"]] = entry
    index_path.write_text(json.dumps([entries[name] for name in sorted(entries)], indent=1) + "\n")


def record_scenarios(arguments: argparse.Namespace) -> int:
    load_scenarios()
    names = arguments.only or list(SCENARIOS)
    if unknown := set(names) - set(SCENARIOS):
        sys.exit(f"unknown scenarios {sorted(unknown)}; expected any of {sorted(SCENARIOS)}")
    file_names = assign_file_names(arguments.seed, arguments.neutral_names)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    dropped = []
    with tempfile.TemporaryDirectory() as assets, ThreadPoolExecutor(arguments.jobs) as executor:
        create_assets(Path(assets))
        futures = {executor.submit(run_worker, name, file_names[name], assets, arguments): name for name in names}
        for future in as_completed(futures):
            if entry := future.result():
                merge_entry(arguments.output_directory / "cases.json", entry)
            else:
                dropped.append(futures[future])
    print(f"recorded {len(names) - len(dropped)} of {len(names)} scenarios; dropped: {' '.join(dropped) or 'none'}")
    return 1 if dropped else 0


if __name__ == "__main__":
    sys.exit(record_scenarios(parse_arguments()))
