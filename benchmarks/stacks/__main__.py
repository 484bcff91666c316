"""Command that records the ns-3 and lwIP scenarios."""

from pathlib import Path

import click

from benchmarks.options import CONTEXT_SETTINGS, only_option
from benchmarks.stacks.record import record_stacks


@click.command(context_settings=CONTEXT_SETTINGS)
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seed", "seeds", type=int, multiple=True, default=[1], help="One scenario per family. Repeatable.")
@click.option(
    "--simulator",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An executable that build.sh has built. By default it is built in build/stacks.",
)
@only_option
def main(directory: Path, seeds: list[int], simulator: Path | None, only: list[str]) -> None:
    """Record NAME.POINT.pcap.gz and NAME.truth.json into DIRECTORY, skipping existing recordings.

    Building the simulator needs g++ and liblwip-dev, and downloads the ns3 wheel with pip.
    """
    record_stacks(directory, seeds, only, simulator)


if __name__ == "__main__":
    main()
