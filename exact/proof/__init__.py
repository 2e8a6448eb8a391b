"""The certificate checker: all that a proof rests on. It imports only numpy and onnx."""

from exact.proof.certificate import Claim, parse_certificate
from exact.proof.checker import NotProved, recheck
from exact.proof.layers import Model
from exact.proof.reader import read_onnx

__all__ = ["Claim", "Model", "NotProved", "parse_certificate", "read_onnx", "recheck"]
