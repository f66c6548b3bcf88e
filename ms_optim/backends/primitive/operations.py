"""The language's operations as MindSpore ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim.backends.gradients import WhileCompiling
from ms_optim.language.nodes import Shape
from ms_optim.rules import stacks

cast, reshape, select, gather = ops.Cast(), ops.Reshape(), ops.Select(), ops.Gather()
_map, _partial, stack, unstack = ops.Map(), ops.Partial(), ops.Stack(), ops.Unstack()
assign, depend, stack_rows, join_columns = ops.Assign(), ops.Depend(), ops.Concat(0), ops.Concat(1)
sum_along, square, tile = ops.ReduceSum(keep_dims=True), ops.Square(), ops.Tile()
assign_add, sum_of_all, clamp = ops.AssignAdd(), ops.ReduceSum(), ops.clamp
item = ops.Primitive("TupleGetItem")  # It compiles faster than `items[index]`.
_or, unequal, _product = ops.LogicalOr(), ops.NotEqual(), ops.BatchMatMul()
_scatter, dot = ops.ScatterNdUpdate(), ops.MatMul(transpose_b=True)


# MindSpore's Maximum and Minimum keep or drop a NaN depending on its side and the tensor's size.
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return select(_or(x > y, unequal(x, x)), x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return select(_or(x < y, unequal(x, x)), x, y)


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": ops.Add(),
    "sub": ops.Sub(),
    "mul": ops.Mul(),
    "div": ops.RealDiv(),
    "pow": ops.Pow(),
    "neg": ops.Neg(),
    "abs": ops.Abs(),
    "sqrt": ops.Sqrt(),
    "exp": ops.Exp(),
    "log": ops.Log(),
    "cos": ops.Cos(),
    "sin": ops.Sin(),
    "tanh": ops.Tanh(),
    "floor": ops.Floor(),
    "max": maximum,
    "min": minimum,
    "where": select,
    "lt": ops.Less(),
    "le": ops.LessEqual(),
    "eq": ops.Equal(),
    "and": ops.LogicalAnd(),
    "or": _or,
    "not": ops.LogicalNot(),
}
OF_INTEGERS = {**ELEMENTWISE, "max": ops.Maximum(), "min": ops.Minimum()}


def split(flat: Tensor) -> tuple[Tensor, ...]:
    """Give each element as a vector of one. Ascend has no Unstack of bools."""
    return ops.split(flat, 1)


def row_products(x: Tensor, y: Tensor) -> Tensor:
    """Of two matrices. On CPU, a Mul of float64 would keep 16 bytes of indices for each element."""
    count = x.shape[0]
    return reshape(_product(reshape(x, (count, 1, -1)), reshape(y, (count, -1, 1))), (count, 1))


def summed_in_the_middle(x: Tensor, shape: Shape, on_host: bool) -> Tensor:
    """Sum `x` along the second of three axes."""
    x = reshape(x, shape)
    return stacks.sum_along(x, 1) if on_host else sum_along(x, 1)


def spread_in_the_middle(x: Tensor, shape: Shape) -> Tensor:
    return tile(reshape(x, (shape[0], 1, shape[2])), (1, shape[1], 1))


def _stack_takes(shapes: Sequence[Shape], dtypes: Sequence[object]) -> bool:
    return len(set(map(str, dtypes))) == 1 and str(ms.bfloat16) not in str(dtypes[0])


_can_be_stacked = WhileCompiling(_stack_takes)
# Mapped over hundreds of tensors, this compiles in half the time and memory of a plain function.
_each, _assign_one = ops.HyperMap(), ops.MultitypeFuncGraph("assign_one")


@_assign_one.register("Tensor", "Tensor")
def _assigned(target: Tensor, value: Tensor) -> Tensor:
    return assign(target, value)


_value_after, type_of = ops.MultitypeFuncGraph("value_after"), ops.Primitive("typeof")


@_value_after.register("Tensor", "Tensor")
def _read_after(earlier: Tensor, x: Tensor) -> Tensor:
    return depend(cast(x, x.dtype), earlier)


def values_after(earlier: Tensor, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return _each(_partial(_value_after, earlier), tensors)


@ms.constexpr(check=False)
def has_parameters(types: object) -> bool:
    return "Ref" in str(types)


def _cast_to(dtype: ms.dtype, x: Tensor) -> Tensor:
    return cast(x, dtype)


def stacked(tensors: tuple[Tensor, ...], dtype: ms.dtype) -> Tensor:
    if _can_be_stacked(tensors):
        return cast(stack(tensors), dtype)
    return stack(_map(_partial(_cast_to, dtype), tensors))


def write(target: Tensor, value: Tensor) -> Tensor:
    value = cast(reshape(value, target.shape), target.dtype)
    if target.dtype == ms.bfloat16:  # Assign has no such kernel.
        return target.copy_(value)
    return assign(target, value)


def write_at(vector: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return _scatter(vector, indices, cast(reshape(values, (-1,)), vector.dtype))


def write_rows(targets: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor, ...]:
    shape: Shape = (len(targets), *targets[0].shape)
    if targets[0].dtype == ms.bfloat16:  # Unstack has no such kernel.
        return _map(write, targets, unstack(reshape(rows, shape)))
    return _each(_assign_one, targets, unstack(cast(reshape(rows, shape), targets[0].dtype)))


@ms.constexpr
def presence(present: tuple[bool, ...], count: int) -> Tensor:
    return Tensor(np.array(present or [True] * max(count, 1)).reshape(-1, 1))
