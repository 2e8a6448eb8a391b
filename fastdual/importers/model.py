"""The graph of whatever a caller gives as the model."""

from torch import nn

from fastdual.graph.dag import Graph
from fastdual.importers.torch.run import interleave
from fastdual.importers.torch.tracing import trace
from fastdual.regions.shapes import Regions, anchor, as_regions, held_inputs

Model = nn.Module | Graph


def graph_of(model: Model, region: Regions) -> Graph:
    """The model's graph, after checking that the region fits it."""
    anchors = tuple(anchor(entry) for entry in as_regions(region))
    if not isinstance(model, Model):
        raise ValueError(
            f"the model is a {type(model).__name__}; give an nn.Module, or a graph from load_onnx"
        )
    if len({(x.dtype, x.device) for x in anchors}) > 1:
        raise ValueError("the inputs differ in dtype or device; convert them to the same")
    held = held_inputs(region)
    if isinstance(model, nn.Module):
        model = trace(model, interleave(anchors, held))
    elif held:
        raise ValueError(
            f"input {min(held)} has dtype {held[min(held)].dtype}, but a graph takes only "
            "floating-point inputs; give the module itself, or leave that input out"
        )
    model.check_inputs(*anchors)
    return model
