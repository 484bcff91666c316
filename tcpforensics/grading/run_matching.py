"""Matches what a student handed in to the runs of a rubric, by content and never by name."""

from tcpforensics.grading.results import RunResult


def match_runs(table: list[list[RunResult]], is_required: list[bool], is_reserved: list[bool]) -> dict[int, int]:
    """Assign distinct experiments to runs: a maximum matching of passes (Kuhn's algorithm), then by best fit.

    `table` has a row for each run. An experiment that `is_reserved` for another part is matched only if it passes.
    """
    run_by_experiment: dict[int, int] = {}
    fits = [list(map(_compute_fit, row)) for row in table]

    def augment_matching(run: int, visited: set[int]) -> bool:
        for experiment in sorted(range(len(table[run])), key=lambda candidate: -fits[run][candidate]):
            if table[run][experiment].is_setup_correct and experiment not in visited:
                visited.add(experiment)
                if experiment not in run_by_experiment or augment_matching(run_by_experiment[experiment], visited):
                    run_by_experiment[experiment] = run
                    return True
        return False

    for run in sorted(range(len(table)), key=lambda run: (not is_required[run], -max(fits[run], default=0))):
        augment_matching(run, set())
    pairs = [(-fit, run, experiment) for run, row in enumerate(fits) for experiment, fit in enumerate(row)]
    for _, run, experiment in sorted(pairs):
        is_free = experiment not in run_by_experiment and not is_reserved[experiment]
        if is_required[run] and is_free and run not in run_by_experiment.values():
            run_by_experiment[experiment] = run
    return {run: experiment for experiment, run in run_by_experiment.items()}


def _compute_fit(result: RunResult) -> float:
    """Return the fraction of points that passed, less 1 if the run was rejected. Undecided criteria count as 0."""
    passed_points = sum(outcome.max_score if outcome.passed else outcome.score for outcome in result.criteria)
    total_points = sum(outcome.max_score for outcome in result.criteria)
    return round(passed_points / (total_points or 1), 6) - bool(result.rejection)
