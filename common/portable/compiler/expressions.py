"""Arithmetic on each element that is written down and not yet done, so that one loop can do much of it at once."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from common.portable.compiler.views import View

DTYPES = tuple(map(np.dtype, (np.float32, np.int32, np.int64, np.bool_)))
_COMPARISONS = ("less", "less_equal", "equal", "not_equal", "below_unsigned")


class Expression:
    """`operation` is "load" of a view, "constant", or one of `arithmetic.OPERATIONS`. All views have one shape."""

    def __init__(self, operation: str, dtype: Any, *operands: Expression, leaf: Any = None) -> None:
        self.operation, self.dtype, self.operands, self.leaf = operation, np.dtype(dtype), operands, leaf
        self.nodes: dict[Expression, None] = {}  # all that it is made of, each after its operands
        for operand in operands:
            self.nodes.update(operand.nodes)
        self.nodes[self] = None

    @property
    def views(self) -> list[View]:
        return list(dict.fromkeys(node.leaf for node in self.nodes if node.operation == "load"))

    def through(self, change: Callable[[View], View]) -> Expression:
        """The same arithmetic on other views."""
        changed: dict[Expression, Expression] = {}
        for node in self.nodes:
            leaf = change(node.leaf) if node.operation == "load" else node.leaf
            changed[node] = Expression(node.operation, node.dtype, *(changed[x] for x in node.operands), leaf=leaf)
        return changed[self]

    def __add__(self, other: Any) -> Expression:
        return apply("add", self, other)

    def __radd__(self, other: Any) -> Expression:
        return apply("add", other, self)

    def __sub__(self, other: Any) -> Expression:
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Expression:
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> Expression:
        return apply("multiply", self, other)

    def __rmul__(self, other: Any) -> Expression:
        return apply("multiply", other, self)

    def __truediv__(self, other: Any) -> Expression:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Expression:
        return apply("divide", other, self)

    def __neg__(self) -> Expression:
        return self * -1

    def __and__(self, other: Any) -> Expression:
        return apply("and", self, other)

    def __xor__(self, other: Any) -> Expression:
        return apply("xor", self, other)

    def __rshift__(self, other: Any) -> Expression:
        """Shifts zeros in."""
        return apply("shift_right", self, other)

    def __lt__(self, other: Any) -> Expression:
        return apply("less", self, other)

    def __gt__(self, other: Any) -> Expression:
        return apply("less", other, self)


def load(view: View) -> Expression:
    return Expression("load", view.buffer.dtype, leaf=view)


def constant(value: Any, dtype: Any) -> Expression:
    """A whole number that is too large wraps around."""
    return Expression("constant", dtype, leaf=np.array(value).astype(dtype).tobytes())


def apply(operation: str, *operands: Any) -> Expression:
    """A plain number takes the type of the other operands."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expression))
    typed = [operand if isinstance(operand, Expression) else constant(operand, dtype) for operand in operands]
    return Expression(operation, np.bool_ if operation in _COMPARISONS else dtype, *typed)


def where(condition: Expression, first: Any, second: Any) -> Expression:
    pair = apply("select", first, second)
    return Expression("select", pair.dtype, condition, *pair.operands)


def cast(x: Expression, dtype: Any) -> Expression:
    if x.dtype == dtype:
        return x
    return apply("not_equal", x, 0) if dtype == np.bool_ else Expression("cast", dtype, x)
