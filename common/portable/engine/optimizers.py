"""Sparse update rules. A row holds its weights and then each slot, side by side, so one fetch serves them all.

Every kernel takes the table's rows, the place of each key (negative: skip), its summed gradient and the
hyperparameters, as float32 in the order that the kernel unpacks them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from common.jit import kernel
from common.portable.engine.intrinsics import AHEAD, prefetch_floats


class Slot(NamedTuple):
    name: str  # also its directory in a checkpoint
    initial_value: float


@kernel
def sgd(rows: np.ndarray, places: np.ndarray, gradients: np.ndarray, hyper: np.ndarray) -> None:
    """w -= lr (g + decay w)"""
    lr, decay = hyper
    count, dim = gradients.shape
    for n in range(count):
        if n + AHEAD < count:
            prefetch_floats(rows, places[n + AHEAD], dim)
        if places[n] >= 0:
            w, g = rows[places[n]], gradients[n]
            for c in range(dim):
                w[c] -= lr * (g[c] + decay * w[c])


@kernel
def adagrad(rows: np.ndarray, places: np.ndarray, gradients: np.ndarray, hyper: np.ndarray) -> None:
    """a += g²; w -= lr g / (sqrt(a + inner) + outer)"""
    lr, inner, outer = hyper
    count, dim = gradients.shape
    for n in range(count):
        if n + AHEAD < count:
            prefetch_floats(rows, places[n + AHEAD], 2 * dim)
        if places[n] >= 0:
            row, g = rows[places[n]], gradients[n]
            w, a = row[:dim], row[dim:]
            for c in range(dim):
                total = a[c] + g[c] * g[c]
                a[c] = total
                w[c] -= lr * g[c] / (np.sqrt(total + inner) + outer)


@kernel
def lazy_adam(rows: np.ndarray, places: np.ndarray, gradients: np.ndarray, hyper: np.ndarray) -> None:
    """Adam on the rows of the step alone; `lr` already holds the bias correction."""
    lr, beta1, beta2, epsilon = hyper
    one = np.float32(1)
    count, dim = gradients.shape
    for n in range(count):
        if n + AHEAD < count:
            prefetch_floats(rows, places[n + AHEAD], 3 * dim)
        if places[n] >= 0:
            row, g = rows[places[n]], gradients[n]
            w, m, v = row[:dim], row[dim:], row[2 * dim :]
            for c in range(dim):
                momentum = beta1 * m[c] + (one - beta1) * g[c]
                velocity = beta2 * v[c] + (one - beta2) * g[c] * g[c]
                m[c], v[c] = momentum, velocity
                w[c] -= lr * momentum / (np.sqrt(abs(velocity)) + epsilon)


@kernel
def ftrl(rows: np.ndarray, places: np.ndarray, gradients: np.ndarray, hyper: np.ndarray) -> None:
    """FTRL-Proximal (McMahan et al., 2013), with the paper's sign and TensorFlow's shrinkage."""
    lr, power, l1, l2, shrinkage = hyper
    two = np.float32(2)
    count, dim = gradients.shape
    for n in range(count):
        if n + AHEAD < count:
            prefetch_floats(rows, places[n + AHEAD], 3 * dim)
        if places[n] >= 0:
            row, g = rows[places[n]], gradients[n]
            w, accumulator, z = row[:dim], row[dim:], row[2 * dim :]
            for c in range(dim):
                before = accumulator[c] ** -power
                accumulator[c] += g[c] * g[c]
                after = accumulator[c] ** -power
                z[c] += g[c] + two * shrinkage * w[c] - (after - before) / lr * w[c]
                w[c] = (np.sign(z[c]) * l1 - z[c]) / (after / lr + two * l2) if abs(z[c]) > l1 else 0
