"""The record of a search becomes a certificate, and no change to that proves a false claim."""

import base64
import copy
import json
import math
import zlib
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import exact
import fastdual
from crosscheck.bridge.checker_graph import graph_of, matched
from crosscheck.commands.tree_certificate import certificate_of
from exact.proof import Model, NotProved, parse_certificate, read_onnx, recheck
from exact.proof.checker import leaf_bounds
from exact.proof.tree import EMPTY, FORK, UNSPLIT
from fastdual.branch import Multipliers, Refinement
from tests.exact.cases import mlp
from tests.exact.proof.networks import model_of, written_out
from tests.exact.proof.test_proof import GRAPHS, IMAGE, places
from tests.fastdual.branch.test_minimise import refining_at_once
from tests.onnx_models import make_model, save, weights
from tests.sweep import SWEEP

ROOM = 0.1  # by which each case is ruled out
LOWER, UPPER = np.array([[-1.0, -1, -1], [0.5, -2, 0]]), np.array([[1.0, 1, 1], [2, 0, 1]])
ROWS = np.array([[1.0, 0], [0, 1], [-1, 0.5]])
TERMS = np.array([[0, 0], [1, 2]])  # The second case is a conjunction.


class Search(NamedTuple):
    model: Model
    claim: dict
    network: object
    trees: tuple
    text: str


@pytest.fixture(scope="module", params=["neurons", "region", "refined"])
def search(request, tmp_path_factory):
    """Two boxes with two cases each, whose least values are ROOM by the MILP."""
    folder, rng = tmp_path_factory.mktemp("trees"), np.random.default_rng(3)
    shapes = (5, 3), (5, 5), (4, 5), (2, 4)
    layers = [(rng.normal(size=shape), 0.3 * rng.normal(size=shape[0])) for shape in shapes]
    model, network, offsets = model_of(folder, layers), mlp(*layers), np.zeros((2, 2, 2))
    for region, box in enumerate(map(exact.Box, LOWER, UPPER)):
        milp = exact.MILP(network, box, exact.interval_boxes(network, box))
        for case, terms in enumerate(TERMS):
            offsets[region, case] = ROOM - milp.minimise(ROWS[terms], np.zeros(2)).upper
    graph, box = fastdual.load_onnx(folder / "model.onnx"), map(torch.tensor, (LOWER, UPPER))
    split = "region" if request.param == "region" else "neurons"
    with refining_at_once(4) if request.param == "refined" else nullcontext():
        found = fastdual.minimise(
            graph, fastdual.Box(*box), torch.tensor(ROWS[TERMS]).expand(2, -1, -1, -1),
            offsets=torch.tensor(offsets), split=split, decide=True, record=True, seconds=None,
        )  # fmt: skip
    cases = {
        "region": [0, 0, 1, 1],
        "rows": np.tile(TERMS, (2, 1)),
        "offsets": offsets.reshape(4, 2),
    }
    claim = {"regions": {"lower": LOWER, "upper": UPPER}, "rows": ROWS, "cases": cases}
    parts = model, claim, matched(graph, model), found.trees
    # With no time for another search, only these trees can make the proof.
    return Search(*parts, certificate_of(*parts, seconds=0))


def bounds_of(model, document):
    with suppress(NotProved, ValueError):
        return recheck(model, parse_certificate(json.dumps(document), model))


def test_the_trees_prove_what_one_bound_does_not(search):
    certificate = parse_certificate(search.text, search.model)
    bounds = recheck(search.model, certificate)
    assert ((bounds > 0) & (bounds <= ROOM)).all()
    assert len(certificate.leaves.node) + (certificate.trees.neuron == EMPTY).sum() > 12
    with pytest.raises(NotProved, match="need a longer search"):
        certificate_of(search.model, search.claim, search.network, (), seconds=0)


def test_a_case_without_a_tree_is_searched_for_on_the_checkers_own_layers(search):
    text = certificate_of(search.model, search.claim, None, (), seconds=math.inf)
    assert (recheck(search.model, parse_certificate(text, search.model)) <= ROOM).all()


def test_leaves_that_fail_get_new_multipliers(search):
    def spoilt(leaves):
        neurons, alpha, beta = vars(leaves.multipliers).values()
        graph = search.network.graph
        relus = [name for name, node in graph.nodes.items() if node.op == "relu"]
        neurons = {**neurons, **{name: np.arange(graph.nodes[name].size) for name in relus}}
        alpha = {name: np.full((len(leaves.node), len(neurons[name])), 0.5) for name in relus}
        return replace(leaves, multipliers=Multipliers(neurons, alpha, beta))

    trees = [replace(tree, leaves=tuple(map(spoilt, tree.leaves))) for tree in search.trees]
    text = certificate_of(search.model, search.claim, search.network, trees, seconds=0)
    assert bounds_of(search.model, json.loads(text)) is not None


@pytest.mark.parametrize("search", ["refined"], indirect=True)
def test_a_refined_end_that_fails_is_done_without(search):
    def spoilt(record):
        return replace(record, least=record.least + 9) if isinstance(record, Refinement) else record

    trees = [replace(tree, ends=tuple(map(spoilt, tree.ends))) for tree in search.trees]
    text = certificate_of(search.model, search.claim, search.network, trees, seconds=math.inf)
    assert EMPTY not in parse_certificate(text, search.model).trees.neuron
    assert bounds_of(search.model, json.loads(text)) is not None


def without_leaves(document, dropped):
    leaves = document["leaves"]
    kept = [k for k in range(len(leaves["node"])) if k not in dropped]
    for key in "node", "case", "weights":
        leaves[key] = [leaves[key][k] for k in kept]
    for table in leaves["multipliers"]:
        lines = [
            pair for pair in zip(table["passes"], table["values"], strict=True) if pair[0] in kept
        ]
        table["passes"], table["values"] = [kept.index(k) for k, _ in lines], [v for _, v in lines]
    leaves["multipliers"] = [table for table in leaves["multipliers"] if table["passes"]]


def failing_leaves(model, document):
    with suppress(NotProved, ValueError):
        found = leaf_bounds(model, parse_certificate(json.dumps(document), model))
        return {int(k) for part, least, _, _ in found for k in part[~(least > 0)]}
    return set()


def pick(items, number):
    return items[number % len(items)]


def a_split(document, number):
    splits = [node for node, neuron in enumerate(document["trees"]["neuron"]) if neuron >= 0]
    return pick(splits or [0], number)


def drop_a_leaf(document, number, amount):
    without_leaves(document, {number % len(document["leaves"]["node"])})


def flip_a_split(document, number, amount):
    """What was at one child is now at the other."""
    trees, nodes = document["trees"], document["leaves"]["node"]
    before = trees["neuron"][: a_split(document, number)]
    earlier = sum(neuron not in (UNSPLIT, EMPTY) for neuron in before)
    first = len(trees["regions"]) + 2 * earlier
    nodes[:] = [{first: first + 1, first + 1: first}.get(node, node) for node in nodes]


def move_a_split(document, number, amount):
    document["trees"]["point"][a_split(document, number)] += amount


def split_another_neuron(document, number, amount):
    document["trees"]["neuron"][a_split(document, number)] = number % 17


def fork_a_split(document, number, amount):
    document["trees"]["neuron"][a_split(document, number)] = FORK


def call_a_leaf_empty(document, number, amount):
    document["trees"]["neuron"][pick(document["leaves"]["node"], number)] = EMPTY
    drop_a_leaf(document, number, amount)


def move_an_end(document, number, amount):
    """To another node, or to the other side of its box."""
    if nodes := document["ends"]["node"]:
        nodes[number % len(nodes)] = pick(nodes, number + int(amount > 0))
        document["ends"]["upper"][number % len(nodes)] ^= amount < 1


def sweep_otherwise(document, number, amount):
    sweep = document["trees"]["sweep"]
    sweep[number % len(sweep)] = number % 16


def give_a_root_the_other_region(document, number, amount):
    regions = document["trees"]["regions"]
    regions[number % len(regions)] ^= 1


def copy_a_leaf(document, number, amount):
    """To the same node or another, for the same case or another."""
    leaves = document["leaves"]
    for key in "node", "case", "weights":
        leaves[key].append(copy.copy(pick(leaves[key], number + (key == "case") * (amount > 1))))
    leaves["node"][-1] = max(leaves["node"][-1] - (amount < 0), 0)


def change_a_multiplier(document, number, amount):
    tables = document["leaves"]["multipliers"] + document["ends"]["multipliers"]
    numbers = list(places([document["leaves"]["weights"], *(table["values"] for table in tables)]))
    container, key = pick(numbers, number)
    container[key] += amount


def scale_all_multipliers(document, number, amount):
    tables = document["leaves"]["multipliers"] + document["ends"]["multipliers"]
    for container, key in places([table["values"] for table in tables] if number % 2 else []):
        container[key] *= amount
    for container, key in places([] if number % 2 else document["leaves"]["weights"]):
        container[key] *= amount


FORGERIES = [
    drop_a_leaf, flip_a_split, move_a_split, split_another_neuron, fork_a_split, sweep_otherwise,
    give_a_root_the_other_region, copy_a_leaf, change_a_multiplier, scale_all_multipliers,
    call_a_leaf_empty, move_an_end,
]  # fmt: skip
AMOUNTS = st.one_of(st.floats(-2, 2), st.sampled_from([1e-9, 1e30, -1e30, 1e300, math.nan]))
EDITS = st.tuples(st.sampled_from(FORGERIES), st.integers(0, 9999), AMOUNTS)
# The last three make the case's claim false.
SHIFTS = st.sampled_from([5, 0.3, 0, -ROOM - 1e-9, -ROOM - 1e-3, -0.3])


def test_no_forgery_gets_a_false_claim_accepted(search):
    original, outcomes = json.dumps(written_out(search.text)), []

    @settings(max_examples=3000 if SWEEP else 60)
    @given(st.lists(EDITS, max_size=3), st.integers(0, 3), SHIFTS, st.booleans())
    def forge(edits, case, shift, hides_failures):
        document = json.loads(original)
        offsets = document["claim"]["cases"]["offsets"]
        offsets[case] = [offset + shift for offset in offsets[case]]
        for forgery, number, amount in edits:
            forgery(document, number, amount)
        if hides_failures:
            without_leaves(document, failing_leaves(search.model, document))
        bounds = bounds_of(search.model, document)
        outcomes.append(bounds is not None)
        if bounds is not None:
            assert ((bounds > 0) & (bounds <= ROOM + shift * (np.arange(4) == case))).all()

    forge()
    assert 0.05 < np.mean(outcomes) < 0.7


def test_every_leaf_is_needed_to_cover_its_region(search):
    original = written_out(search.text)
    for leaf in range(len(original["leaves"]["node"]))[:: 1 if SWEEP else 7]:
        without_leaves(document := copy.deepcopy(original), {leaf})
        with pytest.raises(NotProved, match="do not cover"):
            recheck(search.model, parse_certificate(json.dumps(document), search.model))


@pytest.mark.parametrize("search", ["refined"], indirect=True)
def test_a_node_is_empty_only_if_its_boxes_cross(search):
    original = written_out(search.text)
    assert EMPTY in original["trees"]["neuron"]
    for leaf in range(len(original["leaves"]["node"])):
        call_a_leaf_empty(document := copy.deepcopy(original), leaf, 0)
        with pytest.raises(NotProved, match=r"is not proved empty|do not cover"):
            recheck(search.model, parse_certificate(json.dumps(document), search.model))
    original["ends"] = {"node": [], "neuron": [], "upper": [], "multipliers": []}
    with pytest.raises(NotProved, match="is not proved empty"):
        recheck(search.model, parse_certificate(json.dumps(original), search.model))


def deflated(content, shape, kind="int32"):
    return {
        "type": kind,
        "shape": shape,
        "deflated": base64.b64encode(zlib.compress(content)).decode(),
    }


def chain(levels):
    neurons = [0, *[0, UNSPLIT] * levels, UNSPLIT, UNSPLIT]
    return {
        "regions": [0],
        "neuron": neurons,
        "point": [0] * len(neurons),
        "sweep": [0] * len(neurons),
    }


TABLE = {"kind": "beta", "passes": [0], "neurons": [3], "values": [[1]]}
BOMB = deflated(bytes(1 << 22), [8])


@pytest.mark.parametrize("search", ["neurons"], indirect=True)
@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("trees", {"neuron": BOMB}, "does not have its stated size"),
        ("trees", {"neuron": BOMB | {"shape": [1 << 40]}}, "too large.*bytes in its arrays"),
        ("trees", {"neuron": BOMB | {"shape": [1 << 25]}}, "too large.*16,777,216 entries"),
        ("trees", {"neuron": BOMB | {"shape": [-1]}}, "not a certificate"),
        ("trees", {"neuron": BOMB | {"type": "object"}}, "not a certificate"),
        ("trees", {"neuron": BOMB | {"deflated": "AAAA"}}, "damaged"),
        ("trees", {"neuron": deflated(bytes(8), [3])}, "does not have its stated size"),
        ("trees", chain(50_001), "too large.*50,000 levels"),
        ("trees", chain(0) | {"neuron": [0, 0, UNSPLIT]}, "whole trees"),
        ("trees", chain(0) | {"neuron": [UNSPLIT, 0, UNSPLIT]}, "whole trees"),
        ("trees", chain(0) | {"neuron": [17, UNSPLIT, UNSPLIT]}, "out of range"),
        ("trees", chain(0) | {"neuron": [0.5, UNSPLIT, UNSPLIT]}, "out of range"),
        ("trees", chain(0) | {"regions": [2]}, "out of range"),
        ("trees", chain(0) | {"point": [math.nan, 0, 0]}, "finite"),
        ("ends", {"node": [0], "neuron": [0], "upper": [0], "multipliers": []}, "out of range"),
        ("leaves", {"node": [-1], "case": [0], "weights": [[1, 0]]}, "out of range"),
        ("leaves", {"node": [0], "case": [4], "weights": [[1, 0]]}, "out of range"),
        ("leaves", {"node": [0], "case": [0], "weights": [[1, -1]]}, "weight is negative"),
        ("leaves", {"multipliers": [TABLE] * 1025}, "too large.*tables"),
        ("leaves", {"multipliers": [TABLE | {"kind": "gamma"}]}, "no known kind"),
        ("leaves", {"multipliers": [TABLE | {"values": [[1, 2]]}]}, "shape"),
        ("leaves", {"multipliers": [TABLE | {"values": deflated(b"\0\x7e", [1, 1], "float16")}]}, "finite"),  # noqa: E501
    ],
)  # fmt: skip
def test_a_file_that_is_too_large_or_malformed_is_refused(search, part, change, message):
    document = json.loads(search.text)
    document[part] |= change
    with pytest.raises(ValueError, match=message):
        parse_certificate(json.dumps(document), search.model)


@pytest.mark.parametrize(
    ("sweep", "cases", "message"), [(0, 20_000, "steps through"), (1, 1, "boxes on one path")]
)
def test_a_small_file_that_would_take_hours_or_gigabytes_is_refused(
    sweep, cases, message, tmp_path
):
    """Each case is carried up a whole chain, or each level of it keeps all its boxes."""
    model, trees = (
        model_of(tmp_path, [(np.ones((9000, 1)), np.zeros(9000)), (np.ones((1, 9000)), [1])]),
        chain(9000),
    )
    trees["sweep"] = [sweep] * len(trees["sweep"])
    rows = {"rows": [[1]] * cases, "offsets": [0] * cases}
    leaves = {"node": [len(trees["sweep"]) - 1] * cases, "case": [*range(cases)]}
    document = {
        "format": "dualcheck-certificate",
        "version": 2,
        "network_sha256": model.sha256,
        "claim": {"region": {"lower": [0], "upper": [1]}, **rows},
        "trees": trees,
        "ends": {"node": [], "neuron": [], "upper": [], "multipliers": []},
        "leaves": leaves | {"weights": rows["rows"], "multipliers": []},
    }
    with pytest.raises(ValueError, match=f"too large.*{message}"):
        parse_certificate(json.dumps(document), model)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_graph_of_the_checkers_layers_has_their_values(name, tmp_path):
    path = save(tmp_path, make_model(IMAGE, *GRAPHS[name]))
    model, x = read_onnx(path), torch.tensor(weights(*IMAGE)).double()
    graph = graph_of(model).graph
    expected = fastdual.load_onnx(path)(x)
    torch.testing.assert_close(graph(x.flatten(1)), expected.flatten(1))
