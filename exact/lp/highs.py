"""What every use of HiGHS shares."""

from collections.abc import Mapping

import highspy

from exact.problem.errors import SolverError

HIGHS_OPTIONS = {
    # The tightest values that HiGHS accepts. Every model is scaled, so they are relative.
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "small_matrix_value": 1e-12,
}
# Presolve would discard the basis, and the model is scaled already.
_WARM_OPTIONS = {"output_flag": False, "presolve": "off", "simplex_scale_strategy": 0}
# Every column is bounded, which lets dual simplex flip many at once: several times faster here.
DUAL_SIMPLEX, PRIMAL_SIMPLEX = 1, 4


def warm_highs(options: Mapping[str, float] | None = None) -> highspy.Highs:
    """An empty model that keeps its basis from one run to the next."""
    highs = highspy.Highs()
    for option, value in {**_WARM_OPTIONS, **HIGHS_OPTIONS, **(options or {})}.items():
        highs.setOptionValue(option, value)
    return highs


def allow(highs: highspy.Highs, seconds: float) -> None:
    """HiGHS's own limit counts all of a model's earlier runs too."""
    highs.setOptionValue("time_limit", highs.getRunTime() + seconds)


def run_highs(highs: highspy.Highs) -> highspy.HighsModelStatus:
    try:
        highs.run()
    except Exception as error:
        raise SolverError(f"HiGHS failed: {error}") from error
    return highs.getModelStatus()
