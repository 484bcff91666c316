"""The named sets of scenarios."""

from collections.abc import Sequence

from benchmarks.testbed import invalid_runs, lab
from benchmarks.testbed.families import FAMILIES, sample_scenario
from benchmarks.testbed.scenario import Scenario
from benchmarks.testbed.wide import WIDE_FAMILIES

RANDOMIZED_SETS = {"ordinary": FAMILIES, "wide": WIDE_FAMILIES}
FIXED_SETS = {"lab": lab.SCENARIOS, "honest": invalid_runs.VALID_RUNS, "slips": invalid_runs.INVALID_RUNS}
SET_NAMES = (*RANDOMIZED_SETS, *FIXED_SETS)


def get_scenarios(set_name: str, seeds: Sequence[int]) -> list[Scenario]:
    """Return one scenario per family and seed. The sets in `FIXED_SETS` ignore `seeds`."""
    if set_name in FIXED_SETS:
        return FIXED_SETS[set_name]
    return [sample_scenario(name, build, seed) for seed in seeds for name, build in RANDOMIZED_SETS[set_name].items()]
