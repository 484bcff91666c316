"""Command that records a set of scenarios."""

from pathlib import Path

import click

from benchmarks.options import CONTEXT_SETTINGS, matches_any, only_option
from benchmarks.testbed.record import DEFAULT_JOBS, record_all
from benchmarks.testbed.sets import SET_NAMES, get_scenarios


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--set", "set_name", type=click.Choice(SET_NAMES), default="ordinary")
@click.option("--seed", "seeds", type=int, multiple=True, default=[1], help="One scenario per family. Repeatable.")
@only_option
@click.option("--jobs", type=click.IntRange(1), default=DEFAULT_JOBS, help="Number of concurrent runs.")
@click.option("--list", "only_list", is_flag=True, help="Print the scenarios' names and record nothing.")
def main(directory: Path, set_name: str, seeds: list[int], only: list[str], jobs: int, only_list: bool) -> None:
    """Record NAME.POINT.pcap.gz and NAME.truth.json into DIRECTORY, skipping existing recordings.

    Needs root, Linux 6.7 or later, iproute2, ethtool, tcpdump and iperf3. All traffic stays in private network
    namespaces. A run is discarded unless the kernel's counters confirm its labels and its verdict.

    \b
    ordinary  one cause each, on typical paths
    wide      extreme RTTs, slow links, other MTUs, cross traffic, two faults
    lab       the course's experiments
    honest    30 valid runs of lab part 3, and 5 of part 2
    slips     parts 2 and 3, each run with one mistake
    """
    selected = [scenario for scenario in get_scenarios(set_name, seeds) if matches_any(scenario.name, only)]
    if not selected:
        raise click.UsageError("--only matches no scenario; see --list")
    if only_list:
        click.echo("\n".join(scenario.name for scenario in selected))
    else:
        record_all(selected, directory, jobs)


if __name__ == "__main__":
    main()
