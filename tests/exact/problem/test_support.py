import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exact import Ball
from exact.problem.support import maximiser, region_multipliers, support
from tests.exact import cases

# Few distinct values, so that ties, zeros and coordinates without room are common.
ROOM = st.sampled_from([0, 0.25, 0.5, 1, math.inf])
COORDINATES = st.lists(st.tuples(st.integers(-3, 3), ROOM, ROOM), min_size=1, max_size=5)


@pytest.mark.parametrize("p", [1, 2])
@given(COORDINATES, st.sampled_from([0.1, 0.5, 1, 3]))
def test_support_of_a_clipped_ball_is_attained_inside_it(p, coordinates, eps):
    direction, below, above = np.array(coordinates, dtype=float).T
    centre = np.linspace(-1, 1, direction.size)
    ball = Ball(centre, eps, p, (centre - below, centre + above))
    rows = np.stack([direction, -direction])

    points, values = maximiser(ball, rows), support(ball, rows)
    assert (np.linalg.norm(points - centre, p, axis=1) <= eps + 1e-12).all()
    assert ((ball.lower <= points) & (points <= ball.upper)).all()
    assert (rows * points).sum(axis=1) == pytest.approx(values, abs=1e-9)
    assert values[0] == pytest.approx(cases.support(ball, direction), abs=1e-9)
    xi_plus, xi_minus, w = region_multipliers(ball, direction)
    assert xi_plus - xi_minus + w == pytest.approx(direction)
