"""Small changes to a function's syntax tree, each of which can be tried in this process."""

import ast
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType

OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mod],
    ast.Mod: [ast.FloorDiv],
    ast.Pow: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
}
PAIRS = [
    *[("min", "max"), ("amin", "amax"), ("minimum", "maximum"), ("any", "all"), ("sin", "cos")],
    *[("lower", "upper"), ("below", "above"), ("least", "most"), ("left", "right")],
    *[("first", "last"), ("positive", "negative"), ("centre", "radius"), ("zeros", "ones")],
]
OPPOSITES = dict(PAIRS) | {second: first for first, second in PAIRS}
DROPPED_CALLS = {"abs", "relu", "clamp", "sqrt", "square", "sign", "exp", "log", "flip", "where"}
SLIPS = (0.999, 1.00001)  # factors on the result of a sum, a product or a constant


@dataclass(frozen=True)
class Mutation:
    function: FunctionType
    old: ast.expr  # a node of the module's tree
    new: ast.expr

    def __str__(self) -> str:
        code = self.function.__code__
        place = f"{Path(code.co_filename).name}:{self.old.lineno}:{self.old.col_offset}"
        return f"{place} {code.co_qualname}: {ast.unparse(self.old)} → {ast.unparse(self.new)}"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The function itself changes, so every caller and every subclass meets the mutant."""
        original = self.function.__code__
        # deepcopy takes what its memo holds for a node as that node's copy.
        tree = copy.deepcopy(_tree(original.co_filename), {id(self.old): self.new})
        module = compile(ast.fix_missing_locations(tree), original.co_filename, "exec")
        self.function.__code__ = next(c for c in _nested(module) if _same_place(c, original))
        try:
            yield
        finally:
            self.function.__code__ = original


def functions_in(owner: object, package: str) -> Iterator[FunctionType]:
    """The functions, methods and properties of a module or a class that `package` defines."""
    for member in vars(owner).values():
        for holder in ("fget", "func", "__func__", "__wrapped__"):  # what decorators keep
            member = getattr(member, holder, member)
        if getattr(member, "__module__", None) != package:
            continue
        if isinstance(member, FunctionType) and Path(member.__code__.co_filename).is_file():
            yield member
        elif isinstance(member, type):
            yield from functions_in(member, package)


def mutations_of(function: FunctionType) -> Iterator[Mutation]:
    code = function.__code__
    for definition in ast.walk(_tree(code.co_filename)):
        if not (isinstance(definition, ast.FunctionDef) and definition.name == code.co_name):
            continue
        if min(n.lineno for n in [definition, *definition.decorator_list]) == code.co_firstlineno:
            for node in (node for statement in definition.body for node in ast.walk(statement)):
                if isinstance(node, ast.expr):
                    yield from (Mutation(function, node, new) for new in _variants(node))


def _variants(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left, op, right):
            yield from (ast.BinOp(left, other(), right) for other in OPERATORS.get(type(op), []))
            if isinstance(op, ast.Add | ast.Sub | ast.Mult | ast.Div | ast.BitAnd | ast.BitOr):
                yield from (left, right)
            if isinstance(op, ast.Add | ast.Sub | ast.Mult | ast.Div):
                yield from _slipped(node)
        case ast.BoolOp(op, values):
            yield from (ast.BoolOp(other(), values) for other in OPERATORS[type(op)])
        case ast.Compare(left, [op], rights):
            yield from (ast.Compare(left, [new()], rights) for new in OPERATORS.get(type(op), []))
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value) | float(value)):
            yield from map(ast.Constant, (value + 1, value - 1, value + 0.01))
        case ast.Name(name, ast.Load()) if name.isupper():
            yield from (ast.BinOp(node, op, ast.Constant(1000)) for op in (ast.Mult(), ast.Div()))
        case ast.Name(name, ast.Load()) if _opposite(name) != name:
            yield ast.Name(_opposite(name), ast.Load())
        case ast.Attribute(value, name, ast.Load()) if _opposite(name) != name:
            yield ast.Attribute(value, _opposite(name), ast.Load())
        case ast.Call(ast.Attribute(value, name)) if name in DROPPED_CALLS:
            yield value
        case ast.Tuple([first, second], ast.Load()):
            yield ast.Tuple([second, first], ast.Load())


def _slipped(node: ast.expr) -> Iterator[ast.expr]:
    return (ast.BinOp(node, ast.Mult(), ast.Constant(factor)) for factor in SLIPS)


def _opposite(name: str) -> str:
    return "_".join(OPPOSITES.get(word, word) for word in name.split("_"))


@cache
def _tree(filename: str) -> ast.Module:
    return ast.parse(Path(filename).read_text(encoding="utf-8"))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _same_place(first: CodeType, second: CodeType) -> bool:
    return (first.co_qualname, first.co_firstlineno) == (second.co_qualname, second.co_firstlineno)
