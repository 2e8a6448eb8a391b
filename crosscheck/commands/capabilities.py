"""The answers of `dualcheck supports`, in the standard's terms: one item on each line."""

_FIXED = {
    "--onnx-element-types": ["real"],
    "--vnnlib-versions": ["1.0", "2.0"],
    "--hidden-node-theories": ["NH", "H"],
    "--multiple-input-output-theories": ["SIO", "MIO"],
    "--multiple-network-theories": ["SNET", "MENET", "MINET", "MNET"],
    "--multiple-node-comparison-theories": ["SNC", "MNC"],
    "--arithmetic-complexity-theories": ["BND", "OUTC", "LIN"],
    # A query is multiplied out, which the standard does not count as optimised.
    "--optimised-disjunctive-reasoning": ["false"],
    "--serialise-assignments": ["false"],
}
FLAGS = ("--onnx-opset-versions", "--onnx-operators", *_FIXED)


def capability(flag: str) -> list[str]:
    if flag == "--onnx-opset-versions":
        from onnx.defs import onnx_opset_version

        from fastdual.importers.onnx import OLDEST_OPSET

        return [str(OLDEST_OPSET), str(onnx_opset_version())]
    if flag == "--onnx-operators":
        from fastdual.importers.onnx import LOOPS, LOWERINGS

        return sorted({"Constant", *LOOPS, *LOWERINGS})
    if flag not in _FIXED:
        raise ValueError(f"{flag!r} is no capability; give one of {', '.join(FLAGS)}")
    return _FIXED[flag]
