"""The ops of the domain ai.onnx.ml, in which skl2onnx writes scalers and linear models."""

import math
from collections.abc import Sequence

import torch

from fastdual.graph.constants import Constant, derive, literal
from fastdual.graph.errors import UnsupportedError
from fastdual.importers.lower import Value, lowering
from fastdual.importers.lower.nonlinear import softmax
from fastdual.importers.onnx.call import Call, Lowering

DOMAIN = "ai.onnx.ml"
# These give a label and then the scores. Only the scores are lowered.
CLASSIFIERS = (f"{DOMAIN}.LinearClassifier", f"{DOMAIN}.SVMClassifier")


def _floats(call: Call, name: str, default: Sequence[float] = ()) -> Constant:
    values = call.attributes.get(name) or default
    if not values:
        raise ValueError(f"it has no {name}")
    return literal(torch.tensor(values, dtype=torch.float64))


def _rows(call: Call) -> Value:
    """The operand as (examples, features)."""
    if len(call.x.shape) > 2:
        raise UnsupportedError("this op on more than two axes")
    return lowering.reshape(call.x, (-1, call.x.shape[-1]))


def _scaler(call: Call) -> Value:
    centred = lowering.subtract(call.x, _floats(call, "offset"))
    return lowering.multiply(centred, _floats(call, "scale"))


def _imputer(call: Call) -> Value:
    """A region holds no NaN, so nothing is replaced."""
    replaced = call.attributes.get("replaced_value_float", 0.0)
    if not math.isnan(replaced):
        raise UnsupportedError(f"the jump of an imputer that replaces {replaced:g}, and not NaN")
    return call.x


def _normaliser(call: Call) -> Value:
    x, norm = _rows(call), call.attributes.get("norm", "MAX")
    if norm == "L2":
        squares = lowering.sum_over(lowering.multiply(x, x), [-1], keepdim=True)
        y = lowering.multiply(x, lowering.elementwise("rsqrt", squares))
    elif norm != "L1":
        raise UnsupportedError(f"the norm {norm}, which runtimes compute differently")
    elif x.node.op == "softmax" and x.node.shape[-1] == x.shape[-1]:
        y = x
    else:
        y = lowering.divide(x, lowering.sum_over(lowering.elementwise("abs", x), [-1], True))
    return lowering.reshape(y, call.x.shape)


def _columns(call: Call) -> Value:
    index = call.constant(1).example.flatten()
    if (index < 0).any():
        raise ValueError("an index is negative")
    return lowering.rearrange(call.x, lambda z: torch.atleast_2d(z[..., index]))


def _linear(call: Call) -> Value:
    x = _rows(call)
    weight = lowering.reshape(_floats(call, "coefficients"), (-1, x.shape[-1]))
    return lowering.linear(x, weight, _floats(call, "intercepts", [0.0] * weight.shape[0]))


def _linear_classifier(call: Call) -> Value:
    scores, transform = _linear(call), call.attributes.get("post_transform", "NONE")
    if scores.shape[-1] == 1:
        raise UnsupportedError("a single row of coefficients, which runtimes read differently")
    if transform == "SOFTMAX":
        return softmax(scores, -1)
    if transform == "LOGISTIC":
        return lowering.elementwise("sigmoid", scores)
    return _untransformed(call, scores)


def _untransformed(call: Call, scores: Value) -> Value:
    if (transform := call.attributes.get("post_transform", "NONE")) != "NONE":
        raise UnsupportedError(f"post_transform={transform}")
    return scores


def _svm(call: Call) -> Value:
    """Σ coefficient·⟨support vector, x⟩ + ρ, which is one linear function of x."""
    if (kernel := call.attributes.get("kernel_type", "LINEAR")) != "LINEAR":
        raise UnsupportedError(f"the kernel {kernel}")
    if call.attributes.get("one_class") or call.attributes.get("prob_a"):
        raise UnsupportedError("a one-class SVM, or one with probability=True")
    x, rho = _rows(call), _floats(call, "rho")
    if rho.shape != (1,):
        raise UnsupportedError("a vote among pairs of classes (LinearSVC takes none)")
    vectors = lowering.reshape(_floats(call, "support_vectors"), (-1, x.shape[-1]))
    weight = derive(lambda a, v: a[None] @ v, _floats(call, "coefficients"), vectors)
    return _untransformed(call, lowering.linear(x, weight, rho))


def _svm_classifier(call: Call) -> Value:
    """The scores are (−s, s), although s > 0 means the first class."""
    return lowering.multiply(_svm(call), literal(torch.tensor([-1.0, 1.0])))


_BY_TYPE: dict[str, Lowering] = {
    "ArrayFeatureExtractor": _columns,
    "Imputer": _imputer,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": lambda call: _untransformed(call, _linear(call)),
    "Normalizer": _normaliser,
    "Scaler": _scaler,
    "SVMClassifier": _svm_classifier,
    "SVMRegressor": _svm,
}
ML_LOWERINGS = {f"{DOMAIN}.{kind}": lower for kind, lower in _BY_TYPE.items()}
