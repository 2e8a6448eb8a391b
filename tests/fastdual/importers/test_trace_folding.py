"""What jumps is computed in the module's own dtypes, whatever the dtype of a call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdual
from tests.networks import Lambda


class Scaled(nn.Module):
    """x times a function of x and one parameter."""

    def __init__(self, factor, value, dtype=torch.float32):
        super().__init__()
        self.factor, self.w = factor, nn.Parameter(torch.tensor([value], dtype=dtype))

    def forward(self, x):
        return x * self.factor(x, self.w)


# In float64, 10 times the float32 nearest to 0.7 is 6.9999999, and to 0.1 it is 1.00000001.
JUMPS = {
    "cast": (lambda x, w: (10 * w).long(), 0.7, 7),
    "cast of a shape": (lambda x, w: (torch.as_tensor(x.shape[1]) * w).long(), 0.7, 7),
    "cast after a wider float": (lambda x, w: (10 * w).double().long(), 0.7, 7),
    "index": (lambda x, w: torch.arange(9.0)[(10 * w).long()], 0.7, 7),
    "floor": (lambda x, w: (10 * w).floor(), 0.7, 7),
    "ceiling": (lambda x, w: (10 * w).ceil(), 0.1, 1),
    "remainder": (lambda x, w: 10 * w % 7, 0.7, 0),
    "division with rounding": (lambda x, w: torch.div(10 * w, 7, rounding_mode="floor"), 0.7, 1),
    "norm of order 0": (lambda x, w: (10 * w - 7).norm(p=0), 0.7, 0),
    "vector norm of order 0": (lambda x, w: torch.linalg.vector_norm(10 * w - 7, ord=0), 0.7, 0),
    "linalg.norm of order 0": (lambda x, w: torch.linalg.norm((10 * w - 7).view(1), 0), 0.7, 0),
    "distance of order 0": (lambda x, w: torch.dist(10 * w, torch.tensor(7.0), 0), 0.7, 0),
    "cdist of order 0": (
        lambda x, w: torch.cdist(10 * w[None], torch.full((1, 1), 7.0), 0),
        0.7,
        0,
    ),
    "count": (lambda x, w: (10 * w - 7).count_nonzero(), 0.7, 0),
    "sign": (lambda x, w: (10 * w - 7).sign(), 0.7, 0),
    "threshold": (lambda x, w: F.threshold(w, 0.1, 5.0), 0.1, 5),
    "comparison": (lambda x, w: torch.where(w > 0.1, 3.0, 2.0), 0.1, 2),
    "filled like the input": (lambda x, w: torch.full_like(x, 0.1) == w, 0.1, 1),
    "exponent": (lambda x, w: (-2) ** (10 * w), 0.7, -128),
    "Python number": (lambda x, w: (w * 0 + w.item() * 10).floor(), 0.7, 7),
    "float64 just past a threshold": (lambda x, w: w > 0.5, 0.5 + 1e-12, 1),
}


@pytest.mark.parametrize("name", JUMPS)
def test_jump_is_the_modules_own_in_every_dtype(name):
    factor, value, expected = JUMPS[name]
    own = torch.float64 if "float64" in name else torch.float32
    model, x = Scaled(factor, value, own), torch.ones(2, 10)
    assert (model(x.to(own)) == expected).all()
    graph = fastdual.trace(model, x)
    for dtype in (torch.float32, torch.float64):
        assert torch.equal(graph(x.to(dtype)), expected * x.to(dtype))
        bounds = fastdual.bound(graph, fastdual.Ball(x.to(dtype), 0.0))
        assert (bounds.lower == expected).all()


def test_jump_follows_an_edit_and_what_is_continuous_stays_unrounded():
    model, x = Scaled(lambda x, w: w / 3 * (w <= 0.1), 0.5), torch.ones(1, 1, dtype=torch.float64)
    graph = fastdual.trace(model, x)
    assert graph(x).item() == 0
    model.w.data.fill_(0.1)
    assert graph(x).item() == model.w.item() / 3
    graph(x).backward()
    assert model.w.grad.item() == pytest.approx(1 / 3)


@pytest.mark.parametrize("transform", [torch.fft.ifft, torch.fft.ifft2, torch.fft.ifftn])
def test_imaginary_part_of_an_inverse_transform(transform):
    model = Lambda(lambda x: transform(x[0]).imag[None])
    x = torch.rand(1, 3, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fastdual.trace(model, x)(x), model(x))
