"""Finds out what a network does with its matrices, by reading `construct` without running it.

An optimizer is built before any input is known, so the code is interpreted on stand-ins. Cells,
functions and containers stand for themselves, and a `Flow` for any tensor. Both arms of each
branch count, so a head that only training uses is found too.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import mindspore as ms
from mindspore import nn

_MEASURES = re.compile(r"shape|dtype|ndim|dim|size|numel|device|len|isinstance")
_PRODUCTS = re.compile(r"matmul|matmult|mm$|dense|linear|conv|einsum|dot$")
_LOOKUPS = re.compile(r"gather|embedding|index_?select|take$")
_ELEMENTWISE = re.compile(r"(add|sub|mul|mult|div|cat|concat|stack|where|select)(ext)?_?$")
_LIKE_ANOTHER = re.compile(r"(_as|^to)$")
_SAFE_TO_RUN: tuple[Callable[..., object], ...] = (
    range,
    len,
    enumerate,
    zip,
    reversed,
    list,
    tuple,
    getattr,
)
_CONTAINERS = (list, tuple, nn.CellList, nn.SequentialCell)
_LONGEST = 4096  # Turns of a loop.

Names = dict[str, object]


@dataclass(frozen=True)
class Flow:
    """What a tensor is made of. Matrices are known by their `id`."""

    weights: frozenset[int] = frozenset()  # The matrices that it is, if it has met no input yet.
    products: frozenset[int] = frozenset()  # Those that were the last to multiply it.
    is_data: bool = False

    def __or__(self, other: Flow) -> Flow:
        return Flow(
            self.weights | other.weights,
            self.products | other.products,
            self.is_data or other.is_data,
        )


_UNKNOWN, _DATA = Flow(), Flow(is_data=True)


@dataclass
class Uses:
    """The matrices, by what happens to them."""

    multiplied: set[int] = field(default_factory=set)
    hidden: set[int] = field(default_factory=set)  # Their products are multiplied again.
    outputs: set[int] = field(default_factory=set)  # Theirs reach the output and no other matrix.
    looked_up: set[int] = field(default_factory=set)
    added: set[int] = field(default_factory=set)  # To the data, or joined to it.
    unread: set[str] = field(default_factory=set)  # Cells whose source cannot be had.


def uses_in(network: nn.Cell) -> Uses:
    reader = _Reader({id(each): each for each in network.get_parameters() if each.ndim > 1})
    result = reader.flow(reader.call(network, None, {}, ""))
    reader.uses.outputs = {*result.products} - reader.uses.hidden
    return reader.uses


def is_embedding(cell: nn.Cell) -> bool:
    """Tell whether a Cell is one of MindSpore's embedding layers, or one of ours."""
    ancestors = (each for each in type(cell).__mro__ if _is_a_librarys(each))
    return any("Embedding" in each.__name__ for each in ancestors)


def _is_a_librarys(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").split(".")[0] in ("mindspore", "ms_optim")


@functools.cache
def _definition(code: object) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(code)  # type: ignore[arg-type]
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)), None)


@dataclass(frozen=True)
class _Function:
    definition: ast.FunctionDef | ast.Lambda
    around: Mapping[str, object]


class _Reader:
    """Follows calls, and notes what each operation does to a matrix."""

    def __init__(self, matrices: Mapping[int, ms.Parameter]) -> None:
        self.matrices, self.uses = matrices, Uses()
        self.running: set[tuple[int, ...]] = set()  # Definitions, each with what it is bound to.
        self.assigned: dict[tuple[int, str], object] = {}  # Attributes, by their owner's id.

    def flow(self, value: object) -> Flow:
        if isinstance(value, (list, tuple, dict)):
            items = value.values() if isinstance(value, dict) else value
            return functools.reduce(Flow.__or__, map(self.flow, items), _UNKNOWN)
        if id(value) in self.matrices:
            return Flow(frozenset({id(value)}))
        return value if isinstance(value, Flow) else _UNKNOWN

    def either(self, one: object, other: object) -> object:
        if one is other or other is None:
            return one
        if one is None:
            return other
        if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
            if len(one) == len(other):
                return tuple(map(self.either, one, other))
        elif callable(one) and callable(other):
            return one, other
        return self.flow((one, other))

    def operation(self, name: str, operands: Sequence[object]) -> Flow:
        name, flows = name.lower(), list(map(self.flow, operands))
        whole = self.flow(flows)
        if _MEASURES.fullmatch(name):
            return _UNKNOWN
        if _LIKE_ANOTHER.search(name) and flows:
            return flows[0]
        if not (whole.weights and whole.is_data):
            return whole
        if _LOOKUPS.search(name):
            stacks = frozenset(each for each in whole.weights if self.matrices[each].ndim > 2)
            self.uses.looked_up |= whole.weights - stacks  # Experts are chosen so, and used later.
            return Flow(stacks, is_data=not stacks)
        trains = any(self.matrices[each].requires_grad for each in whole.weights)
        if _PRODUCTS.search(name) or (trains and not _ELEMENTWISE.search(name)):
            return self.product(whole.weights, whole)
        self.uses.added |= whole.weights
        return Flow(products=whole.products, is_data=True)

    def product(self, weights: Iterable[int], data: Flow) -> Flow:
        self.uses.multiplied.update(weights)
        self.uses.hidden |= data.products
        return Flow(products=frozenset(weights), is_data=True)

    def call(self, callee: object, args: list[object] | None, named: Names, name: str) -> object:
        """With None for `args`, every argument is data."""
        given: list[object] = [_DATA] if args is None else [*args, *named.values()]
        if isinstance(callee, tuple):  # One of several.
            return self.flow([self.call(each, args, named, name) for each in callee])
        if isinstance(callee, nn.Cell):
            return self.call_cell(callee, args, named, self.flow(given))
        for each in _SAFE_TO_RUN:
            if callee is each and (done := _tried(each, given)):
                return done[0]
        owner = getattr(callee, "__self__", None)
        if isinstance(owner, nn.Cell) and name == "__call__":
            return self.call(owner, args, named, name)
        if isinstance(owner, (dict, nn.CellDict)) and name in ("items", "keys", "values"):
            return list(getattr(owner, name)())
        is_ours = isinstance(owner, nn.Cell) or not _is_a_librarys(callee)
        if is_ours and (done := self.run(callee, args, named)):
            return done[0]
        if given and isinstance(given[0], nn.Cell) and not _MEASURES.fullmatch(name):
            return self.call(given[0], given[1:], {}, name)  # As `recompute(block, x)` does.
        if isinstance(callee, Flow) or callee is None:  # A tensor's method.
            return self.operation(name, [callee, *given])
        return self.operation(getattr(callee, "__name__", type(callee).__name__), given)

    def call_cell(
        self, cell: nn.Cell, args: list[object] | None, named: Names, data: Flow
    ) -> object:
        own = [id(each) for each in cell.get_parameters() if id(each) in self.matrices]
        if is_embedding(cell) and _is_a_librarys(cell.construct):
            self.uses.looked_up.update(own)
            return _DATA
        is_plain = _is_a_librarys(cell.construct) and not cell.cells()
        if not is_plain and (done := self.run(cell.construct, args, named)):
            return done[0]
        if own and not is_plain:
            self.uses.unread.add(type(cell).__name__)
            self.uses.hidden.update(own)
        if not own:
            return data
        self.uses.added |= data.weights
        return self.product(own, data)

    def run(self, callee: object, args: list[object] | None, named: Names) -> list[object]:
        """Return a list of a Python function's result, or an empty one if it cannot be read."""
        bound = [callee.__self__] if inspect.ismethod(callee) else []
        if inspect.ismethod(callee) or inspect.isfunction(callee):
            function = inspect.unwrap(getattr(callee, "__func__", callee))
            code = getattr(function, "__code__", None)
            if code is None or code.co_name == "<lambda>" or not (found := _definition(code)):
                return []
            cells = zip(code.co_freevars, function.__closure__ or ())
            free = {name: each.cell_contents for name, each in cells}
            callee = _Function(found, ChainMap(free, function.__globals__, vars(builtins)))
        if not isinstance(callee, _Function):
            return []
        if (key := tuple(map(id, (callee.definition, *bound)))) in self.running:
            return [self.flow([args, named])]
        self.running.add(key)
        result = _Frame(self, callee, bound, args, named).result()
        self.running.remove(key)
        return [result]


def _tried(function: Callable[..., object], args: Sequence[object]) -> list[object]:
    if any(isinstance(each, (Flow, ms.Tensor)) for each in args):
        return []
    try:
        result = function(*args)
    except (TypeError, ValueError, AttributeError, LookupError):  # In a branch that never runs.
        return []
    is_lazy = isinstance(result, (enumerate, zip, reversed, range))
    return [[each for each, _ in zip(result, range(_LONGEST))] if is_lazy else result]  # type: ignore[call-overload]


class _Frame:
    """One call of a function."""

    def __init__(
        self,
        reader: _Reader,
        function: _Function,
        bound: Sequence[object],
        args: list[object] | None,
        named: Names,
    ) -> None:
        self.reader, self.function, self.returned = reader, function, None
        declared = function.definition.args
        positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
        known = [*positional, *(each.arg for each in declared.kwonlyargs)]
        values = [*bound, *(args or ())]
        # What `*args` or `**kwargs` of unknown content brings could be any argument.
        other = _DATA if args is None else named.get("*", _UNKNOWN)
        self.names: Names = {name: named.get(name, other) for name in known}
        self.names.update(zip(positional, values))
        self.first = values[0] if values else None
        if declared.vararg:
            self.names[declared.vararg.arg] = reader.flow([other, values[len(positional) :]])
        if declared.kwarg:
            rest = [named[name] for name in named if name not in known]
            self.names[declared.kwarg.arg] = reader.flow([other, rest])

    def result(self) -> object:
        body = self.function.definition.body
        if isinstance(body, ast.expr):
            return self.value(body)
        self.block(body)
        return self.returned

    def block(self, statements: Iterable[ast.AST]) -> None:
        for each in statements:
            self.statement(each)

    def statement(self, node: ast.AST) -> None:
        if isinstance(node, ast.Return):
            self.returned = self.reader.either(self.returned, self.value(node.value))  # type: ignore[assignment]
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            value = self.value(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.assign(target, value)
        elif isinstance(node, ast.AugAssign):
            self.assign(node.target, self.value(ast.BinOp(node.target, node.op, node.value)))
        elif isinstance(node, ast.If):
            before = dict(self.names)
            self.block(node.body)
            taken, self.names = self.names, before
            self.block(node.orelse)
            for name, value in taken.items():
                self.names[name] = self.reader.either(self.names.get(name), value)
        elif isinstance(node, ast.For):
            for item in self.items(node.iter):
                self.assign(node.target, item)
                self.block(node.body)
        elif isinstance(node, ast.FunctionDef):
            self.names[node.name] = self.closure(node)
        elif isinstance(node, ast.Expr):
            self.value(node.value)
        elif isinstance(node, (ast.While, ast.With, ast.Try)):
            self.block(node.body)

    def closure(self, definition: ast.FunctionDef | ast.Lambda) -> _Function:
        return _Function(definition, {**self.function.around, **self.names})

    def items(self, node: ast.expr) -> list[object]:
        found = self.value(node)
        return list(found) if isinstance(found, _CONTAINERS) else [self.reader.flow(found)]

    def assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            fits = isinstance(value, _CONTAINERS) and len(value) == len(target.elts)
            for index, each in enumerate(target.elts):
                self.assign(each, value[index] if fits else self.reader.flow(value))  # type: ignore[index]
        elif isinstance(target, ast.Attribute):
            self.reader.assigned[id(self.value(target.value)), target.attr] = value
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            self.assign(target.value, self.reader.flow([self.value(target.value), value]))

    def value(self, node: ast.AST | None) -> object:
        reader = self.reader
        if node is None or isinstance(node, ast.Constant):
            return node and node.value
        if isinstance(node, ast.Name):
            return self.names.get(node.id, self.function.around.get(node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute):
            return self.attribute(self.value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return self.item(self.value(node.value), self.value(node.slice))
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, ast.Lambda):
            return self.closure(node)
        if isinstance(node, ast.IfExp):
            return reader.either(self.value(node.body), self.value(node.orelse))
        if isinstance(node, (ast.ListComp, ast.GeneratorExp, ast.DictComp)):
            return tuple(self.comprehension(node, node.generators))
        parts = [
            self.value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)
        ]
        if isinstance(node, (ast.Tuple, ast.List)):
            return tuple(parts)
        if isinstance(node, (ast.Slice, ast.UnaryOp)) and all(type(each) is int for each in parts):
            if isinstance(node, ast.Slice):
                return slice(*map(self.value, (node.lower, node.upper, node.step)))
            return -parts[0] if isinstance(node.op, ast.USub) else _UNKNOWN  # type: ignore[operator]
        if isinstance(node, ast.BinOp):
            if isinstance(node.op, (ast.Add, ast.Sub)) and all(type(each) is int for each in parts):
                return parts[0] + parts[1] * (1 if isinstance(node.op, ast.Add) else -1)  # type: ignore[operator]
            return reader.operation("matmul" if isinstance(node.op, ast.MatMult) else "add", parts)
        return _UNKNOWN if isinstance(node, ast.Compare) else reader.flow(parts)

    def comprehension(
        self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp, loops: list[ast.comprehension]
    ) -> Iterable[object]:
        if not loops:
            yield self.value(node.value if isinstance(node, ast.DictComp) else node.elt)
            return
        for item in self.items(loops[0].iter):
            self.assign(loops[0].target, item)
            yield from self.comprehension(node, loops[1:])

    def attribute(self, owner: object, name: str) -> object:
        if isinstance(owner, (Flow, ms.Tensor, tuple)):
            return _UNKNOWN if _MEASURES.fullmatch(name) else self.reader.flow(owner)
        if (id(owner), name) in self.reader.assigned:
            return self.reader.assigned[id(owner), name]
        return next(iter(_tried(getattr, [owner, name])), _UNKNOWN)

    def item(self, owner: object, index: object) -> object:
        if not isinstance(owner, (*_CONTAINERS, dict, nn.CellDict)):
            whole = self.reader.flow(owner)
            return self.reader.operation("gather", [whole, index]) if whole.weights else whole
        # Copies, since slicing a CellList would rename its parameters.
        items = list(owner) if isinstance(owner, _CONTAINERS) else dict(owner.items())
        if found := _tried(operator.getitem, [items, index]):
            return found[0]
        choices = tuple(items.values() if isinstance(items, dict) else items)
        return choices if any(map(callable, choices)) else self.reader.flow(choices)

    def call(self, node: ast.Call) -> object:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        if name == "super" and "__class__" in self.function.around:
            return super(self.function.around["__class__"], self.first)
        args: list[object] = []
        named: Names = {}
        for each in (*node.args, *node.keywords):
            if isinstance(each, ast.keyword) and each.arg:
                named[each.arg] = self.value(each.value)
            elif isinstance(each, (ast.keyword, ast.Starred)):
                named["*"] = self.reader.flow([named.get("*"), self.value(each.value)])
            else:
                args.append(self.value(each))
        if isinstance(node.func, ast.Attribute) and name in ("append", "extend", "update"):
            self.assign(ast.Starred(node.func.value), [args, named])
            return self.reader.flow([args, named])
        return self.reader.call(self.value(node.func), args, named, name)
