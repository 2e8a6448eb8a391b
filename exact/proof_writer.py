"""Finds the boxes and multipliers of a certificate. Nothing here has to be trusted.

It tries fixed slopes, then an LP for each objective, and then an LP for each box too.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp

from exact.lp.substitution import unit_rows
from exact.problem.arrays import Array
from exact.problem.errors import SolverError, TooLarge
from exact.problem.network import Affine, Input, Layer, Network
from exact.problem.network import Relu as LpRelu
from exact.problem.regions import Box
from exact.problem.relaxation import Relaxation
from exact.proof import Claim, Model, NotProved, parse_certificate, recheck
from exact.proof.certificate import FORMAT, VERSION, BoxClaim, Multipliers
from exact.proof.checker import Proof, Rule, given, least_area, parallel
from exact.proof.layers import ZERO, Leaf, Relu, Term

# Boxes are widened by this share, so that they recheck where sums are added in another order.
MARGIN = 1e-10


def write_certificate(model: Model, claim: dict[str, Any]) -> str | None:
    """JSON that has passed `recheck`, or None if the LP cannot prove the claim."""
    stated = Claim.of(claim, model)
    with suppress(NotProved, SolverError, TooLarge), np.errstate(all="ignore"):
        for lp_boxes in (False, True):
            writer = _Writer(model, stated, lp_boxes)
            multipliers = writer.objectives()
            if multipliers is None:
                continue
            document = {
                "format": FORMAT,
                "version": VERSION,
                "network_sha256": model.sha256,
                "claim": claim,
                "boxes": writer.boxes,
                "multipliers": _listed(multipliers),
            }
            text = json.dumps(document, allow_nan=False, default=np.ndarray.tolist) + "\n"
            recheck(model, parse_certificate(text, model))
            return text
    return None


class _Writer:
    def __init__(self, model: Model, claim: Claim, lp_boxes: bool) -> None:
        self.claim, self.proof = claim, Proof(model, claim.lower, claim.upper)
        self.boxes: dict[str, dict[str, Any]] = {}
        self.unstable: dict[str, np.ndarray] = {}
        for layer in model.layers[1:]:
            if isinstance(layer, Relu):
                self._tighten(layer.name, lp_boxes)
            self.proof.extend()

    def _tighten(self, name: str, by_lp: bool) -> None:
        proof = self.proof
        neurons = self._unstable_now()
        if neurons.size:
            sides = proof.sides(neurons, {}, np.full(2 * neurons.size, np.inf))
            multipliers: Multipliers = {}
            if by_lp and self.unstable:
                rows = unit_rows(neurons, proof.sizes[-1].size).toarray()
                multipliers = self._by_lp(np.concatenate([rows, -rows]))
                found = proof.sides(neurons, multipliers, np.full(sides.size, -np.finfo(float).max))
                sides = np.maximum(sides, found)
            lower, negated = np.split(sides - MARGIN * np.tile(proof.sizes[-1][neurons], 2), 2)
            box = BoxClaim(neurons, lower, -negated, multipliers)
            proof.narrow(box)
            self.boxes[name] = {**vars(box), "multipliers": _listed(multipliers)}
        neurons = self._unstable_now()
        if neurons.size:
            self.unstable[name] = neurons

    def _unstable_now(self) -> np.ndarray:
        lower, upper = self.proof.boxes[-1]
        return np.flatnonzero((lower < 0) & (upper > 0))

    def objectives(self) -> Multipliers | None:
        """For each row, the first multipliers that prove it."""
        claim, count = self.claim, len(self.claim.rows)
        best = {name: (own, np.zeros((count, own.size))) for name, own in self.unstable.items()}
        left = np.arange(count)
        for rule in (least_area, parallel, None):
            rows = claim.rows[left]
            found = self._by_rule(rows, rule) if rule else self._by_lp(rows)
            for name, (_, values) in found.items():
                best[name][1][left] = values
            bounds = self.proof.least(rows, claim.offsets[left], given(best, left))
            left = left[~(bounds > 0)]
            if not left.size:
                return best
        return None

    def _by_rule(self, rows: Array, rule: Rule) -> Multipliers:
        found: Multipliers = {}

        def recording(name: str, g: Array, l: Array, u: Array) -> Array:
            nu = rule(name, g, l, u)
            if name in self.unstable:
                found[name] = self.unstable[name], nu[:, self.unstable[name]]
            return nu

        self.proof.least(rows, np.zeros(len(rows)), recording)
        return found

    def _by_lp(self, rows: Array) -> Multipliers:
        # Imported here because fixed slopes need no solver.
        from exact.lp.reduced import ReducedLP

        network = _network(self.proof)
        boxes = {name: Box(*self.proof.boxes[int(name)]) for name in network.relu_sources}
        region = Box(self.claim.lower, self.claim.upper)
        lp = ReducedLP(Relaxation(network, region, boxes, box_rows=False))
        duals = [lp.minimise(row).multipliers.v for row in rows]
        found: Multipliers = {}
        for index, layer in enumerate(self.proof.layers):
            is_in_lp = str(index) in network.layers
            if isinstance(layer, Relu) and is_in_lp and layer.name in self.unstable:
                own = self.unstable[layer.name]
                found[layer.name] = own, -np.array([v[str(index - 1)][own] for v in duals])
        return found


def _network(proof: Proof) -> Network:
    """The layers that have a box, named by their numbers."""
    layers: dict[str, Layer] = {"0": Input(proof.sizes[0].size)}
    for index, layer in list(enumerate(proof.layers))[1 : len(proof.boxes)]:
        if isinstance(layer, Relu):
            layers[str(index)] = LpRelu(str(index - 1))
        elif not isinstance(layer, Leaf):
            terms: dict[str, sp.csr_array] = {}
            bias = np.zeros(proof.sizes[index].size)
            for term in layer.terms:
                leaf = proof.layers[term.source]
                if term.source and isinstance(leaf, Leaf):
                    bias += term.forward(leaf.values)
                else:
                    matrix, source = _matrix(term, proof.sizes[term.source].size), str(term.source)
                    terms[source] = terms[source] + matrix if source in terms else matrix
            layers[str(index)] = Affine(terms, bias)
    output = str(len(proof.boxes) - 1)
    return Network(layers, output).up_to(output)


def _matrix(term: Term, size: int) -> sp.csr_array:
    index = term.index.ravel()
    (read,) = np.nonzero(index != ZERO)
    gather = sp.csr_array((np.ones(read.size), (read, index[read])), shape=(index.size, size))
    blocks = sp.kron(sp.eye_array(len(term.index)), sp.csr_array(term.matrix.T), format="csr")
    return sp.csr_array(sp.diags_array(term.scale) @ blocks @ gather)


def _listed(multipliers: Multipliers) -> dict[str, Any]:
    return {name: {"neurons": own, "values": values} for name, (own, values) in multipliers.items()}
