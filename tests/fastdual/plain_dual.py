"""The dual of a graph written the slow, obvious way: dense Jacobians, every row, no screen."""

import torch

SLOPES = {
    "wong-kolter": lambda l, u: u / (u - l),
    "crown": lambda l, u: (u > -l).double(),
    "zero": lambda l, u: torch.zeros_like(l),
    "one": lambda l, u: torch.ones_like(l),
}


def plain_boxes(graph, lower, upper, policy):
    """Flat (lower, upper) of each ReLU's input and of the output, for one example in a box."""
    layers, boxes = graph.bind(lower), {}
    lower, upper = lower.flatten(), upper.flatten()

    def minimum(target, c):
        duals, total = {target: -c}, 0
        for name, node in reversed(graph.nodes.items()):
            if name not in duals:
                continue
            v = duals[name]
            if node.op == "input":
                total = total - v.relu() @ upper + (-v).relu() @ lower
                continue
            if node.op == "relu":
                l, u = boxes[node.inputs[0]]
                unstable = (l < 0) & (u > 0)
                s = torch.where(unstable, u / (u - l), (u > 0).double())
                alpha = torch.where(unstable, SLOPES[policy](l, u), s)
                handed = [s * v.relu() - alpha * (-v).relu()]
                total = total + v.relu() @ (unstable * l * s)
            else:
                zeros = tuple(lower.new_zeros(1, *shape) for shape in node.input_shapes)
                jacobians = torch.autograd.functional.jacobian(
                    layers[name].forward, zeros, vectorize=True
                )
                handed = [v @ jacobian.reshape(node.size, -1) for jacobian in jacobians]
                total = total - v @ layers[name].forward(*zeros).flatten()
            for source, dual in zip(node.inputs, handed, strict=True):
                duals[source] = duals.get(source, 0) + dual
        return total

    read = {node.inputs[0] for node in graph.nodes.values() if node.op == "relu"}
    for name, node in graph.nodes.items():
        if name in read or name == graph.output:
            identity = torch.eye(node.size, dtype=lower.dtype)
            low, high = minimum(name, torch.cat([identity, -identity])).detach().chunk(2)
            boxes[name] = low, -high
    return boxes
