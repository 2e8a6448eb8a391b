"""The ONNX ops that no layer could cover, each with the reason and a remedy."""

from fastdual.importers.onnx.ops_ml import DOMAIN

_TREES = (
    "trees are constant between jumps, so they have no slopes for a dual bound to follow; "
    "fit an MLP or a linear model instead, or use a verifier for trees"
)
_INDICES = (
    "it gives integers that depend on the input, and a graph holds only real numbers; "
    "export the scores before it as an output, and choose that with outputs=... or --output"
)
_CATEGORIES = (
    "it reads its input as categories, which have no neighbourhood; "
    "encode them beforehand, and export the rest of the pipeline"
)
REFUSALS = {
    **{f"{DOMAIN}.TreeEnsemble{kind}": _TREES for kind in ("", "Classifier", "Regressor")},
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "Unique"), _INDICES),
    **{f"{DOMAIN}.{kind}": _CATEGORIES for kind in ("OneHotEncoder", "LabelEncoder")},
}
