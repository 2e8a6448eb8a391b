"""The support function of a clipped ball, against a general-purpose solver."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdual

# Few distinct values, so that ties, zeros and points on the edge of the clip are common.
coordinates = st.tuples(st.sampled_from([0, 0.1, 0.5, 1]), st.sampled_from([-2, -1, 0, 0.3, 1]))


@pytest.mark.parametrize("p", [1, 2])
@given(st.lists(coordinates, min_size=1, max_size=6), st.sampled_from([0.05, 0.5, 1, 1.3, 9]))
def test_ball_meets_box(p, pairs, eps):
    x, v = np.array(pairs, dtype=float).T
    step = cp.Variable(len(x))
    limits = [cp.norm(step, p) <= eps, x + step >= 0, x + step <= 1]
    expected = cp.Problem(cp.Maximize(v @ step), limits).solve(solver="CLARABEL")
    support = fastdual.Ball(torch.tensor(x)[None], eps, p, clip=(0, 1)).support()
    for scale in (1, 1e-170, 1e170):
        dual = torch.tensor(scale * v)[None, None].requires_grad_()
        value = support(dual, lambda tensor: tensor[:, None])
        assert value.item() / scale == pytest.approx(expected, abs=1e-6)
        assert torch.autograd.grad(value, dual)[0].isfinite().all()
