"""Scores the product's CLI output against recordings with ground truth."""

import json
import os
import shlex
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import impairments, pcap, scoring
from benchmarks.incident_scoring import score_incident
from benchmarks.options import CONTEXT_SETTINGS, matches_any, only_option, product_option
from benchmarks.recorders import SET_NAMES, record_set
from benchmarks.scoring import FlowOutcome, Json, ScoredCase
from benchmarks.tables import get_version, print_table

CAPTURE_POINTS = ("sender", "middle", "receiver")
DEFAULT_IMPAIRMENTS = ("duplicates", "drops", "drops-in-runs", "wrap", "no-handshake")
SCORED_IMPAIRMENTS = tuple(
    kind for kind in impairments.KINDS if kind not in ("shifted-addresses", "ipv6")
)  # those change addresses
RETRANSMISSION_TOLERANCE = 0.03
TIMEOUT_S = 120


class Recording(NamedTuple):
    name: str
    point: str
    path: Path

    def load_truth(self) -> Json:
        return dict(json.loads(self.path.with_name(f"{self.name}.truth.json").read_text()))


def find_recordings(directory: Path, patterns: Sequence[str]) -> list[Recording]:
    parsed_names = (
        (path.name.removesuffix(".pcap.gz").rpartition("."), path) for path in sorted(directory.glob("*.pcap.gz"))
    )
    candidates = (
        Recording(name, point, path) for (name, _, point), path in parsed_names if matches_any(name, patterns)
    )
    return [
        recording
        for recording in candidates
        if recording.point in CAPTURE_POINTS and (directory / f"{recording.name}.truth.json").exists()
    ]


def capture_stdout(*command: object) -> str:
    """Return the stdout of `command`, or "" if it fails, which fails every dependent case."""
    argv = [str(word) for word in command]
    try:
        return subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT_S, check=True).stdout
    except subprocess.SubprocessError as error:
        click.echo(error, err=True)
        return ""


def score_product(product: Sequence[str], recording: Recording) -> Iterator[ScoredCase]:
    truth, (_, point, path) = recording.load_truth(), recording
    yield from scoring.score_events(capture_stdout(*product, "events", path, "--format", "csv"), truth, point)
    yield from scoring.score_flow(capture_stdout(*product, "analyze", path, "--format", "json"), truth, point)
    if scoring.is_cwnd_observable(truth):
        yield scoring.score_cwnd(capture_stdout(*product, "series", path, "--format", "csv"), truth)


def score_tshark(tshark: Sequence[str], recording: Recording) -> Iterator[ScoredCase]:
    truth = recording.load_truth()
    host = scoring.get_sender_address(truth)
    display_filter = f"{'ipv6' if ':' in host else 'ip'}.src == {host}"
    fields = ["-eframe.number", *(f"-etcp.analysis.{flag}" for flag in scoring.TSHARK_FLAGS)]
    tshark_output = capture_stdout(*tshark, "-n", "-r", recording.path, "-Y", display_filter, "-T", "fields", *fields)
    return scoring.score_tshark_fields(tshark_output, truth, recording.point)


def format_accuracy(results: Sequence[bool]) -> str:
    return f"{sum(results)}/{len(results)} {sum(results) / len(results):6.1%}" if results else "-"


def print_accuracy_table(
    title: str,
    selected: list[Recording],
    score_recording: Callable[[Recording], Iterable[ScoredCase]],
    list_misses: bool,
) -> None:
    table: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for (name, point, _), cases_of_recording in zip(
            selected, pool.map(lambda recording: list(score_recording(recording)), selected), strict=True
        ):
            for case in cases_of_recording:
                table[case.measure][point].append(case.is_correct)
                if list_misses and not case.is_correct:
                    click.echo(f"{name}.{point}: {case.measure}: {case.detail}")
    rows = (
        [measure, *(format_accuracy(by_point[point]) for point in CAPTURE_POINTS)]
        for measure, by_point in sorted(table.items())
    )
    print_table(title, ["measure", *CAPTURE_POINTS], rows)


def find_incidents(directory: Path, patterns: Sequence[str]) -> list[Json]:
    index_path = directory / "cases.json"
    cases = json.loads(index_path.read_text()) if index_path.exists() else []
    return [case for case in cases if "lead" in case and matches_any(case["file"].removesuffix(".pcap.gz"), patterns)]


def print_incident_table(title: str, directory: Path, cases: list[Json], product: list[str], list_misses: bool) -> None:
    def run_analysis(case: Json) -> str:
        return capture_stdout(*product, "analyze", directory / case["file"], "--format", "json")

    table: dict[str, list[bool]] = defaultdict(list)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        for case, report_json in zip(cases, pool.map(run_analysis, cases), strict=True):
            for measure, is_correct, detail in score_incident(report_json, case):
                table[measure].append(is_correct)
                if list_misses and not is_correct:
                    click.echo(f"{case['file']}: {measure}: {detail}")
    rows = ([measure, format_accuracy(results)] for measure, results in sorted(table.items()))
    print_table(title, ["measure", "captures"], rows)


def collect_outcomes(product: Sequence[str], kinds: Sequence[str], recording: Recording) -> dict[str, FlowOutcome]:
    """Return the ground-truth outcome, and the product's outcome for the original capture and each of `kinds`."""
    truth, capture = recording.load_truth(), pcap.load_capture(recording.path)
    outcomes = {"true": scoring.get_true_outcome(truth)}
    with tempfile.TemporaryDirectory() as temp_directory:
        for kind in ("original", *kinds):
            path = Path(temp_directory, f"{recording.name}.{kind}")
            path.write_bytes(impairments.impair_capture(capture, kind) if kind in kinds else capture)
            outcomes[kind] = scoring.parse_outcome(capture_stdout(*product, "analyze", path, "--format", "json"), truth)
    return outcomes


def build_impairment_row(kind: str, results: Sequence[dict[str, FlowOutcome]]) -> list[str]:
    with_verdict = [result for result in results if result["true"].verdict]
    unchanged = [
        result[kind].verdict is not None and result[kind].verdict == result["original"].verdict for result in results
    ]
    errors = [result[kind].retransmissions - result["true"].retransmissions for result in results]
    expected_total = max(1, sum(result["true"].retransmissions for result in results))
    verdict_accuracy = format_accuracy([result[kind].verdict == result["true"].verdict for result in with_verdict])
    return [
        kind,
        verdict_accuracy,
        format_accuracy(unchanged),
        f"{sum(errors) / expected_total:+.1%}",
        f"{sum(map(abs, errors)) / expected_total:.1%}",
    ]


def list_impairment_misses(outcomes: dict[str, FlowOutcome]) -> Iterator[str]:
    truth = outcomes["true"]
    expected = truth.verdict or outcomes["original"].verdict
    for kind, actual in outcomes.items():
        if kind != "true" and actual.verdict != expected:
            yield f"{kind}: verdict {actual.verdict}, {'expected' if truth.verdict else 'originally'} {expected}"
        if abs(actual.retransmissions - truth.retransmissions) > RETRANSMISSION_TOLERANCE * truth.retransmissions:
            yield f"{kind}: {actual.retransmissions} retransmissions, expected {truth.retransmissions}"


def print_impairment_table(
    title: str, selected: list[Recording], product: list[str], kinds: Sequence[str], list_misses: bool
) -> None:
    # The impairments edit Ethernet frames, and the simulated stacks' captures are PPP.
    senders = [each for each in selected if each.point == "sender" and "stack" not in each.load_truth()["scenario"]]
    if not senders:
        return
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        results = list(pool.map(partial(collect_outcomes, product, kinds), senders))
    for recording, outcomes in zip(senders, results, strict=True):
        for miss in list_impairment_misses(outcomes) if list_misses else ():
            click.echo(f"{recording.name}: {miss}")
    header = ["impairment", "verdict correct", "verdict unchanged", "retransmissions: net error", "gross error"]
    print_table(title, header, (build_impairment_row(kind, results) for kind in ("original", *kinds)))


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("directories", nargs=-1, required=True, type=click.Path(file_okay=False, path_type=Path))
@click.option("--record", "seeds", type=int, multiple=True, metavar="SEED", help="Record first. Repeatable.")
@click.option(
    "--set",
    "set_names",
    type=click.Choice(SET_NAMES),
    multiple=True,
    default=SET_NAMES,
    help="Set to record. Repeatable.",
)
@click.option("--tshark", "with_tshark", is_flag=True, help="Score Wireshark's labels instead.")
@click.option("--spoil", "with_impairments", is_flag=True, help="Score impaired sender-side captures instead.")
@click.option("--all", "everything", is_flag=True, help="Print the default, --tshark and --spoil tables.")
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(SCORED_IMPAIRMENTS),
    multiple=True,
    default=DEFAULT_IMPAIRMENTS,
    metavar="KIND",
    help=f"Impairment to apply. Repeatable. One of {', '.join(SCORED_IMPAIRMENTS)}.",
)
@click.option("--misses", is_flag=True, help="List each incorrect case.")
@click.option("--tshark-command", default="tshark", help="Command that runs tshark.")
@only_option
@product_option
def main(
    directories: list[Path],
    seeds: list[int],
    set_names: list[str],
    with_tshark: bool,
    with_impairments: bool,
    everything: bool,
    kinds: list[str],
    misses: bool,
    tshark_command: str,
    only: list[str],
    product: list[str],
) -> None:
    """Score the recordings in DIRECTORIES and their subdirectories, and print one accuracy table per directory.

    --record adds missing recordings to a subdirectory of the first directory for each set. All but stacks need root.
    """
    tshark = shlex.split(tshark_command)
    with_product = everything or not (with_tshark or with_impairments)
    product_version = get_version(*product, "--version") if with_product or with_impairments else ""
    tshark_version = get_version(*tshark, "--version") if everything or with_tshark else ""
    for set_name in set_names if seeds else ():
        record_set(set_name, directories[0] / set_name, seeds, only)
    for root in directories:
        candidates = (root, *sorted(root.glob("*/")))
        incidents = {path: cases for path in candidates if (cases := find_incidents(path, only))}
        recordings = {path: selected for path in candidates if (selected := find_recordings(path, only))}
        if not incidents and not recordings:
            raise click.UsageError(
                f"{root} contains no matching entry of cases.json, and no NAME.POINT.pcap.gz with its NAME.truth.json;"
                " see --record"
            )
        for directory, cases in incidents.items() if with_product else ():
            print_incident_table(f"{directory}: {product_version}", directory, cases, product, misses)
        for directory, selected in recordings.items():
            if with_product:
                print_accuracy_table(
                    f"{directory}: {product_version}", selected, partial(score_product, product), misses
                )
            if tshark_version:
                print_accuracy_table(f"{directory}: {tshark_version}", selected, partial(score_tshark, tshark), misses)
            if everything or with_impairments:
                print_impairment_table(f"{directory}, impaired: {product_version}", selected, product, kinds, misses)


if __name__ == "__main__":
    main()
