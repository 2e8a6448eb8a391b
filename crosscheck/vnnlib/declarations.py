"""What a query declares: flat variables in version 1.0, and a network's tensors in 2.0."""

import math
import re

from crosscheck.vnnlib.query import Tensor, Variable
from crosscheck.vnnlib.syntax import Form, QueryError, Word, shown

MAX_ELEMENTS, MAX_AXES = 1 << 20, 32
FLOATS = ("float16", "bfloat16", "float32", "float64")

_FLAT = re.compile(r"([XY])_(0|[1-9][0-9]{0,8})")
_INDEXED = re.compile(r"([^\[\]]+)(?:\[([0-9, ]*)\])?")


class Declarations:
    def __init__(self, as_real: bool) -> None:
        self._as_real = as_real
        self._flat: dict[str, Variable] = {}
        self._lines: dict[bool, int] = {}
        self._tensors: dict[bool, Tensor] = {}  # by whether it is the output
        self.network: str | None = None

    def declare_const(self, form: Form) -> None:
        match form.items:
            case [Word(_, name), Word(_, "Real")] if flat := _FLAT.fullmatch(name):
                if name in self._flat or self.network is not None:
                    raise QueryError(form.line, f"{name} is declared twice, or beside a network")
                self._flat[name] = Variable(flat[1] == "Y", int(flat[2]))
                self._lines.setdefault(flat[1] == "Y", form.line)
            case _:
                raise QueryError(form.line, "write (declare-const X_i Real), or likewise Y_j")

    def declare_network(self, form: Form) -> None:
        if self.network is not None or self._flat:
            raise QueryError(form.line, "a second 'declare-network' is not supported; keep one")
        if not form.items or not isinstance(form.items[0], Word):
            raise QueryError(form.line, "'declare-network' needs a name")
        self.network = form.items[0].text
        for item in form.items[1:]:
            if isinstance(item, Word) or item.head not in ("declare-input", "declare-output"):
                raise QueryError(
                    item.line, f"{shown(item)} is not supported; declare one input and one output"
                )
            is_output, tensor = item.head == "declare-output", self._tensor(item)
            if is_output in self._tensors:
                raise QueryError(item.line, f"a second '{item.head}' is not supported; keep one")
            if any(other.name == tensor.name for other in self._tensors.values()):
                raise QueryError(item.line, f"{tensor.name!r} is declared twice")
            self._tensors[is_output] = tensor
        if len(self._tensors) < 2:
            raise QueryError(form.line, "the network needs an input and an output")

    def _tensor(self, form: Form) -> Tensor:
        match form.items:
            case [Word(_, name), Word() as typed] if "[" not in name:
                kind, shape = _split(typed)
            case _:
                raise QueryError(form.line, f"write ({form.head} NAME real [SHAPE])")
        if kind.lower() != "real" and not (kind in FLOATS and self._as_real):
            remedy = "--as-real reads it over the reals" if kind in FLOATS else "write 'real'"
            kind = shown(Word(form.line, kind))
            raise QueryError(form.line, f"the element type {kind} is not supported; {remedy}")
        if len(shape) > MAX_AXES or not 0 < math.prod(shape) <= MAX_ELEMENTS:
            limits = f"1 to {MAX_ELEMENTS:,} elements and at most {MAX_AXES} axes"
            raise QueryError(form.line, f"{shown(form.items[0])} must have {limits}")
        return Tensor(name, kind, shape, form.line)

    def variable(self, word: Word) -> Variable:
        if word.text in self._flat:
            return self._flat[word.text]
        name, index = _split(word)
        for is_output, tensor in self._tensors.items():
            if tensor.name == name:
                if len(index) != len(tensor.shape) or any(map(int.__ge__, index, tensor.shape)):
                    raise QueryError(
                        word.line, f"{shown(word)} is outside the shape {list(tensor.shape)}"
                    )
                position = 0
                for entry, length in zip(index, tensor.shape, strict=True):
                    position = position * length + entry
                return Variable(is_output, position)
        raise QueryError(word.line, f"{shown(word)} is neither a number nor a declared variable")

    def tensors(self) -> tuple[Tensor, Tensor]:
        """The input and the output."""
        if self.network is not None:
            return self._tensors[False], self._tensors[True]
        return self._flat_tensor("X"), self._flat_tensor("Y")

    def _flat_tensor(self, name: str) -> Tensor:
        count = sum(key[0] == name for key in self._flat)
        line = self._lines.get(name == "Y", 1)
        for key in (f"{name}_{index}" for index in range(max(count, 1))):
            if key not in self._flat:
                raise QueryError(line, f"{key} is not declared; declare every input and output")
        return Tensor(name, None, (count,), line)


def _split(word: Word) -> tuple[str, tuple[int, ...]]:
    """name[i, j] as the name and the numbers."""
    if match := _INDEXED.fullmatch(word.text):
        entries = match[2].split(",") if (match[2] or "").strip() else []
        if all(entry.strip().isdigit() for entry in entries):
            return match[1], tuple(map(int, entries))
    raise QueryError(word.line, f"{shown(word)} has a malformed index; write it as name[0,1]")
