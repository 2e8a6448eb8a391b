"""Reads the labels of a classifier's classes, from the branch that turns its scores into one."""

from typing import Any

import onnx

from fastdual.importers.onnx.call import attribute_values

_LABEL_LISTS = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")


def class_labels(graph: onnx.GraphProto) -> tuple[int | str, ...]:
    """For each score, the label that the file gives when it is the largest. () if it gives none."""
    makers = {name: node for node in graph.node for name in node.output}
    tensors = {tensor.name: tensor for tensor in graph.initializer}

    def maker(name: str) -> onnx.NodeProto:
        node = makers.get(name, onnx.NodeProto())
        passes = node.op_type in ("Cast", "Identity", "Reshape") and node.input
        return maker(node.input[0]) if passes else node

    ends = [maker(value.name) for value in graph.output]
    # The label's own branch comes before a ZipMap, which only names the scores.
    for node in sorted(ends, key=lambda end: end.op_type == "ZipMap"):
        if node.op_type == "ArrayFeatureExtractor" and len(node.input) == 2:
            table, position = node.input
            if table in tensors and maker(position).op_type == "ArgMax":
                return _plain(onnx.numpy_helper.to_array(tensors[table]).ravel().tolist())
        attributes = attribute_values(a for a in node.attribute if a.name in _LABEL_LISTS)
        if labels := next(filter(None, attributes.values()), None):
            # A binary SVM gives its second label where its first score is the larger.
            return _plain(labels[::-1] if node.op_type == "SVMClassifier" else labels)
    return ()


def _plain(labels: list[Any]) -> tuple[int | str, ...]:
    return tuple(x.decode() if isinstance(x, bytes) else x for x in labels)
