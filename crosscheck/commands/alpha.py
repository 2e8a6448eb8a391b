"""The work behind `dualcheck alpha`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from torch import Tensor

from crosscheck.alpha_study import DEFAULT_POLICIES, by_name, run_study
from crosscheck.commands.objectives import load_objectives
from crosscheck.commands.request import QueryRequest, Request
from crosscheck.common.progress import progress
from crosscheck.common.terminal import OVER_THE_REALS, note, show
from crosscheck.common.user_code import load_function, one_line
from crosscheck.pages.markup import require_writable
from fastdual.dual import Alpha

DEFAULT_EXAMPLES = 10


def run_alpha(
    request: Request | QueryRequest,
    eps_values: list[float] | None,
    policies: list[str],
    intermediate: str,
    html: Path | None,
    as_json: bool,
) -> None:
    """Print the study. If a policy is unsound, raise ArithmeticError after all is written."""
    if html is not None:
        require_writable(html)
    # What a user's rule prints must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        rules = load_policies(policies)
        subject = load_objectives(request, DEFAULT_EXAMPLES)
        problem = subject.graph, subject.region, subject.c
        total = len(subject.indices) * (len(eps_values) if eps_values else 1)
        with progress("Studying", total, subject.notes) as advance:
            result = run_study(*problem, eps_values, rules, intermediate, subject.indices, advance)
    title = subject.what + (f", {request.ball_words()}" if isinstance(request, Request) else "")
    show(result.to_json() if as_json else f"{title}\n\n{result}")
    note(OVER_THE_REALS)
    if html is not None:
        result.to_html(html, title)
    if result.unsound:
        raise ArithmeticError(f"UNSOUND, above the LP: {', '.join(result.unsound)}")


def load_policies(specs: list[str]) -> dict[str, Alpha]:
    """Built-in names, `module:function` and `file.py:function`. Without the first, the defaults."""
    built_in = [spec for spec in specs if spec in DEFAULT_POLICIES] or DEFAULT_POLICIES
    own = [spec for spec in dict.fromkeys(specs) if spec not in DEFAULT_POLICIES]
    taken = [*DEFAULT_POLICIES, "LP", *(spec.rpartition(":")[2] for spec in own)]
    rules: list[tuple[str, Alpha]] = [(name, name) for name in dict.fromkeys(built_in)]
    for spec in own:
        function = spec.rpartition(":")[2]
        rules.append((function if taken.count(function) == 1 else spec, _load_rule(spec)))
    return by_name(rules)


def _load_rule(spec: str) -> Callable[[Tensor, Tensor], Tensor]:
    function = load_function(spec, "policy", DEFAULT_POLICIES, "lower, upper")

    def rule(lower: Tensor, upper: Tensor) -> Tensor:
        try:
            alpha = function(lower, upper)
            return lower.new_tensor(alpha) if not isinstance(alpha, Tensor) else alpha
        except Exception as error:
            raise ValueError(
                f"it failed ({one_line(error)}); it must take the tensors (lower, upper) "
                "and return a tensor of their shape"
            ) from error

    return rule
