"""Small ready-made Transformer classifiers, as plain modules: one with attention, two with DFTs.

They take embeddings of shape (batch, tokens, width), and return logits. Their common options:

depth: the number of blocks. Each mixes the tokens and then applies an MLP, both residually.
hidden: the width of the MLPs; twice `width` unless given.
activation: "relu", "leaky_relu", "gelu", "silu" or "tanh".
norm: "layer" (LayerNorm), "centre" (only its mean subtraction, which is affine) or "none".
norm_first: normalise the input of each branch, not the sum after it.
pooling: the head reads the "mean" of the tokens, all of them ("flatten"), or the "first" alone.
    Except with "flatten", a sequence may be shorter than `tokens`.
"""

from fastdual.models.classifiers import FourierEncoderDecoder, FourierTransformer, Transformer
from fastdual.models.parts import PatchEmbedding

__all__ = ["FourierEncoderDecoder", "FourierTransformer", "PatchEmbedding", "Transformer"]
