"""Times the product against tcptrace and tshark, and across input sizes and formats."""

import math
import shlex
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import convert
from benchmarks.inputs import COMPRESSORS, InputCache
from benchmarks.options import CONTEXT_SETTINGS, matches_any, only_option, product_option
from benchmarks.tables import describe_hardware, get_version, print_table
from benchmarks.timing import FAILED, Argv, ProcessTimer, ResourceUsage

SINGLE_CORE_PREFIX = ("taskset", "--cpu-list", "0")
TCPTRACE = ("tcptrace", "-n", "-l", "-r")
TSHARK = ("tshark", "-n", "-q", "-z", "expert", "-r")
WORKLOADS = ("server3m", "bulk5m", "web3m", "full2m", "long")
TENFOLD_INPUTS = {"syns1m": "syns10m", "halflost100k": "halflost1m", "oneway1m": "oneway10m", "bulk500k": "bulk5m"}
PLOTS = ("stevens", "tcptrace", "throughput", "rtt", "window", "cwnd", "ladder", "overview", "waterfall")
COMMANDS = {
    "json": "analyze CAPTURE --format json",
    "csv": "analyze CAPTURE --format csv",
    "parquet": "analyze CAPTURE --format parquet -o OUT.parquet",
    "transactions": "transactions CAPTURE --format csv",
    "events": "events CAPTURE --format csv",
    "series": "series CAPTURE --format csv",
    "explain": "explain CAPTURE",
    **{f"plot-{kind}": f"plot CAPTURE --kind {kind} -o OUT.png" for kind in PLOTS},
    "page": "analyze CAPTURE --html OUT.html",
    "annotate": "annotate CAPTURE -o OUT.pcapng",
    "locate": "locate CAPTURE DOWNSTREAM",
    "follow": "follow CAPTURE",
}
PIPED_COMMANDS = {"pipe": "analyze -", "watch": "watch -"}
EXPORT_JOBS = ("json", "csv", "parquet", "dataframes", "transactions")
TOOL_JOBS = ("series", "annotate", "locate")
DATAFRAMES_SCRIPT = "import sys, tcpforensics; result = tcpforensics.analyze(sys.argv[1]); result.flows; result.events"
SUBMISSION_COUNT = 60


def format_time(cost: ResourceUsage) -> str:
    return "failed" if math.isnan(cost.seconds) else f"{cost.seconds:.2f} s"


def format_memory(cost: ResourceUsage) -> str:
    return "-" if math.isnan(cost.megabytes) else f"{cost.megabytes:,.0f} MB"


def format_ratio(value: float, base: float) -> str:
    return "-" if math.isnan(value / base) else f"{value / base:.2f}×"


@dataclass
class SpeedBenchmark:
    product: list[str]
    inputs: InputCache
    timer: ProcessTimer
    patterns: list[str]

    def filter_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if matches_any(name, self.patterns)]

    def select_captures(self, *default_names: str) -> list[str]:
        """Return `default_names`. With --capture, return the given files that have those names, or else all of them."""
        given = list(self.inputs.existing_captures)
        return [name for name in given if name in default_names] or given or list(default_names)

    def build_report_argv(self, capture: Path) -> Argv:
        return [*self.product, "analyze", capture]

    def build_job_argv(self, name: str, capture: str) -> Argv:
        path = self.inputs.get_capture(capture)
        if name == "dataframes":
            return [sys.executable, "-c", DATAFRAMES_SCRIPT, path]
        if name in PIPED_COMMANDS:
            return ["sh", "-c", f"cat {shlex.quote(str(path))} | {shlex.join(self.product)} {PIPED_COMMANDS[name]}"]
        files = {"CAPTURE": path} | ({"DOWNSTREAM": self.inputs.get_downstream(capture)} if name == "locate" else {})
        return [*self.product, *(files.get(argument, argument) for argument in COMMANDS[name].split())]


def benchmark_workloads(bench: SpeedBenchmark) -> None:
    peer_version, rows = get_version("tcptrace", "-v").removeprefix("Version: "), []
    for name in bench.filter_names(bench.inputs.existing_captures or WORKLOADS):
        path = bench.inputs.get_capture(name)
        report = bench.build_report_argv(path)
        ours, single_core, tcptrace = bench.timer.measure_commands(
            report, [*SINGLE_CORE_PREFIX, *report], [*TCPTRACE, path]
        )
        size, speeds = (
            f"{path.stat().st_size / 1e6:,.0f} MB",
            [format_ratio(tcptrace.seconds, x.seconds) for x in (ours, single_core)],
        )
        rows.append(
            [
                name,
                size,
                format_time(ours),
                format_memory(ours),
                format_time(tcptrace),
                format_memory(tcptrace),
                *speeds,
            ]
        )
    header = ["capture", "size", "time", "peak", "tcptrace", "peak", "speedup", "on one core"]
    print_table(f"The text report against `{' '.join(TCPTRACE)}` ({peer_version})", header, rows)


def print_speedups(bench: SpeedBenchmark, title: str, capture: str, jobs: list[str]) -> None:
    """Time `jobs` against tcptrace, which reads `capture` as a file."""
    tcptrace, *costs = bench.timer.measure_commands(
        [*TCPTRACE, bench.inputs.get_capture(capture)], *(bench.build_job_argv(job, capture) for job in jobs)
    )
    rows = [
        [name, format_time(cost), format_memory(cost), format_ratio(tcptrace.seconds, cost.seconds)]
        for name, cost in zip(["tcptrace", *jobs], [tcptrace, *costs], strict=True)
    ]
    print_table(f"{title} of {capture} against `{' '.join(TCPTRACE)}`", ["command", "time", "peak", "speedup"], rows)


def benchmark_exports(bench: SpeedBenchmark) -> None:
    if jobs := bench.filter_names(EXPORT_JOBS):
        for capture in bench.select_captures("server3m"):
            print_speedups(bench, "Exports", capture, jobs)


def benchmark_pipes(bench: SpeedBenchmark) -> None:
    if jobs := bench.filter_names(PIPED_COMMANDS):
        for capture in bench.select_captures("bulk5m"):
            print_speedups(bench, "Piped input", capture, jobs)


def benchmark_small_capture(bench: SpeedBenchmark) -> None:
    peer_version, path = get_version("tshark", "--version"), bench.inputs.get_capture("small")
    ours, tshark = bench.timer.measure_commands(bench.build_report_argv(path), [*TSHARK, path])
    row = [
        path.name,
        format_time(ours),
        format_memory(ours),
        format_time(tshark),
        format_memory(tshark),
        format_ratio(ours.seconds, tshark.seconds),
    ]
    header = ["capture", "time", "peak", "tshark", "peak", "time ratio"]
    print_table(f"A small capture against `{' '.join(TSHARK)}`: {peer_version}", header, [row])


def benchmark_scaling(bench: SpeedBenchmark) -> None:
    rows = []
    for name in bench.filter_names(TENFOLD_INPUTS):
        baseline, larger = bench.timer.measure_commands(
            *(bench.build_report_argv(bench.inputs.get_capture(each)) for each in (name, TENFOLD_INPUTS[name]))
        )
        costs = [format_time(baseline), format_memory(baseline), format_time(larger), format_memory(larger)]
        rows.append([name, *costs, *map(format_ratio, larger, baseline, strict=True)])
    header = ["capture", "time", "peak", "time at 10×", "peak", "time ratio", "peak ratio"]
    print_table("Text report at 1× and 10× input size", header, rows)


def benchmark_connections(bench: SpeedBenchmark) -> None:
    rows = []
    for name in bench.filter_names(("short50k", "short1m")):
        # Exports analyse every flow, so they are timed only on the smaller capture.
        exports = ("json", "csv", "dataframes") if name == "short50k" else ()
        costs = bench.timer.measure_commands(
            bench.build_report_argv(bench.inputs.get_capture(name)),
            *(bench.build_job_argv(job, name) for job in exports),
        )
        rows += build_relative_rows([f"{name}: {job}" for job in ("text", *exports)], costs)
    print_table("Many short connections, of two flows each", ["output", "time", "peak", "vs. text report"], rows)


def build_relative_rows(names: Iterable[str], costs: list[ResourceUsage]) -> list[list[str]]:
    return [
        [name, format_time(cost), format_memory(cost), format_ratio(cost.seconds, costs[0].seconds)]
        for name, cost in zip(names, costs, strict=True)
    ]


def benchmark_formats(bench: SpeedBenchmark) -> None:
    names = bench.filter_names(convert.FORMATS)
    paths = [bench.inputs.get_capture("bulk5m"), *(bench.inputs.get_converted("bulk5m", name) for name in names)]
    rows = build_relative_rows(["pcap", *names], bench.timer.measure_commands(*map(bench.build_report_argv, paths)))
    print_table("bulk5m in other formats", ["format", "time", "peak", "vs. pcap"], rows)


def benchmark_compression(bench: SpeedBenchmark) -> None:
    rows = []
    for extension in bench.filter_names(COMPRESSORS):
        path, uncompressed = bench.inputs.get_compressed("bulk5m", extension), bench.inputs.get_capture("bulk5m")
        decompress_argv = [COMPRESSORS[extension][0], "-dc", path]
        ours, plain, tool = bench.timer.measure_commands(
            bench.build_report_argv(path), bench.build_report_argv(uncompressed), decompress_argv
        )
        relative_time = format_ratio(ours.seconds, plain.seconds + tool.seconds)
        rows.append(
            [extension, format_time(ours), format_memory(ours), format_time(plain), format_time(tool), relative_time]
        )
    header = ["extension", "time", "peak", "uncompressed", "decompression", "vs. their sum"]
    print_table("bulk5m compressed", header, rows)


def benchmark_tools(bench: SpeedBenchmark) -> None:
    print_relative_times(bench, bench.select_captures("bulk5m"), bench.filter_names(TOOL_JOBS))


def benchmark_commands(bench: SpeedBenchmark) -> None:
    captures = list(bench.inputs.existing_captures) or ["small", "bulk500k", "bulk5m", "server3m", "long"]
    print_relative_times(bench, captures, bench.filter_names([*COMMANDS, *PIPED_COMMANDS, "dataframes"]))


def print_relative_times(bench: SpeedBenchmark, captures: list[str], jobs: list[str]) -> None:
    """Time `jobs` against the text report, and print them slowest first."""
    for capture in captures if jobs else ():
        text = bench.build_report_argv(bench.inputs.get_capture(capture))
        base, *costs = bench.timer.measure_commands(text, *(bench.build_job_argv(job, capture) for job in jobs))
        slowest_first = sorted(
            zip(jobs, costs, strict=True), key=lambda pair: (pair[1] is not FAILED, -pair[1].seconds)
        )
        rows = build_relative_rows(
            ["text", *(job for job, _ in slowest_first)], [base, *(cost for _, cost in slowest_first)]
        )
        print_table(f"Commands on {capture}", ["command", "time", "peak", "vs. text report"], rows)


def benchmark_grading(bench: SpeedBenchmark) -> None:
    rows = []
    for part in bench.filter_names(("part2", "part3")):
        directories = [bench.inputs.get_submissions(part, count) for count in (SUBMISSION_COUNT, 10 * SUBMISSION_COUNT)]
        baseline, larger = bench.timer.measure_commands(
            *([*bench.product, "grade", f"lab-{part}", directory] for directory in directories)
        )
        rows.append(
            [
                f"lab-{part}",
                format_time(baseline),
                format_memory(baseline),
                format_time(larger),
                format_ratio(larger.seconds, baseline.seconds),
            ]
        )
    print_table(
        f"Grading {SUBMISSION_COUNT} submissions", ["rubric", "time", "peak", "time at 10×", "time ratio"], rows
    )


SECTIONS: dict[str, Callable[[SpeedBenchmark], None]] = {
    "shapes": benchmark_workloads,
    "exports": benchmark_exports,
    "pipes": benchmark_pipes,
    "tools": benchmark_tools,
    "small": benchmark_small_capture,
    "growth": benchmark_scaling,
    "connections": benchmark_connections,
    "formats": benchmark_formats,
    "compression": benchmark_compression,
    "commands": benchmark_commands,
    "grading": benchmark_grading,
}
DEFAULT_SECTIONS = ("shapes", "exports", "pipes", "tools", "small")
DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--cache", type=DIRECTORY, default="build/benchmarks", help="Directory for generated inputs: about 12 GB."
)
@click.option("--recordings", type=DIRECTORY, help="Existing recordings to build the large captures from.")
@click.option("--incidents", type=DIRECTORY, help="Existing incident recordings to build server3m from.")
@click.option(
    "--capture",
    "captures",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="Time this file instead of the generated shapes. A file named after a shape takes its role. Repeatable.",
)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies every input's size.")
@click.option("--runs", type=click.IntRange(1), default=5, help="Runs per command; the median is reported.")
@click.option("--timeout", type=click.IntRange(1), default=600, help="Seconds after which a run fails.")
@only_option
@product_option
def main(
    sections: list[str],
    cache: Path,
    recordings: Path | None,
    incidents: Path | None,
    captures: list[Path],
    scale: float,
    runs: int,
    timeout: int,
    only: list[str],
    product: list[str],
) -> None:
    """Time the sections named, and print a Markdown table for each. --only filters the rows.

    The default sections are shapes, exports, pipes, tools and small.

    Requires Linux, GNU time, tcptrace and tshark. Recording an input also has its recorder's requirements.
    """
    get_version("time", "--version")
    version = get_version(*product, "--version")
    click.echo(f"{version} on {describe_hardware()}. Whole process, median of {runs}, at scale {scale:g}.")
    existing_captures = {path.stem: path for path in captures}
    if len(existing_captures) < len(captures):
        raise click.UsageError("each --capture must have a different file name")
    inputs = InputCache(cache, scale, recordings, incidents, existing_captures)
    bench = SpeedBenchmark(product, inputs, ProcessTimer(runs, timeout), only)
    for name in sections or DEFAULT_SECTIONS:
        SECTIONS[name](bench)
    if bench.timer.failures:
        raise click.ClickException(f"{len(bench.timer.failures)} of the commands failed")


if __name__ == "__main__":
    main()
