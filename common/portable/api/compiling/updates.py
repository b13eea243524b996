"""TensorFlow's ops that change variables. Each gives the new values in turn, and may read one that it has given."""

from __future__ import annotations

import operator
from typing import Callable, Iterator, Tuple

from common.portable.api.compiling.formulas import sqrt
from common.portable.api.compiling.rules import Node, NoRule
from common.portable.compiler.operations import Tensor, elementwise

Changes = Iterator[Tuple[Tensor, Tensor]]  # a variable, and its new value


def _assign(node: Node) -> Changes:
    if node.tensor().shape != node.tensor(1).shape:
        raise NoRule
    yield node.tensor(), node.tensor(1)


def _in_place(operation: Callable[..., object]) -> Callable[[Node], Changes]:
    return lambda node: iter([(node.tensor(), elementwise(operation, *node.tensors()))])  # type: ignore[arg-type]


def _gradient_descent(node: Node) -> Changes:
    yield node.floats(), elementwise(lambda weights, rate, gradient: weights - rate * gradient, *node.tensors())


def _adam(node: Node) -> Changes:
    weights, mean, square, beta1_power, beta2_power, rate, beta1, beta2, epsilon, gradient = node.tensors()
    if node["use_nesterov"]:
        raise NoRule
    step = elementwise(
        lambda rate, first, second: rate * sqrt(1 - second) / (1 - first), rate, beta1_power, beta2_power
    )
    yield mean, elementwise(lambda m, g, beta: m + (g - m) * (1 - beta), mean, gradient, beta1)
    yield square, elementwise(lambda v, g, beta: v + (g * g - v) * (1 - beta), square, gradient, beta2)
    yield weights, elementwise(lambda w, m, v, a, e: w - m * a / (sqrt(v) + e), weights, mean, square, step, epsilon)


UPDATES: dict[str, Callable[[Node], Changes]] = {
    "Assign": _assign,
    "AssignAdd": _in_place(operator.add),
    "AssignSub": _in_place(operator.sub),
    "ApplyGradientDescent": _gradient_descent,
    "ApplyAdam": _adam,
}
