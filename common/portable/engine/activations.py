"""All that lies between two matrix products, in one pass each way: bias or batch norm, activation and dropout.

With y = (product - centre) * scale + shift, a unit gives y where that is positive and slope * y elsewhere. `units`
holds those four as its rows, in that order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from common.base.jit import kernel
from common.portable.engine.dropout import kept_lanes
from common.portable.engine.lanes import WIDE, add_to, by_sign, exp, load_wide, store

CENTRE, SCALE, SHIFT, SLOPE = range(4)
OF_SHIFT, OF_SCALE, OF_SLOPE, OF_DICE_BIAS = range(4)  # rows of `sums`: the gradients of those
PULL = 4  # one more row: what flows back through the variance, for each unit of distance from the mean


@kernel
def activate(
    products: np.ndarray, units: np.ndarray, first_row: int, key: Any, boost: np.float32, out: np.ndarray
) -> None:
    """Dropout is as `keep_mask` has it, and `boost` multiplies what it keeps. `out` may be `products`."""
    rows, width = products.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            centred = load_wide(products, row, c, left) - load_wide(units, CENTRE, c, left)
            y = centred * load_wide(units, SCALE, c, left) + load_wide(units, SHIFT, c, left)
            y = by_sign(y, y, y * load_wide(units, SLOPE, c, left))
            if key[2]:
                y = y * kept_lanes((first_row + row) * width + c, key[0], key[1], key[2], boost)
            store(out, row, c, left, y)


@kernel
def activate_back(
    gradient: np.ndarray,
    products: np.ndarray,
    units: np.ndarray,
    first_row: int,
    key: Any,
    boost: np.float32,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """The gradient of y, from that of the output. Adds to `sums`, whose rows are filled up to whole vectors."""
    rows, width = products.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            centred = load_wide(products, row, c, left) - load_wide(units, CENTRE, c, left)
            y = centred * load_wide(units, SCALE, c, left) + load_wide(units, SHIFT, c, left)
            incoming = load_wide(gradient, row, c, left)
            if key[2]:
                incoming = incoming * kept_lanes((first_row + row) * width + c, key[0], key[1], key[2], boost)
            of_y = by_sign(y, incoming, incoming * load_wide(units, SLOPE, c, left))
            add_to(sums, OF_SHIFT, c, WIDE, of_y)
            add_to(sums, OF_SCALE, c, WIDE, of_y * centred)
            add_to(sums, OF_SLOPE, c, WIDE, by_sign(y, np.float32(0), incoming * y))
            store(out, row, c, left, of_y)


@kernel
def relu_back(gradient: np.ndarray, outputs: np.ndarray, boost: np.float32, sums: np.ndarray, out: np.ndarray) -> None:
    """As `activate_back` for a bias and a ReLU, where the outputs show which units were active and kept."""
    rows, width = outputs.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            of_y = by_sign(load_wide(outputs, row, c, left), load_wide(gradient, row, c, left) * boost, np.float32(0))
            add_to(sums, OF_SHIFT, c, WIDE, of_y)
            store(out, row, c, left, of_y)


@kernel
def dice(products: np.ndarray, units: np.ndarray, first_row: int, key: Any, boost: np.float32, out: np.ndarray) -> None:
    """As `activate`, but x (p + (1 - p) slope), with x = product + shift and p = sigmoid((product - centre) scale)."""
    rows, width = products.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            product, slope = load_wide(products, row, c, left), load_wide(units, SLOPE, c, left)
            p = 1 / (1 + exp((load_wide(units, CENTRE, c, left) - product) * load_wide(units, SCALE, c, left)))
            y = (product + load_wide(units, SHIFT, c, left)) * (p + (1 - p) * slope)
            if key[2]:
                y = y * kept_lanes((first_row + row) * width + c, key[0], key[1], key[2], boost)
            store(out, row, c, left, y)


@kernel
def dice_back(
    gradient: np.ndarray,
    products: np.ndarray,
    units: np.ndarray,
    first_row: int,
    key: Any,
    boost: np.float32,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """As `activate_back`. What bypasses the sigmoid is divided by the scale, which `normalize_back` undoes."""
    rows, width = products.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            product, slope = load_wide(products, row, c, left), load_wide(units, SLOPE, c, left)
            centred, scale = product - load_wide(units, CENTRE, c, left), load_wide(units, SCALE, c, left)
            p, x = 1 / (1 + exp(0 - centred * scale)), product + load_wide(units, SHIFT, c, left)
            incoming = load_wide(gradient, row, c, left)
            if key[2]:
                incoming = incoming * kept_lanes((first_row + row) * width + c, key[0], key[1], key[2], boost)
            of_slope, bypassing = incoming * x * (1 - p), incoming * (p + (1 - p) * slope)
            of_normalized = of_slope * p * (1 - slope)
            add_to(sums, OF_SHIFT, c, WIDE, of_normalized)
            add_to(sums, OF_SCALE, c, WIDE, of_normalized * centred)
            add_to(sums, OF_SLOPE, c, WIDE, of_slope)
            add_to(sums, OF_DICE_BIAS, c, WIDE, bypassing)
            store(out, row, c, left, of_normalized + bypassing / scale)


@kernel
def measure(products: np.ndarray, shares: np.ndarray, moments: np.ndarray) -> None:
    """Into zeros: the rows' weighted mean, and their weighted squares about it."""
    rows, width = products.shape
    total = shares.sum()
    for row in range(rows if total else 0):
        for c in range(0, width, WIDE):
            add_to(moments, 0, c, WIDE, load_wide(products, row, c, width - c) * (shares[row] / total))
    for row in range(rows):
        for c in range(0, width, WIDE):
            centred = load_wide(products, row, c, width - c) - load_wide(moments, 0, c, WIDE)
            add_to(moments, 1, c, WIDE, centred * centred * shares[row])


@kernel
def join_moments(
    parts: np.ndarray, shares: np.ndarray, gamma: np.ndarray, beta: np.ndarray, epsilon: float, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From `measure` of each block and its share of the rows: mean, variance and 1 / deviation of product plus bias.

    `units` comes with the bias as its shift, and leaves set up for batch norm; for Dice if `gamma` is empty.
    """
    width = units.shape[1]
    mean, variance, precision = np.empty(width, np.float32), np.empty(width, np.float32), np.empty(width, np.float32)
    for unit in range(width):
        centre = squares = 0.0
        for block in range(len(parts)):
            centre += np.float64(shares[block]) * parts[block, 0, unit]
        for block in range(len(parts)):
            squares += parts[block, 1, unit] + shares[block] * (parts[block, 0, unit] - centre) ** 2
        mean[unit], variance[unit], precision[unit] = (
            centre + units[SHIFT, unit],
            squares,
            1 / np.sqrt(squares + epsilon),
        )
        units[CENTRE, unit], units[SCALE, unit] = centre, precision[unit]
        if len(gamma):  # batch norm cancels the bias, which so only moves the mean that scoring will subtract
            units[SCALE, unit], units[SHIFT, unit] = gamma[unit] * precision[unit], beta[unit]
    return mean, variance, precision


@kernel
def join_sums(parts: np.ndarray, precision: np.ndarray, totals: np.ndarray) -> None:
    """Adds the blocks' `sums` to `totals`. With a `precision`, the scale's gradient becomes that of gamma."""
    for block in range(len(parts)):
        for row in range(len(totals)):
            for unit in range(totals.shape[1]):
                totals[row, unit] += parts[block, row, unit]
    for unit in range(len(precision)):
        totals[OF_SCALE, unit] *= precision[unit]
        totals[PULL, unit] = totals[OF_SCALE, unit] * precision[unit]


@kernel
def normalize_back(
    gradient: np.ndarray, products: np.ndarray, units: np.ndarray, shares: np.ndarray, totals: np.ndarray
) -> None:
    """From the gradient of y to that of the products, in place. `totals` are those of `join_sums`."""
    rows, width = products.shape
    for row in range(rows):
        for c in range(0, width, WIDE):
            left = width - c
            centred = load_wide(products, row, c, left) - load_wide(units, CENTRE, c, left)
            pull = load_wide(totals, OF_SHIFT, c, left) + centred * load_wide(totals, PULL, c, left)
            of_y = load_wide(gradient, row, c, left)
            store(gradient, row, c, left, (of_y - pull * shares[row]) * load_wide(units, SCALE, c, left))
