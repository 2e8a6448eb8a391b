"""Says whether a layer is unsound, by trying the definition on many boxes and many points.

It shares no code with the test kit. Its layers come from importing torch models, so their shapes
and options are not the kit's either. Each value of f is computed before any code is mutated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdual
from fastdual import Interval
from fastdual.layers import Affine, Entrywise, Layer

BATCHES, BOXES, POINTS, UNIT_ROWS = 4, 240, 128, 6
AFFINE_BOXES = 8
TOLERANCE = 1e-8  # of the size of a claim's terms, in float64


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _models() -> Iterator[tuple[nn.Module, tuple[int, ...]]]:
    for module in nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.2):
        yield nn.Sequential(module), (4,)
    yield nn.Sequential(nn.Linear(5, 3), nn.ReLU6()), (5,)
    yield nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)), (2, 4)
    yield nn.Sequential(nn.Softmax(-1)), (4,)
    yield nn.Sequential(nn.MaxPool1d(4)), (1, 8)
    yield nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 2, 2, stride=2)), (2, 4, 4)
    yield nn.Sequential(nn.Conv2d(2, 2, 4, stride=2, padding=1)), (2, 6, 6)
    yield nn.Sequential(nn.Conv2d(16, 2, 3, stride=2, padding=1)), (16, 3, 9)
    yield nn.Sequential(nn.Conv1d(2, 2, 3, padding=2, dilation=2)), (2, 6)
    yield nn.Sequential(nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1)), (2, 3, 2)
    stack = torch.randn(2, 3, 2)
    for function, shape in [
        (lambda x: x.abs().exp().square().sqrt().rsqrt().reciprocal(), (4,)),
        (lambda x: torch.cat([x[:, 1:] * x[:, :-1], x + x.flip(1)], 1), (4,)),
        (lambda x: (x @ stack).sum(2) * torch.tensor([2.0, -0.7]) + 1, (2, 2, 3)),
        (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (3, 2)),
        (lambda x: torch.fft.fft2(x).real + torch.fft.fft(x, norm="ortho").imag, (4, 6)),
    ]:
        yield Function(function), shape


def imported_layers() -> list[Layer]:
    """The layers of those models in float64, without repeats."""
    torch.manual_seed(0)
    found = {}
    for model, shape in _models():
        x = torch.ones(2, *shape)
        for layer in fastdual.trace(model.eval(), x).bind(x.double()).values():
            node = layer.node
            found[node.op, node.input_shapes, str(node.options), *node.weights] = layer
    return list(found.values())


def _boxes(count: int, shape: tuple[int, ...]) -> Interval:
    """From 0.01 to 30 in size. Some are positive, some very thin, and some end at whole numbers."""

    def some(share: float, *shape: int) -> Tensor:
        return torch.rand(shape) < share

    one_each = (count, *[1] * len(shape))
    scale = 10 ** (3.5 * torch.rand(one_each).sqrt() - 2)
    ends = (scale * (2 * torch.rand(2, count, *shape) - 1)).double()
    thin = ends[0] + 10 ** (-8 * torch.rand(count, *shape).double())
    ends[1] = thin.where(some(0.25, *one_each), ends[1])
    ends = ends.round().where(some(0.15, *ends.shape), ends)
    ends = ends.abs().where(some(0.3, *one_each), ends)
    return Interval(ends.amin(0), ends.amax(0))


def _points(box: Interval) -> Tensor:
    """(boxes, points, *shape): half on the diagonal, a quarter at corners, a quarter anywhere."""
    shares = torch.rand(len(box.lower), POINTS, *box.lower.shape[1:], dtype=torch.float64)
    diagonal = torch.linspace(0, 1, POINTS // 2, dtype=torch.float64)
    shares[:, : POINTS // 2] = diagonal.reshape(-1, *[1] * (shares.dim() - 2))
    shares[:, -POINTS // 4 :].round_()
    lower, upper = box.lower[:, None], box.upper[:, None]
    return (lower + shares * (upper - lower)).clamp(lower, upper)


@dataclass(frozen=True)
class Batch:
    boxes: list[Interval]
    points: list[Tensor]
    y: Tensor  # (boxes, points, outputs)
    counts: Tensor  # (boxes, points): where f is defined, and in the range that the layer assumes
    v: Tensor  # (boxes, rows, *shape)


class DenseSearch:
    """Made from a layer as it is, and asked again after its code has changed."""

    @torch.no_grad()
    def __init__(self, layer: Layer) -> None:
        self.layer, self.affine = layer, isinstance(layer, Affine)
        torch.manual_seed(0)
        counts = [AFFINE_BOXES] if self.affine else [BOXES] * BATCHES
        self.batches = [self._batch(count) for count in counts]

    def _batch(self, count: int) -> Batch:
        layer, node = self.layer, self.layer.node
        boxes = [_boxes(count, shape) for shape in node.input_shapes]
        points = [_points(box) for box in boxes]
        y = layer.forward(*(z.flatten(0, 1) for z in points)).reshape(count, POINTS, -1)
        counts = (y.isfinite() & (y.abs() <= node.options.get("limit", torch.inf))).all(2)
        units = F.one_hot(torch.rand(count, node.size).argsort(1)[:, :UNIT_ROWS], node.size)
        v = torch.cat([units, -units, torch.randn(count, 2, node.size)], 1).double()
        return Batch(
            boxes, points, y.where(counts[..., None], 0.0), counts, v.unflatten(2, node.shape)
        )

    @torch.no_grad()
    def false_claim(self) -> str | None:
        """The name of the first claim that a point refutes. A claim that is not finite is true."""
        layer = type(self.layer)(
            self.layer.node, self.layer.weights
        )  # it may cache what it derives
        torch.manual_seed(0)
        for batch in self.batches:
            claims = _affine_claims if self.affine else _nonlinear_claims
            for name, excess, size in claims(layer, batch):
                refuted = excess.isfinite() & (excess > TOLERANCE * (1 + size))
                if (refuted & batch.counts[..., None]).any():
                    return name
        return None


# A claim's name, by how much it fails, and the size of its terms: (boxes, points, any number).
Claims = Iterator[tuple[str, Tensor, Tensor]]


def _holds_f(name: str, lower: Tensor, upper: Tensor, batch: Batch) -> Claims:
    size = batch.y.abs().amax((1, 2), keepdim=True)
    yield name, lower.flatten(1)[:, None] - batch.y, size
    yield name, batch.y - upper.flatten(1)[:, None], size


def _gain(batch: Batch, handed: list[Tensor]) -> tuple[Tensor, Tensor]:
    """v̂·f(z) − v·z for each point and row, and the size of its terms."""
    v = batch.v.flatten(2).mT
    gain, size = batch.y @ v, batch.y.abs().amax(1, keepdim=True) @ v.abs()
    for w, z, box in zip(handed, batch.points, batch.boxes, strict=True):
        gain = gain - z.flatten(2) @ w.flatten(2).mT
        size = size + box.size.flatten(1)[:, None] @ w.flatten(2).mT.abs()
    return gain, size


def _affine_claims(layer: Affine, batch: Batch) -> Claims:
    v = batch.v
    offset = (v * layer.bias(v)).flatten(2).sum(2)[:, None]
    handed = [w.unflatten(0, v.shape[:2]) for w in layer.transpose(v.flatten(0, 1))]
    gain, size = _gain(batch, handed)
    yield "transpose", (gain - offset).abs(), size
    rows = [row.flatten(1) for row in layer.rows(torch.arange(layer.node.size), v)]
    y = sum(z.flatten(2) @ row.T for z, row in zip(batch.points, rows, strict=True))
    yield "rows", (y + layer.bias(v).flatten() - batch.y).abs(), size.amax(2, keepdim=True)
    # An output is greatest at the corner that its row's signs pick, which sampling would miss.
    reach = sum(b.radius.flatten(1) @ row.abs().T for b, row in zip(batch.boxes, rows, strict=True))
    centre = layer.forward(*(box.centre for box in batch.boxes)).flatten(1)
    size = (centre.abs() + reach).amax(1)[:, None, None]
    magnitude = layer.magnitude(*(box.radius for box in batch.boxes)).flatten(1)
    yield "magnitude", (reach - magnitude)[:, None], size
    if (ends := layer.ends(*batch.boxes)) is not None:
        yield "ends", (ends.lower.flatten(1) - (centre - reach))[:, None], size
        yield "ends", (centre + reach - ends.upper.flatten(1))[:, None], size


def _nonlinear_claims(layer: Layer, batch: Batch) -> Claims:
    yield from _holds_f("image", *layer.image(*batch.boxes), batch)
    family = layer.over(*(box.per_row() for box in batch.boxes))
    shares = torch.rand(len(batch.v), 1, *layer.alpha_shape(batch.v), dtype=torch.float64)
    chosen = map(family.choose, ("crown", "wong-kolter", 0.0, 0.25, 0.5, 0.75, 1.0))
    for alpha in (*chosen, shares, shares**30):
        handed, h = family.relax(alpha).backward(batch.v)
        gain, size = _gain(batch, list(handed))
        yield "dual inequality", gain - h[:, None], size
    if isinstance(layer, Entrywise):
        (box,), (z,) = batch.boxes, batch.points
        slope = torch.randn_like(box.lower) * 10 ** (2 * torch.rand_like(box.lower) - 1)
        line = (slope[:, None] * z).flatten(2)
        size = (batch.y.abs() + line.abs()).amax((1, 2), keepdim=True)
        least, most = (end.flatten(1)[:, None] for end in layer.offsets_of(slope, *box))
        yield "free slopes", least - (batch.y - line), size
        yield "free slopes", batch.y - line - most, size
