"""The certificate's JSON, in both versions. All but the claim is a hint."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact.proof.claim import Claim
from exact.proof.hints import KINDS, Hints, Table, least_area, parallel
from exact.proof.layers import Array, Indices, Model
from exact.proof.stored import MOST_BYTES, TooLarge, indices, load, numbers, require_at_most, stored
from exact.proof.tree import EMPTY, FORWARD, INTERVALS, MOST_NODES, MOST_STEPS, UNSPLIT, Trees

FORMAT, VERSION = "dualcheck-certificate", 2
MOST_TABLES = 1 << 10
MOST_HELD = 1 << 26  # the network's entries, which each sweep keeps for the nodes below it
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, zlib.error)


@dataclass(frozen=True, eq=False)
class Ends:
    """Passes that each bound sign·neuron from below in a node, which narrows its box."""

    node: Indices
    neuron: Indices
    sign: Indices
    hints: Hints
    most: Array | None = (
        None  # Version 1 states each bound, and its later passes rely on just that.
    )


@dataclass(frozen=True, eq=False)
class Leaves:
    """Passes that each rule out a case in a node, by a weighted sum of the case's terms."""

    node: Indices
    case: Indices
    weights: Array
    hints: Hints


@dataclass(frozen=True, eq=False)
class Certificate:
    network_sha256: str
    claim: Claim
    trees: Trees
    ends: tuple[Ends, ...]
    leaves: Leaves


def parse_certificate(text: str | bytes, model: Model) -> Certificate:
    try:
        document = load(text)
        name, version = document["format"], document["version"]
    except TooLarge as error:
        raise ValueError(f"is too large: it has {error}") from None
    except (*_DAMAGE, RecursionError):
        raise ValueError("is cut short, or is not a certificate in JSON") from None
    if name != FORMAT or version not in (1, VERSION):
        raise ValueError(f"is {name!r} version {version!r}, not {FORMAT!r} version 1 or {VERSION}")
    try:
        claim = Claim.of(document["claim"], model)
        proof = (_version_1 if version == 1 else _version_2)(document, claim, model)
        return Certificate(str(document["network_sha256"]), claim, *proof)
    except TooLarge as error:
        raise ValueError(f"is too large: it has {error}") from None
    except _DAMAGE as error:
        raise ValueError(f"is damaged, or is for another network ({error!r})") from None


def _version_2(
    document: dict[str, Any], claim: Claim, model: Model
) -> tuple[Trees, tuple[Ends, ...], Leaves]:
    trees, ends, leaves = document["trees"], document["ends"], document["leaves"]
    neuron = indices(trees["neuron"], range(EMPTY, model.neurons), None, most=MOST_NODES)
    nodes = range(len(neuron))
    regions = indices(trees["regions"], range(len(claim.lower)), None)
    sweep = indices(trees["sweep"], range(2 * FORWARD), len(nodes))
    forest = Trees(regions, neuron, numbers(trees["point"], len(nodes)), sweep)

    node = indices(ends["node"], nodes, None, most=MOST_NODES)
    neuron = indices(ends["neuron"], range(model.inputs, model.neurons), len(node))
    sign = 1 - 2 * indices(ends["upper"], range(2), len(node))
    narrowed = Ends(node, neuron, sign, _hints(ends["multipliers"], len(node), model))

    node = indices(leaves["node"], nodes, None, most=MOST_NODES)
    case = indices(leaves["case"], range(len(claim.owner)), len(node))
    weights = numbers(leaves["weights"], len(node), claim.terms.shape[1])
    if (weights < 0).any():
        raise ValueError("a weight is negative")
    hints = _hints(leaves["multipliers"], len(node), model)
    require_at_most(forest.steps(node, len(claim.owner)), MOST_STEPS, "steps through its trees")
    require_at_most(forest.nested_sweeps * model.entries, MOST_HELD, "boxes on one path")
    return forest, (narrowed,), Leaves(node, case, weights, hints)


def _hints(tables: list[dict[str, Any]], count: int, model: Model) -> Hints:
    require_at_most(len(tables), MOST_TABLES, "tables of multipliers")
    read = []
    for table in tables:
        passes = indices(table["passes"], range(count), None)
        neurons = indices(table["neurons"], range(model.neurons), None)
        values = stored(table["values"], len(passes), len(neurons), most=MOST_BYTES)
        if (
            table["kind"] not in KINDS
            or (np.diff(passes) < 1).any()
            or (np.diff(neurons) < 1).any()
        ):
            raise ValueError("a table is of no known kind, or is out of order")
        read.append(Table(table["kind"], passes, neurons, values))
    return Hints(least_area, tuple(read))


def _version_1(
    document: dict[str, Any], claim: Claim, model: Model
) -> tuple[Trees, tuple[Ends, ...], Leaves]:
    """A tree of one node. Neurons are counted within their ReLU, and the tables hold ν."""
    if len(claim.lower) != 1:
        raise ValueError("version 1 has one region")
    numbered = {relu.name: np.sort(relu.neurons) for relu in model.relus}

    def neurons_of(relu: str, listed: dict[str, Any]) -> Indices:
        return numbered[relu][indices(listed["neurons"], range(len(numbered[relu])), None)]

    def hints_of(by_relu: dict[str, Any], count: int) -> Hints:
        tables = []
        for relu in by_relu.keys() & numbered.keys():
            neurons = neurons_of(relu, by_relu[relu])
            values, order = numbers(by_relu[relu]["values"], count, len(neurons)), neurons.argsort()
            tables.append(Table("nu", np.arange(count), neurons[order], values[:, order]))
        return Hints(parallel, tuple(tables))

    ends = []
    for relu in document["boxes"].keys() & numbered.keys():
        box = document["boxes"][relu]
        neurons = neurons_of(relu, box)
        lower, upper = numbers(box["lower"], len(neurons)), numbers(box["upper"], len(neurons))
        sign, most = np.repeat([1, -1], len(neurons)), np.append(lower, -upper)
        for hints in hints_of(box["multipliers"], len(sign)), Hints(least_area):
            ends.append(Ends(0 * sign, np.tile(neurons, 2), sign, hints, most))
        if box["multipliers"]:
            ends.append(Ends(0 * sign, np.tile(neurons, 2), sign, Hints(parallel), most))
    cases, root = np.arange(len(claim.owner)), np.zeros(1, np.intp)
    hints = hints_of(document["multipliers"], len(cases))
    leaves = Leaves(0 * cases, cases, np.ones(claim.terms.shape), hints)
    return Trees(root, root + UNSPLIT, np.zeros(1), root + INTERVALS), tuple(ends), leaves
