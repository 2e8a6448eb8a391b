"""The checker accepts what the writer writes, and no false claim, however the file was changed."""

# ruff: noqa: E501

import json
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exact
from exact.proof import parse_certificate, read_onnx
from exact.proof_writer import packed, write_certificate
from tests.exact.cases import mlp
from tests.exact.proof.networks import enclosed, model_of, proved, written_out
from tests.onnx_models import ints, make_model, op, save, weights


def claim_of(lower, upper, row, offset):
    return {"region": {"lower": lower, "upper": upper}, "rows": [row], "offsets": [offset]}


def bare(model, claim):
    head = {"format": "dualcheck-certificate", "version": 1, "network_sha256": model.sha256}
    return {**head, "claim": claim, "boxes": {}, "multipliers": {}}


IMAGE = [1, 4, 6, 5]
GRAPHS = {
    "conv": [op("Conv", "x", weights(6, 2, 3, 2), weights(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2])],
    "pool": [op("AveragePool", "x", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 0, 1])],
    "pool with its padding": [op("AveragePool", "x", kernel_shape=[2, 2], pads=[1, 1, 0, 0], count_include_pad=1)],
    "pad and pool": [op("Pad", "x", ints(0, 0, 1, 0, 0, 0, 0, 2), out="a"), op("AveragePool", "a", kernel_shape=[2, 2])],
    "global pool": [op("GlobalAveragePool", "x", out="a"), op("Squeeze", "a", ints(2, 3))],
    "mean": [op("ReduceMean", "x", axes=[-1, 1])],
    "batch norm": [op("BatchNormalization", "x", weights(4), weights(4) + 1, -weights(4), abs(weights(4)), epsilon=0.3)],
    "arithmetic": [op("Sub", weights(6, 1), "x", out="a"), op("Div", "a", weights(5), out="b"), op("Mul", weights(4, 1, 1), "b", out="c"), op("Neg", "c")],
    "branches": [op("Relu", "x", out="a"), op("Add", "a", "x", out="b"), op("Concat", "b", weights(1, 4, 2, 5), "a", axis=2)],
    "moves": [op("Transpose", "x", perm=[0, 3, 1, 2], out="a"), op("Gather", "a", ints(-1, 0, 0), axis=1, out="b"), op("Reshape", "b", ints(0, -1, 6), out="c"), op("MatMul", "c", weights(6, 2))],
    "sparse": [op("Reshape", "x", ints(1, 1, 120), out="a"), op("MatMul", "a", weights(120, 9) * (np.arange(120)[:, None] % 50 < np.arange(9) % 2))],
    "gemm": [op("Flatten", "x", axis=2, out="a"), op("Gemm", "a", weights(3, 4), weights(3), transA=1, transB=1, alpha=0.3, beta=-2.0)],
    "weight on the left": [op("Reshape", "x", ints(12, 10), out="a"), op("MatMul", weights(3, 12), "a")],
    "max-pool": [op("MaxPool", "x", kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 2, 0], dilations=[1, 2])],
    "max-pool of zeros": [op("Pad", "x", ints(0, 0, 1, 0, 0, 0, 0, 2), out="a"), op("Sub", "a", weights(1), out="b"), op("Pad", "b", ints(0, 0, 0, 1, 0, 0, 1, 0), out="c"), op("MaxPool", "c", kernel_shape=[2, 2], pads=[1, 1, 1, 1])],
    "transposed conv": [op("ConvTranspose", "x", weights(4, 3, 3, 2), weights(6), group=2, strides=[2, 3], pads=[1, 0, 2, 1], dilations=[1, 2], output_padding=[1, 0])],
    "plain transposed conv": [op("ConvTranspose", "x", weights(4, 2, 3, 3))],
    "slices": [op("Slice", "x", ints(1, -2, -9), ints(2**62, -(2**62), -20), ints(1, -1, 2), ints(2, -1, -1), out="a"), op("Relu", "a")],
    "two ReLUs of one layer": [op("Conv", "x", weights(4, 4, 1, 1), out="a"), op("Relu", "a", out="b"), op("Transpose", "a", perm=[0, 1, 3, 2], out="c"), op("Relu", "c", out="d"), op("MatMul", "b", weights(5, 6), out="e"), op("MatMul", "e", weights(6), out="f"), op("MatMul", "d", weights(6), out="g"), op("Concat", "f", "g", axis=2)],
    "computed constants": [op("Relu", weights(1, 4, 6, 5), out="a"), op("Conv", weights(1, 4, 6, 5), weights(4, 4, 3, 3), pads=[1] * 4, out="b"), op("Add", "a", "b", out="c"), op("Sub", "c", "x")],
    "computed shape": [op("Shape", "x", out="s"), op("Gather", "s", np.array(0), out="n"), op("Unsqueeze", "n", ints(0), out="u"), op("Concat", "u", ints(-1), axis=0, out="t"), op("Reshape", "x", "t")],
}  # fmt: skip


@pytest.mark.parametrize("name", GRAPHS)
def test_the_reader_agrees_with_onnxruntime_forward_and_backward(name, tmp_path):
    path, x = save(tmp_path, make_model(IMAGE, *GRAPHS[name])), weights(*IMAGE)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    model, point = read_onnx(path), x.ravel().astype(float)
    boxes, backward = enclosed(model, point, point, np.eye(y.size))
    for values in (*boxes[-1], backward):
        assert values.ravel() == pytest.approx(y.ravel(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (op("Sigmoid", "x"), "Sigmoid node 'y'"),
        (op("combine", "x"), "combine node"),
        (op("Mul", "x", "x"), "not a stored constant"),
        (op("Div", "x", 0 * weights(5)), "NaN or beyond"),
        (op("AveragePool", "x", kernel_shape=[2, 2], ceil_mode=1), "ceil_mode"),
        (op("Conv", "x", weights(1, 4, 2, 2), auto_pad="SAME_UPPER"), "auto_pad"),
        (op("Pad", "x", ints(*[1] * 8), mode="edge"), "padding with anything but 0"),
        (op("Squeeze", "x", ints()), "an empty list of axes"),
        (op("Cast", weights(1), to=7), "Cast node"),
        (op("Div", ints(7), ints(2)), "a division of constants"),
        (op("Relu", "x", slope=0.1), "slope"),
    ],
)
def test_what_the_reader_does_not_know_is_refused_by_name(node, message, tmp_path):
    with pytest.raises(ValueError, match=f"do not cover.*{message}"):
        read_onnx(save(tmp_path, make_model(IMAGE, node)))


def test_bounds_hold_in_exact_arithmetic_where_plain_floats_do_not(tmp_path):
    rng, unsafe = np.random.default_rng(0), 0
    weight = rng.normal(size=(40, 30)) * 10.0 ** rng.integers(-8, 8, size=30)
    x, bias = rng.normal(size=30), rng.normal(size=40)
    model = model_of(tmp_path, [(weight, bias)])
    boxes, backward = enclosed(model, x, x, np.eye(40))
    for row, b, (l,), (u,), least in zip(weight, bias, *boxes[-1], backward, strict=True):
        truth = Fraction(b) + sum(Fraction(w) * Fraction(z) for w, z in zip(row, x, strict=True))
        assert max(l, least) <= truth <= u
        unsafe += float(row @ x + b) > truth
    assert unsafe > 5


def test_rounding_never_makes_a_false_claim_true(tmp_path):
    # (x + 2⁵³) − 2⁵³ is 0.75 over the reals, and 0 in float64.
    absorbing = model_of(tmp_path, [([[1]], [2.0**53]), ([[1]], [-(2.0**53)])])
    assert proved(absorbing, bare(absorbing, claim_of([0.75], [0.75], [-1], 0.5))) is None
    identity = model_of(tmp_path, [([[1]], [0])])
    # The float 0.03 is below the decimal, at which 0.03 − x is 0.
    ball = {"centre": [0], "eps": 0.03, "clip": None}
    claim = parse_certificate(
        json.dumps(bare(identity, claim_of(0, 0, [-1], 1) | {"region": ball})), identity
    ).claim
    assert claim.upper[0, 0] >= Fraction("0.03") > 0.03
    huge = model_of(tmp_path, [([[1e99]], [0]), ([[1e99]], [0]), ([[1e99]], [0]), ([[-1e99]], [1])])
    assert proved(huge, bare(huge, claim_of([-1], [1], [1], 0))) is None


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    """A claim that only an LP for every box proves, and the certificate."""
    folder, rng = tmp_path_factory.mktemp("tight"), np.random.default_rng(5)
    shapes = (5, 2), (5, 5), (4, 5), (1, 4)
    layers = [(rng.normal(size=shape), 0.3 * rng.normal(size=shape[0])) for shape in shapes]
    network, box = mlp(*layers), exact.Box([-1, -1], [1, 1])
    lp = exact.ReducedLP(exact.Relaxation(network, box, exact.lp_boxes(network, box)))
    offset, model = -lp.minimise([1]).value, model_of(folder, layers)
    assert write_certificate(model, claim_of([-1, -1], [1, 1], [1], offset - 1e-6)) is None
    text = write_certificate(model, claim_of([-1, -1], [1, 1], [1], offset + 1e-6))
    return folder, layers, model, json.dumps(written_out(text))


def test_the_writer_reaches_the_lp_and_every_part_of_its_file_is_needed(tight):
    _, _, model, text = tight
    assert proved(model, json.loads(text)) == pytest.approx(1e-6, rel=0.1)
    for key, value in ("network_sha256", "0"), ("version", 1), ("version", 3):
        assert proved(model, json.loads(text) | {key: value}) is None
    for part in "ends", "leaves":
        document = json.loads(text)
        document[part]["multipliers"] = []
        assert proved(model, document) is None


def test_boxes_that_would_prove_a_false_claim_are_not_believed(tmp_path):
    model = model_of(tmp_path, [([[1]], [0]), ([[-1]], [0.5])])  # 0.5 − r(x)
    box = {"neurons": [0], "lower": [-1.001], "upper": [0.25], "multipliers": {}}
    assert proved(model, bare(model, claim_of([-1], [0.2], [1], 0)) | {"boxes": {"r0": box}})
    assert proved(model, bare(model, claim_of([-1], [1], [1], 0)) | {"boxes": {"r0": box}}) is None


def test_a_case_counts_only_in_a_tree_of_its_own_region(tmp_path):
    model = model_of(tmp_path, [([[1]], [0])])

    def with_case_in(region):
        """x ≤ 0 cannot hold in the box that the one tree is for, and it can in the other."""
        claim = {
            "regions": {"lower": [[1], [-1]], "upper": [[2], [2]]},
            "rows": [[1]],
            "cases": {"region": [region], "rows": [[0]], "offsets": [[0]]},
        }
        return bare(model, claim) | {
            "version": 2,
            "trees": {"regions": [0], "neuron": [-1], "point": [0], "sweep": [1]},
            "ends": {"node": [], "neuron": [], "upper": [], "multipliers": []},
            "leaves": {"node": [0], "case": [0], "weights": [[3]], "multipliers": []},
        }

    assert proved(model, with_case_in(0)) == pytest.approx(1)
    assert proved(model, with_case_in(1)) is None


def places(tree):
    """(container, key) of every number."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(value, dict | list):
            yield from places(value)
        elif not isinstance(value, str):
            yield tree, key


CHANGES = st.one_of(
    st.floats(-2, 2).map(lambda step: lambda value: value + step),
    st.floats(-1e-7, 1e-7).map(lambda step: lambda value: value + step),
    st.sampled_from([0, -1, 0.5, 1e30, math.inf, math.nan]).map(lambda k: lambda value: k * value),
)
EDITS = st.tuples(
    st.sampled_from(["claim", "ends", "leaves", "weights"]), st.integers(0, 999), CHANGES
)


def test_no_tampering_gets_a_false_claim_accepted(tight):
    folder, layers, _, text = tight
    outcomes = []

    @settings(max_examples=200)
    @given(st.lists(EDITS, min_size=1, max_size=4), st.sampled_from([0, 0, 0.3, -0.3]))
    def tamper(edits, room):
        document = json.loads(text)
        document["claim"]["offsets"][0] += room
        document["weights"] = [[part.tolist() for part in layer] for layer in layers]
        for part, position, change in edits:
            numbers = list(places(document[part]))
            container, key = numbers[position % len(numbers)]
            container[key] = change(container[key])
        changed = document.pop("weights")
        if not all(abs(container[key]) < 1e9 for container, key in places(changed)):
            return
        # A forger would mend the hash too.
        model = model_of(folder, changed)
        bound = proved(model, document | {"network_sha256": model.sha256})
        outcomes.append(bound is not None)
        if bound is not None:
            claim, network = document["claim"], mlp(*changed)
            box = exact.Box(**claim["region"])
            milp = exact.MILP(network, box, exact.interval_boxes(network, box))
            assert 0 < bound <= milp.minimise(claim["rows"], claim["offsets"]).upper

    tamper()
    assert 15 < sum(outcomes) < len(outcomes) - 60


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: "[" * 100_000,
        lambda text: text.replace('"claim":', '"claim": {}, "claim":'),
        lambda text: text.replace('"rows": [[1]]', '"rows": []'),
        lambda text: text.replace('"rows":', '"label": 0, "rows":'),
        lambda text: text.replace('"lower": [-1, -1]', '"lower": [2, -1]'),
        lambda text: text.replace('"lower": [-1, -1]', '"lower": ["-1", -1]'),
        lambda text: text.replace('"neurons": [2', '"neurons": [-1'),
    ],
)
def test_a_damaged_file_is_refused(tight, damage):
    _, _, model, text = tight
    with pytest.raises(ValueError, match=r"cut short|damaged"):
        parse_certificate(damage(text), model)


def test_memory_does_not_grow_with_the_square_of_a_file(tmp_path):
    model, count = model_of(tmp_path, [([[1]], [0])]), 10_000
    many_rows = claim_of([1], [2], [1], 0) | {"rows": [[1]] * count, "offsets": [0] * count}
    long_text = claim_of(["x" * count, *[0] * count], [2], [1], 0)
    tracemalloc.start()
    bounds = [proved(model, bare(model, claim)) for claim in (many_rows, long_text)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bounds == [pytest.approx(1), None]
    assert peak < 200e6


def test_version_1_without_a_region_is_refused(tmp_path):
    model, none = model_of(tmp_path, [([[1]], [0])]), packed(np.zeros((0, 1)))
    cases = {"region": [], "rows": none, "offsets": none}
    claim = {"regions": {"lower": none, "upper": none}, "rows": [[1]], "cases": cases}
    with pytest.raises(ValueError, match="one region"):
        parse_certificate(json.dumps(bare(model, claim)), model)


def test_a_file_with_one_flipped_bit_is_read_or_refused_with_the_cause(tmp_path):
    model = make_model(
        [1, 2],
        op("Pad", "x", ints(0, 1, 0, 0), out="p"),
        op("Constant", out="c", value=onnx.numpy_helper.from_array(weights(3, 1))),
        op("Gemm", "p", "c", out="z", alpha=0.5),
        op("Relu", "z"),
    )
    content, path, refusals = model.SerializeToString(), tmp_path / "flipped.onnx", []
    for bit in range(8 * len(content)):
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            read_onnx(path)
        except ValueError as error:
            refusals.append(str(error))
    assert all("flipped.onnx" in message for message in refusals)
    for cause in "the tensor 'w0' is damaged", "padding 2 entries to", "the Relt node":
        assert any(cause in message for message in refusals), cause
