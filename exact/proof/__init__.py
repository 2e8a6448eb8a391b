"""The certificate checker: all that a proof rests on. It imports only numpy and onnx."""

from exact.proof.certificate import parse_certificate
from exact.proof.checker import recheck
from exact.proof.claim import Claim
from exact.proof.domains import NotProved
from exact.proof.layers import Model
from exact.proof.reader import read_onnx

__all__ = ["Claim", "Model", "NotProved", "parse_certificate", "read_onnx", "recheck"]
