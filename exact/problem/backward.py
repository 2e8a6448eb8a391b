"""The one backward walk, which multipliers, closed forms and the reduced LP all use."""

from collections.abc import Callable, Mapping

import scipy.sparse as sp

from exact.problem.network import Affine, Matrix, Network
from exact.problem.nonlinear import Planar


def walk_back(
    network: Network,
    seeds: Mapping[str, Matrix],
    relu: Callable[[str, Matrix], Matrix],
    planar: Callable[[str, Matrix], Mapping[str, Matrix]],
) -> dict[str, Matrix]:
    """The dual at each layer that the seeds reach: its seed plus what its consumers hand back.

    An Affine hands back v @ W, a Relu `relu(name, v̂)`, and any other layer `planar(name, v̂)`, by
    source. Seeds are vectors, or dense or sparse matrices with one row per objective.
    """
    duals = dict(seeds)
    for name, layer in reversed(list(network.layers.items())):
        if name not in duals:
            continue
        dual = duals[name]
        handed: Mapping[str, Matrix]
        if isinstance(layer, Affine):
            handed = layer.hand_back(dual)
        elif isinstance(layer, Planar):
            handed = planar(name, dual)
        else:
            handed = {source: relu(name, dual) for source in layer.sources}
        for source, back in handed.items():
            # Past a fifth of fill, dense rows multiply faster than sparse ones.
            if sp.issparse(back) and back.nnz > 0.2 * back.shape[0] * back.shape[1]:
                back = back.toarray()
            duals[source] = duals[source] + back if source in duals else back
    return duals
