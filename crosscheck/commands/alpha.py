"""The work behind `dualcheck alpha`."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import fastdual
from crosscheck.alpha_study import DEFAULT_POLICIES, Study, by_name, run_study
from crosscheck.commands.objectives import load_objectives
from crosscheck.commands.request import QueryRequest, Request
from crosscheck.common.outputs import make_folder
from crosscheck.common.progress import progress
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.common.user_code import load_function, one_line
from crosscheck.pages.markup import require_writable
from fastdual.dual import Alpha

DEFAULT_EXAMPLES = 10


@dataclass(frozen=True)
class StudyFiles:
    """What to write besides the printed result. `figures` is a folder."""

    html: Path | None = None
    bounds_csv: Path | None = None
    parts_csv: Path | None = None
    figures: Path | None = None
    figure_format: str = "pdf"

    def require_writable(self) -> None:
        files = [path for path in (self.html, self.bounds_csv, self.parts_csv) if path is not None]
        if len({path.resolve() for path in files}) < len(files):
            raise ValueError("two outputs would go to one file; give each a file of its own")
        if self.figures is not None:
            make_folder(self.figures)
        for path in files:
            require_writable(path)

    def write(self, result: Study, title: str) -> None:
        if self.bounds_csv is not None:
            result.to_csv(self.bounds_csv, "bounds")
        if self.parts_csv is not None:
            result.to_csv(self.parts_csv, "parts")
        if self.html is not None:
            result.to_html(self.html, title)
        if self.figures is not None:
            result.save_figures(self.figures, self.figure_format)


def run_alpha(
    request: Request | QueryRequest,
    eps_values: list[float] | None,
    policies: list[str],
    intermediate: str,
    files: StudyFiles,
    as_json: bool,
    tighter: str | None = None,
) -> None:
    """Print the study. If a policy is unsound, raise ArithmeticError after all is written."""
    files.require_writable()
    # What a user's rule prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        rules = load_policies(policies)
        subject = load_objectives(request, DEFAULT_EXAMPLES)
        problem = subject.graph, subject.region, subject.c
        total = len(subject.indices) * (len(eps_values) if eps_values else 1)
        with progress("Studying", total, subject.notes) as advance:
            result = run_study(
                *problem, eps_values, rules, intermediate, tighter, subject.indices, advance
            )
    title = subject.what + (f", {request.ball_words()}" if isinstance(request, Request) else "")
    show(result.to_json() if as_json else f"{title}\n\n{result}")
    note(OVER_THE_REALS)
    files.write(result, title)
    if result.unsound:
        raise ArithmeticError(
            f"UNSOUND, above the LP or over a false claim: {', '.join(result.unsound)}"
        )


def load_policies(specs: list[str]) -> dict[str, Alpha]:
    """From built-in names, `module:name` and `file.py:name`. If none is built in, all those run."""
    built_in = [spec for spec in specs if spec in DEFAULT_POLICIES] or DEFAULT_POLICIES
    own = [spec for spec in dict.fromkeys(specs) if spec not in DEFAULT_POLICIES]
    taken = [*DEFAULT_POLICIES, "LP", *(spec.rpartition(":")[2] for spec in own)]
    rules: list[tuple[str, Alpha]] = [(name, name) for name in dict.fromkeys(built_in)]
    for spec in own:
        function = spec.rpartition(":")[2]
        rules.append((function if taken.count(function) == 1 else spec, _load_rule(spec)))
    return by_name(rules)


def _load_rule(spec: str) -> Alpha:
    also = fastdual.Rule, Mapping
    return _explaining(load_function(spec, "policy", DEFAULT_POLICIES, "lower, upper", also))


def _explaining(policy: Any) -> Any:
    """The same policy, with any failure of the user's code turned into a message of one line."""
    if isinstance(policy, Mapping):
        return {layer: _explaining(own) for layer, own in policy.items()}
    if isinstance(policy, fastdual.Rule):
        return fastdual.Rule(_guarded(policy.function, "take a site, and return slopes"))
    if callable(policy):
        duty = "take the tensors (lower, upper) and return a tensor of their shape"
        return _guarded(policy, f"{duty}, or be wrapped in fastdual.Rule")
    return policy


def _guarded(function: Callable[..., Any], duty: str) -> Callable[..., Any]:
    def called(*arguments: Any) -> Any:
        try:
            result = function(*arguments)
            for part in result if isinstance(result, tuple) else [result]:
                if part is not None:
                    torch.as_tensor(part)  # This refuses what holds no numbers.
        except Exception as error:
            raise ValueError(f"it failed ({one_line(error)}); it must {duty}") from error
        return result

    return called
