"""A certificate with no split, for one region whose cases have one term each.

It tries fixed slopes, then an LP for each objective, and then an LP for each box too.
"""

from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse as sp

from exact.lp.substitution import unit_rows
from exact.problem.errors import SolverError, TooLarge
from exact.problem.network import Affine, Input, Layer, Network
from exact.problem.network import Relu as LpRelu
from exact.problem.regions import Box
from exact.problem.relaxation import Relaxation
from exact.proof import Model, NotProved
from exact.proof.certificate import Leaves
from exact.proof.checker import bound_leaves, tighten_unstable
from exact.proof.domains import Domains
from exact.proof.hints import Hints, Table, least_area, parallel
from exact.proof.layers import ZERO, Array, Indices, Relu, Sum, Term
from exact.proof.tree import PARALLEL
from exact.proof_writer.draft import CROWN, Draft


def write_certificate(model: Model, claim: dict[str, Any]) -> str | None:
    """JSON that has passed `recheck`, or None if the LP cannot prove the claim."""
    with suppress(NotProved, SolverError, TooLarge), np.errstate(all="ignore"):
        for lp_boxes in (False, True):
            writer = _Writer(Draft(model, claim), lp_boxes)
            if writer.rule_out_cases():
                return writer.draft.text()
    return None


class _Writer:
    def __init__(self, draft: Draft, lp_boxes: bool) -> None:
        self.draft, self.lp_boxes = draft, lp_boxes
        self.root = int(draft.add_roots(np.zeros(1, np.intp), CROWN | PARALLEL)[0])
        self.domains = Domains.of(draft.model, draft.claim.lower, draft.claim.upper)
        self.unstable = np.zeros(0, np.intp)  # of the layers so far
        self.domains.sweep(self._tighten)

    def _tighten(self, relu: Relu) -> None:
        domains = self.domains
        for slope in least_area, parallel:
            tighten_unstable(domains, relu, Hints(slope), np.ones(1, bool))
        places = self._unstable_places(relu)
        if self.lp_boxes and places.size and self.unstable.size:
            rows = unit_rows(places, len(relu.neurons)).toarray()
            table = self._by_lp(relu.source, np.concatenate([rows, -rows]))
            signs, places = np.repeat([1, -1], len(places)), np.tile(places, 2)
            hints = Hints(least_area, (table,))
            least = domains.prove_ends(relu, places, 0 * places, signs, hints, table.passes)
            domains.narrow(relu.neurons[places], 0 * places, signs, least)
            self.draft.add_ends(self.root, relu.neurons[places], signs, [table])
        self.unstable = np.union1d(self.unstable, relu.neurons[self._unstable_places(relu)])

    def _unstable_places(self, relu: Relu) -> Indices:
        lower, upper = self.domains.lower[relu.neurons, 0], self.domains.upper[relu.neurons, 0]
        return np.flatnonzero((lower < 0) & (upper > 0))

    def rule_out_cases(self) -> bool:
        """Each gets the first multipliers that prove it."""
        claim = self.draft.claim
        left = np.arange(len(claim.owner))
        for method in self._by_least_area, self._by_parallel_lines, self._cases_by_lp:
            tables, passes, weights = method(left), np.arange(len(left)), np.ones((len(left), 1))
            leaves = Leaves(0 * left, left, weights, Hints(least_area, tuple(tables)))
            holds = bound_leaves(self.domains, 0 * left, claim, leaves, passes) > 0
            self.draft.drop(self.draft.add_leaves(self.root, left, weights, tables)[~holds])
            left = left[~holds]
            if not left.size:
                return True
        return False

    def _by_least_area(self, cases: Indices) -> list[Table]:
        return []  # It is what the checker does without a table.

    def _by_parallel_lines(self, cases: Indices) -> list[Table]:
        slopes = parallel(self.domains.lower[self.unstable], self.domains.upper[self.unstable])
        return [
            Table("alpha", np.arange(len(cases)), self.unstable, slopes.T.repeat(len(cases), 0))
        ]

    def _cases_by_lp(self, cases: Indices) -> list[Table]:
        claim = self.draft.claim
        return [self._by_lp(len(self.draft.model.layers) - 1, claim.rows[claim.terms[cases, 0]])]

    def _by_lp(self, output: int, rows: Array) -> Table:
        # Imported here because fixed slopes need no solver.
        from exact.lp.reduced import ReducedLP

        domains, claim = self.domains, self.draft.claim
        network = _network(domains, output)
        neurons = {
            _before(index): layer.neurons
            for index, layer in enumerate(domains.model.layers)
            if isinstance(layer, Relu) and str(index) in network.layers
        }
        boxes = {k: Box(domains.lower[own, 0], domains.upper[own, 0]) for k, own in neurons.items()}
        region = Box(claim.lower[0], claim.upper[0])
        lp = ReducedLP(Relaxation(network, region, boxes, box_rows=False))
        values, nu = np.empty((len(rows), len(self.unstable))), np.zeros(domains.model.neurons)
        for number, row in enumerate(rows):
            duals = lp.minimise(row).multipliers.v
            for name, own in neurons.items():
                nu[own] = -duals[name]
            values[number] = nu[self.unstable]
        return Table("nu", np.arange(len(rows)), self.unstable, values)


def _before(relu: int) -> str:
    """A ReLU gets a copy of its source, whose multipliers are then its own."""
    return f"before {relu}"


def _network(domains: Domains, output: int) -> Network:
    """The layers that lead to this one, named by their numbers."""
    layers: dict[str, Layer] = {"0": Input(domains.model.inputs)}
    for index, layer in enumerate(domains.model.layers[: output + 1]):
        if isinstance(layer, Relu):
            copy = sp.eye_array(len(layer.neurons), format="csr")
            layers[_before(index)] = Affine({str(layer.source): copy}, np.zeros(len(layer.neurons)))
            layers[str(index)] = LpRelu(_before(index))
        elif isinstance(layer, Sum):
            terms: dict[str, sp.csr_array] = {}
            for term in layer.terms:
                matrix, source = _matrix(term, domains.sizes[term.source].size), str(term.source)
                terms[source] = terms[source] + matrix if source in terms else matrix
            layers[str(index)] = Affine(terms, layer.bias)
    return Network(layers, str(output)).up_to(str(output))


def _matrix(term: Term, size: int) -> sp.csr_array:
    index = term.index.ravel()
    (read,) = np.nonzero(index != ZERO)
    matrix = sp.csr_array((np.ones(read.size), (read, index[read])), shape=(index.size, size))
    if term.matrix is not None:
        blocks = sp.kron(sp.eye_array(len(term.index)), sp.csr_array(term.matrix), format="csr")
        matrix = blocks @ matrix
    return sp.csr_array(matrix if term.scale is None else sp.diags_array(term.scale) @ matrix)
