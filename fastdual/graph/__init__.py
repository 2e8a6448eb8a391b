"""What a network computes, and the few things that every other folder needs."""

from fastdual.graph.constants import Constant, Evaluator, literal
from fastdual.graph.dag import Graph, Output
from fastdual.graph.interval import Interval, enclosing
from fastdual.graph.logits import class_scores, logits_of
from fastdual.graph.node import INPUT, Node, layer_type
from fastdual.graph.precision import full_precision
from fastdual.graph.tensors import Shape, one_hot

__all__ = [
    "INPUT",
    "Constant",
    "Evaluator",
    "Graph",
    "Interval",
    "Node",
    "Output",
    "Shape",
    "class_scores",
    "enclosing",
    "full_precision",
    "layer_type",
    "literal",
    "logits_of",
    "one_hot",
]
