"""Leave out the channels that a ReLU switches off everywhere. Robust networks have many."""

from dataclasses import replace

import torch
from torch import Tensor

from fastdual.boxes.centred import CentredNetwork
from fastdual.boxes.relaxations import CentredLines
from fastdual.layers import Entrywise
from fastdual.layers.convolution import Conv


def without_dead_channels(network: CentredNetwork, target: str) -> CentredNetwork:
    """A narrower network that gives the same rows for `target`, and serves for nothing else."""
    if network.planes:
        return network
    nodes, layers, lines = dict(network.graph.nodes), dict(network.layers), dict(network.lines)
    passed, narrowed = network.graph.ancestors(target), False
    for name in passed[1:]:
        readers = [reader for reader in network.graph.consumers[name] if reader in passed]
        if not _lies_between_convolutions(network, name, readers):
            continue
        own, (source,) = lines[name], nodes[name].inputs
        live = _live_channels(own)
        if not 0 < len(live) < nodes[name].shape[0]:
            continue
        shape, narrowed = (len(live), *nodes[name].shape[1:]), True
        skew = None if own.skew is None else own.skew[:, live]
        lines[name] = CentredLines(own.slope[:, live], skew, own.gap[:, live])
        nodes[name] = replace(nodes[name], shape=shape, input_shapes=(shape,))
        nodes[source] = replace(nodes[source], shape=shape)
        layers[source] = Conv(nodes[source], {"weight": layers[source].weights["weight"][live]})
        for j in readers:
            nodes[j] = replace(nodes[j], input_shapes=(shape,))
            layers[j] = Conv(nodes[j], {"weight": layers[j].weights["weight"][:, live]})
    if not narrowed:
        return network
    narrow = replace(network, graph=replace(network.graph, nodes=nodes), layers=layers, lines=lines)
    narrow.middle = network.middle
    return narrow


def _lies_between_convolutions(network: CentredNetwork, name: str, readers: list[str]) -> bool:
    bend = network.layers.get(name)
    if not (isinstance(bend, Entrywise) and bend.bends_only_at_zero and name in network.lines):
        return False
    node = network.graph.nodes[name]
    neighbours = (network.layers.get(j) for j in (*node.inputs, *readers))
    return network.graph.consumers[node.inputs[0]] == [name] and all(
        type(layer) is Conv
        and layer.node.options["groups"] == 1
        and layer.rank + 1 == len(node.shape)
        for layer in neighbours
    )


def _live_channels(lines: CentredLines) -> Tensor:
    """Those with a slope or a gap anywhere, or with a NaN."""
    parts = (part for part in (lines.slope, lines.skew, lines.gap) if part is not None)
    sizes = torch.stack([part.detach().abs().flatten(2).sum((0, 2)) for part in parts])
    return (sizes.sum(0) != 0).nonzero()[:, 0]
