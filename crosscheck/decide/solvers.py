"""The stages that hand each open region to `exact`: its LP, and its MILP.

Few runs get this far, so the module is imported, with its solver, only by those that do.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

import exact
import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.case_boxes import find_boxes, relaxation_of, require_finite, uncrossed
from crosscheck.bridge.network import to_boxes, to_numpy
from crosscheck.decide.outcome import Clock
from crosscheck.decide.search import Search
from exact.lp.proved import Prover
from exact.lp.reduced import minimiser
from fastdual.layers import Affine, Max, PiecewiseLinear

BoxMethod = fastdual.Optimizer | str


def solve_lps(search: Search, boxes: str) -> None:
    """Bound each row by its LP over these boxes, and give up the regions where that fails."""
    _each_region(search, partial(_solve_lp, search, boxes))


def solve_milps(search: Search, seconds: float = math.inf, boxes: BoxMethod = "crown") -> None:
    """Find each case's sign, or its minimum if the search asks for that. `seconds` is by region."""
    with _noting_failure(search, search.open):
        require_piecewise_linear(search.goal.graph)
        _each_region(search, partial(_solve_milp, search, seconds, boxes))


def require_piecewise_linear(graph: fastdual.Graph) -> None:
    """Names the node as the user's file does, and needs no LP to be built."""
    for layer in graph.bind(torch.zeros((), device="cpu")).values():
        if not (isinstance(layer, Affine | PiecewiseLinear | Max) or layer.node.op == "relu"):
            raise fastdual.UnsupportedError(
                f"the MILP takes only piecewise-linear layers, and {layer.node.source} has the op "
                f"{layer.node.op!r}; use the optimiser or an LP"
            )


def _each_region(search: Search, solve: Callable[[Case, Tensor], None]) -> None:
    goal = search.goal
    with _noting_failure(search, search.open):
        problems = Case.of(goal.graph, goal.region, goal.rows[:1])
        for region in goal.owner[search.open].unique().tolist():
            cases = search.open & (goal.owner == region)
            if cases.any() and search.clock.left:
                with _noting_failure(search, cases):
                    solve(problems[region : region + 1], cases.nonzero()[:, 0])


@contextmanager
def _noting_failure(search: Search, cases: Tensor) -> Iterator[None]:
    """A solver's failure, an overflow or a problem that is too large leaves the bounds so far."""
    try:
        yield
    except (fastdual.UnsupportedError, exact.TooLarge, exact.SolverError) as error:
        cause = str(error).split(";")[0]
        search.note_obstacle(cases, f"The solver stopped ({cause}); try a smaller input region")


def _solve_lp(search: Search, boxes: str, problem: Case, cases: Tensor) -> None:
    require_finite(problem.bound(intermediate="interval", upper=False).intermediate)
    relaxation = relaxation_of(problem, find_boxes(problem, boxes, outward=True), 0)
    minimise, prover = minimiser(relaxation), Prover(relaxation)
    batch = search.goal.batch(cases[None])
    lower = torch.full_like(batch.rows[:, :, 0], -math.inf)
    feasible = -lower
    for index, row in enumerate(to_numpy(batch.rows[0])):
        solution = minimise(row)
        lower[0, index] = prover.lower(row, solution.multipliers)
        feasible[0, index] = solution.primal_value
        search.prove(batch.cases, batch.by_case(lower))
        search.given_up[cases] |= batch.by_case(feasible).min() <= 0


def _solve_milp(
    search: Search, seconds: float, boxes: BoxMethod, problem: Case, cases: Tensor
) -> None:
    """The case with the lowest bound goes first."""
    goal, tightest = search.goal, _tightest_boxes(search, problem, boxes)
    milp = exact.MILP(problem.network, problem.exact_regions(0), tightest)
    clock = Clock(min(seconds, search.clock.left))
    terms, offsets = goal.terms[cases], goal.offsets[cases]
    for index in search.lower[cases].argsort(stable=True).tolist():
        case = cases[index]
        if not search.open[case] or not clock.left:
            continue
        search.report()
        objective = torch.column_stack([goal.rows[terms[index]], offsets[index]]).unique(dim=0)
        optimum = milp.minimise(
            to_numpy(objective[:, :-1]),
            to_numpy(objective[:, -1]),
            time_limit=clock.left,
            sign_only=not search.minimum,
            cutoff=float(search.cutoff[case]),
        )
        # The bound also holds for every case with the same rows and no smaller offsets.
        implied = ((terms == terms[index]) & (offsets >= offsets[index])).all(1)
        search.prove(cases[implied], offsets.new_tensor(optimum.lower))
        point = offsets.new_tensor(optimum.point).view_as(problem.like)
        search.try_points(goal.batch(case.view(1, 1)), point)


def _tightest_boxes(search: Search, problem: Case, method: BoxMethod) -> dict[str, exact.Box]:
    """The method's boxes for this one region, cut down to all that earlier stages have found."""
    boxes = dict(problem.bound(intermediate=method, upper=False, outward=True).intermediate)
    for regions, found in search.boxes:
        if (own := regions == problem.first).any():
            for name in boxes.keys() & found.keys():
                boxes[name] = boxes[name].intersect(found[name].pick(own))
    require_finite(boxes)
    return to_boxes(uncrossed(boxes), 0)
