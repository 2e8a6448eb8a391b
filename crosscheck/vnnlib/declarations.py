"""What a query declares: flat variables in version 1.0, and networks with their tensors in 2.0."""

import itertools
import math
import re
from collections.abc import Sequence

from crosscheck.vnnlib.query import Network, Tensor, Variable
from crosscheck.vnnlib.syntax import Form, QueryError, Stretch, Word, shown

MAX_ELEMENTS, MAX_AXES = 1 << 22, 32  # the elements of all tensors together
FLOATS = ("float16", "bfloat16", "float32", "float64")

_FLAT = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_INDEXED = re.compile(r"([^\[\]]+)(?:\[([0-9, ]*)\])?")
_ROLES = ("declare-input", "declare-hidden", "declare-output")


class Declarations:
    def __init__(self, as_real: bool) -> None:
        self.variables: dict[str, Variable] = {}  # by their plainest names
        self._as_real = as_real
        self._networks: dict[str, Network] = {}
        self._tensors: dict[str, tuple[Tensor, range]] = {}  # with the variables of each
        self._sizes = [0, 0]  # of all inputs, and of all outputs
        self._lines: dict[str, int] = {}  # of the first X and the first Y

    def declare_const(self, form: Form) -> None:
        match form.items:
            case [Word(_, name), Word(_, "Real")] if _FLAT.fullmatch(name):
                if not self._declare_flat([name]):
                    raise QueryError(form.line, f"{name} is declared twice, or beside a network")
                self._lines.setdefault(name[0], form.line)
            case _:
                raise QueryError(form.line, "write (declare-const X_i Real), or likewise Y_j")

    def declare_in_bulk(self, stretch: Stretch) -> bool:
        """False, with nothing declared, if one of them is a mistake."""
        text = stretch.text
        for letter in "XY":
            if letter in text:
                self._lines.setdefault(
                    letter, stretch.line + text.count("\n", 0, text.find(letter))
                )
        return self._declare_flat(text.replace(")", " ").split()[1::3])

    def _declare_flat(self, names: list[str]) -> bool:
        new = {name: 2 * int(name[2:]) + (name[0] == "Y") for name in names}
        if self._networks or len(new) < len(names) or not self.variables.keys().isdisjoint(names):
            return False
        self.variables |= new
        return True

    def declare_network(self, form: Form) -> None:
        if not form.items or not isinstance(form.items[0], Word):
            raise QueryError(form.line, "'declare-network' needs a name")
        name = form.items[0].text
        if name in self._networks or self._lines:
            raise QueryError(form.line, f"{name!r} is declared twice, or beside flat variables")
        tensors: dict[str, list[Tensor]] = {role: [] for role in _ROLES}
        relation = None
        for item in form.items[1:]:
            match item:
                case Form(_, head, _) if head in _ROLES:
                    tensors[head].append(self._tensor(item))
                case Form(_, "equal-to" | "isomorphic-to", [Word()]) if relation is None:
                    relation = item
                case _:
                    raise QueryError(
                        item.line,
                        f"{shown(item)} is not supported here; declare inputs, hidden nodes and "
                        "outputs, and at most one (equal-to NAME) or (isomorphic-to NAME)",
                    )
        inputs, hidden, outputs = map(tuple, tensors.values())
        if not inputs or not outputs:
            raise QueryError(form.line, "the network needs an input and an output")
        for tensor in *inputs, *hidden, *outputs:
            self._number(tensor, is_output=tensor not in inputs)
        network = Network(name, inputs, hidden, outputs)
        self._networks[name] = self._related(network, relation) if relation else network

    def _related(self, network: Network, relation: Form) -> Network:
        (word,), is_equal = relation.items, relation.head == "equal-to"
        assert isinstance(word, Word)
        other = self._networks.get(word.text)
        if other is None or other.equal_to or other.isomorphic_to:
            problem = "must name an earlier network that refers to no other"
            raise QueryError(relation.line, f"'{relation.head}' {problem}, unlike {shown(word)}")

        def interface(tensors: Sequence[Tensor]) -> list[tuple]:
            return [(one.shape, is_equal and str(one.kind).lower()) for one in tensors]

        for own, theirs in (network.inputs, other.inputs), (network.outputs, other.outputs):
            if interface(own) != interface(theirs):
                raise QueryError(
                    relation.line,
                    f"{network.name!r} must declare the same inputs and outputs as {shown(word)}",
                )
        if is_equal:
            return network._replace(equal_to=other.name)
        return network._replace(isomorphic_to=other.name)

    def _tensor(self, form: Form) -> Tensor:
        node, is_hidden = None, form.head == "declare-hidden"
        match form.items:
            case [Word(_, name), Word() as typed] if "[" not in name and not is_hidden:
                pass
            case [Word(_, name), Word() as typed, Word(_, quoted)] if (
                "[" not in name and is_hidden and quoted[0] == quoted[-1] == '"'
            ):
                node = re.sub(r'\\(["\\])', r"\1", quoted[1:-1])
            case [_, _, Word(_, "initialized")]:
                remedy = "remove it, and assert the input's values"
                raise QueryError(form.line, f"'initialized' is not supported; {remedy}")
            case _:
                ending = ' "NODE OUTPUT"' * is_hidden
                raise QueryError(form.line, f"write ({form.head} NAME real [SHAPE]{ending})")
        kind, shape = _split(typed)
        if kind.lower() != "real" and not (kind in FLOATS and self._as_real):
            remedy = "--as-real reads it over the reals" if kind in FLOATS else "write 'real'"
            kind = shown(Word(form.line, kind))
            raise QueryError(form.line, f"the element type {kind} is not supported; {remedy}")
        return Tensor(name, kind, shape, form.line, node)

    def _number(self, tensor: Tensor, is_output: bool) -> None:
        name, shape, first = tensor.name, tensor.shape, self._sizes[is_output]
        if name in self._tensors:
            raise QueryError(tensor.line, f"{name!r} is declared twice")
        if len(shape) > MAX_AXES or not 0 < math.prod(shape) <= MAX_ELEMENTS - sum(self._sizes):
            raise QueryError(
                tensor.line,
                f"{shown(Word(0, name))} must have at most {MAX_AXES} axes and at least one "
                f"element, and all tensors together at most {MAX_ELEMENTS:,} elements",
            )
        self._sizes[is_output] += tensor.size
        variables = range(2 * first + is_output, 2 * self._sizes[is_output], 2)
        self._tensors[name] = tensor, variables
        if len(name) + 2 * len(shape) <= 100:  # Longer names would fill the memory.
            indices = map(",".join, itertools.product(*(map(str, range(n)) for n in shape)))
            names = [f"{name}[{index}]" for index in indices] if shape else [name]
            self.variables.update(zip(names, variables, strict=True))

    def variable(self, word: Word) -> Variable:
        if word.text in self.variables:
            return self.variables[word.text]
        name, index = _split(word)
        if name not in self._tensors:
            problem = "is neither a number nor a declared variable"
            raise QueryError(word.line, f"{shown(word)} {problem}")
        tensor, variables = self._tensors[name]
        if len(index) != len(tensor.shape) or any(map(int.__ge__, index, tensor.shape)):
            raise QueryError(word.line, f"{shown(word)} is outside the shape {list(tensor.shape)}")
        position = 0
        for entry, length in zip(index, tensor.shape, strict=True):
            position = position * length + entry
        return variables[position]

    def networks(self) -> tuple[Network, ...]:
        if self._networks:
            return tuple(self._networks.values())
        return (Network(None, (self._flat_tensor("X"),), (), (self._flat_tensor("Y"),)),)

    def _flat_tensor(self, name: str) -> Tensor:
        is_output, line = name == "Y", self._lines.get(name, 1)
        indices = [one >> 1 for one in self.variables.values() if one & 1 == is_output]
        if max(indices, default=0) >= len(indices):
            missing = min(set(range(len(indices) + 1)).difference(indices))
            remedy = "declare every input and output"
            raise QueryError(line, f"{name}_{missing} is not declared; {remedy}")
        return Tensor(name, None, (len(indices),), line)


def _split(word: Word) -> tuple[str, tuple[int, ...]]:
    """name[i, j] as the name and the numbers."""
    if match := _INDEXED.fullmatch(word.text):
        entries = match[2].split(",") if (match[2] or "").strip() else []
        if all(entry.strip().isdigit() for entry in entries):
            return match[1], tuple(map(int, entries))
    raise QueryError(word.line, f"{shown(word)} has a malformed index; write it as name[0,1]")
