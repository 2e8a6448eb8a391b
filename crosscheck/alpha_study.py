"""`study`: α policies against the LP, over a batch of regions and a range of ε."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import fastdual
from crosscheck.bridge.case import Case
from crosscheck.bridge.network import ball_of
from crosscheck.bridge.rules import is_users_code, rule_uses
from crosscheck.studies.csv_tables import write_csv
from crosscheck.studies.result import StudyResults
from crosscheck.studies.tables import alerts, as_text
from crosscheck.studies.trial import TrialRun
from fastdual.dual import Alpha, Boxes
from fastdual.importers import Model, graph_of
from fastdual.regions import Region, Regions

DEFAULT_POLICIES = ("wong-kolter", "crown", "zero", "one", "optimized")


@dataclass(frozen=True, eq=False, repr=False)
class Study(StudyResults):
    """The results of a study, which print as tables and can be written to files."""

    def to_html(self, path: str | Path, title: str = "α study") -> None:
        """Write one self-contained page, with the tables and the plots."""
        # Imported here because only pages need matplotlib.
        from crosscheck.pages.study import write_study_html

        write_study_html(Path(path), self, title)

    def to_csv(self, path: str | Path, table: str = "bounds") -> None:
        """Write one of two tidy tables: the "bounds", or the "parts" of each gap."""
        write_csv(Path(path), self, table)

    def save_figures(self, folder: str | Path, format: str = "pdf") -> list[Path]:
        """Write each of the page's plots to a file of its own, as "pdf" or "svg"."""
        from crosscheck.pages.study_plots import save_figures

        return save_figures(self, Path(folder), format)

    def __str__(self) -> str:
        return as_text(self)


def study(
    model: Model,
    region: Regions,
    C: Tensor | None = None,
    *,
    eps: float | Sequence[float] | None = None,
    policies: Mapping[str, Alpha] | Sequence[Alpha] | None = None,
    intermediate: Alpha | Boxes = "wong-kolter",
    tighter: Alpha | None = None,
) -> Study:
    """Measure each policy's lower bounds on C·model(z) against the LP, in float64.

    eps: radii that replace the Ball's own, one after the other.
    policies: a dict by name is added to the built-in policies, and a list replaces them.
    intermediate: the boxes that the policies and the LP share, as for `check`, but unaudited.
    tighter: a better way to find boxes, such as "optimized" or "lp". The LP is solved over those
        too, which tells what the boxes cost from what the relaxation itself does.

    Warns if an LP fails, a policy is above the LP, or a plane or a box turns out to be false.
    """
    if isinstance(policies, Mapping):
        rules = by_name([*((name, name) for name in DEFAULT_POLICIES), *policies.items()])
    elif policies is None or isinstance(policies, list | tuple):
        chosen = DEFAULT_POLICIES if policies is None else policies
        rules = by_name([(_name_of(rule), rule) for rule in chosen])
    else:
        raise ValueError(f"policies is {policies!r}; give a list, or a dict by name")
    result = run_study(graph_of(model, region), region, C, eps, rules, intermediate, tighter)
    for alert in alerts(result):
        warnings.warn(alert, RuntimeWarning, stacklevel=2)
    return result


@torch.no_grad()
def run_study(
    graph: fastdual.Graph,
    region: Regions,
    C: Tensor | None,
    eps: float | Sequence[float] | None,
    policies: Mapping[str, Alpha],
    intermediate: Alpha | Boxes,
    tighter: Alpha | None,
    examples: Sequence[int] | None = None,
    advance: Callable[[int], None] = lambda count: None,
) -> Study:
    """`study`, with the examples' numbers and a progress callback for the command line."""
    if eps is not None and isinstance(intermediate, Mapping):
        raise ValueError("supplied boxes hold for one region only; leave out eps, or name a policy")
    if isinstance(tighter, Mapping):
        raise ValueError("tighter takes no boxes; name a way to find them, such as 'optimized'")
    case = Case.of(graph, region, C)
    cases = [case] if eps is None else _resized(case, eps)
    numbers = examples or range(len(case))
    advance(0)
    trials = (
        TrialRun(one, numbers, policies, intermediate, tighter).run(_radius(one), advance)
        for one in cases
    )
    return Study(
        numbers,
        _name_of(intermediate),
        tuple(trials),
        assumed=tuple(intermediate) if isinstance(intermediate, Mapping) else (),
        rules=rule_uses({"intermediate": intermediate, **policies}, case.problem.layers),
        tighter=None if tighter is None else _name_of(tighter),
    )


def by_name(policies: Sequence[tuple[str, Alpha]]) -> dict[str, Alpha]:
    if not policies:
        raise ValueError("there is no policy to study; give at least one")
    named: dict[str, Alpha] = {}
    for name, rule in policies:
        if not isinstance(name, str):
            raise ValueError(f"the policy name {name!r} is no string; name each policy by one")
        if name in named or name == "LP":
            raise ValueError(f"the policy name {name!r} is taken; give each policy its own")
        named[name] = rule
    return named


def _name_of(rule: object) -> str:
    if isinstance(rule, fastdual.Rule):
        return _name_of(rule.function)
    if isinstance(rule, nn.Module):
        return type(rule).__name__  # Its own text takes several lines.
    if isinstance(rule, Mapping):
        has_policies = any(isinstance(own, str) or is_users_code(own) for own in rule.values())
        return "mixed" if has_policies else "supplied"
    return getattr(rule, "__name__", str(rule))


def _resized(case: Case, eps: float | Sequence[float]) -> list[Case]:
    radii = np.atleast_1d(np.asarray(eps, dtype=float))
    if radii.ndim != 1 or radii.size == 0:
        raise ValueError(f"eps is {eps!r}; give a list of one or more radii")
    if not any(map(ball_of, case.regions)):
        raise ValueError("eps replaces the radius of a Ball; give a Ball, or leave out eps")
    return [
        replace(case, regions=tuple(_with_radius(entry, radius) for entry in case.regions))
        for radius in radii.tolist()
    ]


def _with_radius(region: Region, eps: float) -> Region:
    if (ball := ball_of(region)) is None:
        return region
    ball = replace(ball, eps=eps)
    return replace(region, region=ball) if isinstance(region, fastdual.Constrained) else ball


def _radius(case: Case) -> float | None:
    """The radius that all the case's balls share, if there is one."""
    balls = filter(None, map(ball_of, case.regions))
    radii = {radius for ball in balls for radius in ball.radius().unique().tolist()}
    return radii.pop() if len(radii) == 1 else None
