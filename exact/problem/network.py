"""What a network computes: a DAG of affine and nonlinear layers on flat float64 vectors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from exact.problem.arrays import Array, as_vector
from exact.problem.nonlinear import Function, Planar, Product

# A numpy array or a scipy sparse array; scipy has no type that covers both.
Matrix = Any
# One array for a network with one input, otherwise one per input name.
Point = Array | dict[str, Array]


@dataclass(frozen=True)
class Input:
    """A vector of `size` free coordinates."""

    size: int
    sources = ()


@dataclass(frozen=True, eq=False, init=False)
class Affine:
    """Σ terms[source] @ source + bias. Matrices are copied to CSR; no terms means a constant.

    The real layer may have weights and a bias that no float holds. Each is then within
    `relative_error` times the one given, plus `absolute_error`. Proved bounds allow for that.
    """

    terms: Mapping[str, sp.csr_array]
    bias: Array
    relative_error: float
    absolute_error: float

    def __init__(
        self,
        terms: Mapping[str, Matrix],
        bias: ArrayLike,
        *,
        relative_error: float = 0.0,
        absolute_error: float = 0.0,
    ) -> None:
        if not (relative_error >= 0 and absolute_error >= 0):
            raise ValueError("the error of an Affine's weights is negative or NaN")
        object.__setattr__(self, "relative_error", relative_error)
        object.__setattr__(self, "absolute_error", absolute_error)
        object.__setattr__(self, "terms", {s: _as_csr(matrix, s) for s, matrix in terms.items()})
        object.__setattr__(self, "bias", as_vector(bias, "the bias", finite=False))

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.terms)

    @cached_property
    def _transposes(self) -> dict[str, sp.csc_array]:
        # For one vector, making a transpose costs more than using it.
        return {source: matrix.T for source, matrix in self.terms.items()}

    @cached_property
    def absolute(self) -> "Affine":
        """|W| and |b|, which map the sizes of numbers as the layer maps their values."""
        return Affine({s: abs(matrix) for s, matrix in self.terms.items()}, np.abs(self.bias))

    def inaccuracy(self, magnitude: Array, sizes: Mapping[str, Array]) -> Array:
        """How far the real layer can be from these rounded weights, with room for rounding.

        `sizes` bounds |source|, and `magnitude` is the sum of each output's |terms|.
        """
        read = 1 + sum(sizes[source].sum() for source in self.terms) if self.absolute_error else 0
        return 2 * (self.relative_error * magnitude + self.absolute_error * read)

    def hand_back(self, dual: Matrix) -> dict[str, Matrix]:
        """dual @ W by source, for a vector or for dense or sparse rows."""
        if sp.issparse(dual):
            return {source: dual @ matrix for source, matrix in self.terms.items()}
        return {source: (matrix @ dual.T).T for source, matrix in self._transposes.items()}

    def apply(self, values: Mapping[str, Array]) -> Array:
        """The layer's value from those of its sources, each (n,) or (batch, n)."""
        return sum(((matrix @ values[s].T).T for s, matrix in self.terms.items()), self.bias)


@dataclass(frozen=True)
class Relu:
    """max(source, 0)."""

    source: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,)


Layer = Input | Affine | Relu | Planar


def _as_csr(matrix: Matrix, source: str) -> sp.csr_array:
    if not sp.issparse(matrix):
        matrix = np.asarray(matrix, dtype=np.float64)
    if matrix.ndim != 2:
        raise ValueError(f"the matrix on {source!r} has shape {matrix.shape}, expected two axes")
    copy = sp.csr_array(matrix, dtype=np.float64, copy=True)
    copy.sum_duplicates()
    copy.eliminate_zeros()
    return copy


@dataclass(frozen=True, eq=False, init=False)
class Network:
    """Named layers in topological order, and the name of the one that is the output."""

    layers: Mapping[str, Layer]
    output: str
    sizes: Mapping[str, int]

    def __init__(self, layers: Mapping[str, Layer], output: str) -> None:
        sizes: dict[str, int] = {}
        for name, layer in layers.items():
            sizes[name] = _checked_size(name, layer, sizes)
        if output not in layers:
            raise ValueError(f"the output {output!r} is not a layer")
        object.__setattr__(self, "layers", dict(layers))
        object.__setattr__(self, "output", output)
        object.__setattr__(self, "sizes", sizes)

    @classmethod
    def from_weights(cls, weights: Sequence[Matrix], biases: Sequence[ArrayLike]) -> "Network":
        """An MLP with weights of shape (out, in), named input, affine1, relu1, affine2, …"""
        if len(weights) != len(biases) or len(weights) == 0:
            raise ValueError(
                f"got {len(weights)} weights and {len(biases)} biases, expected one of each "
                "per layer and at least one layer"
            )
        layers: dict[str, Layer] = {"input": Input(_as_csr(weights[0], "input").shape[1])}
        source = "input"
        for index, (weight, bias) in enumerate(zip(weights, biases, strict=True), start=1):
            layers[f"affine{index}"] = Affine({source: weight}, bias)
            if index < len(weights):
                source = f"relu{index}"
                layers[source] = Relu(f"affine{index}")
        return cls(layers, f"affine{len(weights)}")

    @property
    def inputs(self) -> list[str]:
        return [name for name, layer in self.layers.items() if isinstance(layer, Input)]

    @property
    def affines(self) -> dict[str, Affine]:
        return {name: layer for name, layer in self.layers.items() if isinstance(layer, Affine)}

    @property
    def relus(self) -> dict[str, Relu]:
        return {name: layer for name, layer in self.layers.items() if isinstance(layer, Relu)}

    @cached_property
    def relu_sources(self) -> list[str]:
        sources = {relu.source for relu in self.relus.values()}
        return [name for name in self.layers if name in sources]

    @cached_property
    def planars(self) -> dict[str, Planar]:
        """The Functions and the Products."""
        return {name: layer for name, layer in self.layers.items() if isinstance(layer, Planar)}

    @cached_property
    def curves(self) -> dict[str, Function]:
        """The Functions that have a line of every slope."""
        functions = ((n, layer) for n, layer in self.layers.items() if isinstance(layer, Function))
        return {name: layer for name, layer in functions if layer.offsets is not None}

    @cached_property
    def limits(self) -> dict[str, float]:
        products = ((n, layer) for n, layer in self.planars.items() if isinstance(layer, Product))
        return {name: layer.limit for name, layer in products if layer.limit is not None}

    @cached_property
    def planar_sources(self) -> set[str]:
        return {source for layer in self.planars.values() for source in layer.sources}

    @property
    def relaxed_sources(self) -> list[str]:
        """The layers that need a box, in graph order."""
        sources = self.planar_sources.union(self.relu_sources)
        return [name for name in self.layers if name in sources]

    def require_relu_only(self, what: str) -> None:
        for name in self.planars:
            raise ValueError(f"{what} takes only ReLU networks, and layer {name!r} is no ReLU")

    def up_to(self, output: str) -> "Network":
        """The network that ends at `output`: that layer, its ancestors and every input."""
        needed = {output, *self.inputs}
        for name in reversed(list(self.layers)):
            if name in needed:
                needed.update(self.layers[name].sources)
        return Network({n: layer for n, layer in self.layers.items() if n in needed}, output)

    def with_lines(self, slopes: Mapping[str, Array]) -> "Network":
        """The network in which the named Functions list lines of these slopes too."""
        extended = {name: self.curves[name].with_lines(own) for name, own in slopes.items()}
        return Network({**self.layers, **extended}, self.output)

    def point(self, activations: Mapping[str, Array]) -> Point:
        """The inputs among `activations`, in the form that `forward` takes."""
        inputs = {name: activations[name] for name in self.inputs}
        return next(iter(inputs.values())) if len(inputs) == 1 else inputs

    def forward(self, x: ArrayLike | Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Every layer's value at x: shape (n,) or (batch, n), or one such array per input name."""
        given = by_input(self, x, "x")
        inputs = {name: np.asarray(given[name], dtype=np.float64) for name in self.inputs}
        for name, value in inputs.items():
            size = self.sizes[name]
            if value.ndim not in (1, 2) or value.shape[-1] != size:
                raise ValueError(
                    f"input {name!r} has shape {value.shape}, expected ({size},) or (batch, {size})"
                )
            if not np.isfinite(value).all():
                raise ValueError(f"input {name!r} is NaN or infinite")
        return walk_forward(self, inputs, lambda _, source: np.maximum(source, 0))


def _checked_size(name: str, layer: Layer, earlier: Mapping[str, int]) -> int:
    if not isinstance(layer, Layer):
        raise ValueError(f"layer {name!r} is a {type(layer).__name__}, not one of exact's layers")
    for source in layer.sources:
        if source not in earlier:
            raise ValueError(f"layer {name!r} reads {source!r}, which is not an earlier layer")
    if isinstance(layer, Relu):
        return earlier[layer.source]
    size = layer.bias.size if isinstance(layer, Affine) else layer.size
    if size < 1:
        raise ValueError(f"layer {name!r} has size {size}, expected at least 1")
    if isinstance(layer, Planar):
        layer.check(name, earlier)
    if isinstance(layer, Affine):
        for source, matrix in layer.terms.items():
            if matrix.shape != (size, earlier[source]):
                raise ValueError(
                    f"layer {name!r} has a matrix of shape {matrix.shape} on {source!r}, "
                    f"expected {(size, earlier[source])}"
                )
        numbers = [layer.bias, *(matrix.data for matrix in layer.terms.values())]
        if not all(np.isfinite(part).all() for part in numbers):
            raise ValueError(f"layer {name!r} has a NaN or infinite weight or bias")
    return size


def checked_objective(network: Network, c: ArrayLike, layer: str | None) -> tuple[Array, str]:
    """The objective c·layer. The layer is the output unless named."""
    layer = network.output if layer is None else layer
    if layer not in network.layers:
        raise ValueError(f"{layer!r} is not a layer")
    return as_vector(c, "the objective c", network.sizes[layer]), layer


def by_input(network: Network, given: Any, what: str) -> Mapping[str, Any]:
    """`given` keyed by input name. A network with one input takes the bare value too."""
    inputs = network.inputs
    if not isinstance(given, Mapping) and len(inputs) == 1:
        return {inputs[0]: given}
    if not isinstance(given, Mapping) or set(given) != set(inputs):
        raise ValueError(f"{what} must be a mapping with exactly the inputs {inputs} as keys")
    return given


def walk_forward(
    network: Network, inputs: Mapping[str, Array], relu: Callable[[str, Array], Array]
) -> dict[str, Array]:
    """Every layer's value, where `relu(name, value of its source)` stands for each Relu.

    A Function or a Product that has an entry in `inputs` takes that value.
    """
    batch = np.broadcast_shapes(*(value.shape[:-1] for value in inputs.values()))
    values: dict[str, Array] = {}
    for name, layer in network.layers.items():
        if isinstance(layer, Input) or name in inputs:
            values[name] = np.broadcast_to(inputs[name], (*batch, network.sizes[name])).copy()
        elif isinstance(layer, Planar):
            values[name] = layer.apply(values)
        elif isinstance(layer, Relu):
            values[name] = relu(name, values[layer.source])
        else:
            values[name] = layer.apply(values) if layer.terms else np.tile(layer.bias, (*batch, 1))
    return values
