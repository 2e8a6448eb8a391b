"""The paper's dual layer for attention, which is unsound, and the kit's verdict on it.

It picks V₁ so that V₂·Z − V₁·X is stationary at the centre of the box, and takes the value there
for h. But a zero gradient marks a maximum only for a concave function, which this is not.
"""

import torch

from crosscheck.testing import DualLayerError, assert_dual_layer
from fastdual.layers import Fused


def weights_of(x):
    """P = softmax(XXᵀ)."""
    return (x @ x.mT).softmax(-1)


def weights_jacobian(x):
    """∂P_kl/∂X_ij = P_kl (δ_ik (x_lj − Σ_p P_kp x_pj) + (δ_il − P_ki) x_kj), as [k, l, i, j]."""
    p, delta = weights_of(x), torch.eye(len(x), dtype=x.dtype)
    as_query = torch.einsum("ik,klj->klij", delta, x[None] - (p @ x)[:, None])
    as_key = torch.einsum("kli,kj->klij", delta[None] - p[:, None], x)
    return p[:, :, None, None] * (as_query + as_key)


def gradient(x, v):
    """∇ Tr(VᵀPX) = PᵀV + (S + Sᵀ)X, with S = P∘(R − rowsum(P∘R)) and R = VXᵀ."""
    p, r = weights_of(x), v @ x.mT
    s = p * (r - (p * r).sum(-1, keepdim=True))
    return p.mT @ v + (s + s.mT) @ x


class StationaryAttention(Fused):
    def forward(self, x):
        return weights_of(x) @ x

    def backward(self, v, box):
        x = box.centre
        handed = gradient(x, v)
        return (handed,), (v * self.forward(x) - handed * x).sum((-2, -1))


if __name__ == "__main__":
    try:
        assert_dual_layer(StationaryAttention, (3, 2))
    except DualLayerError as error:
        print(error)
