"""Training a stack of dense layers, with each block of rows taken as far as it can go while it is in a core's cache.

A block goes through all layers at once. Only batch norm makes it wait for the other blocks, so each block's work is a
generator, which yields where it must wait.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from common.portable.engine import activations, products
from common.portable.engine.activations import OF_DICE_BIAS, OF_SCALE, OF_SHIFT, OF_SLOPE, PULL, SCALE, SHIFT, SLOPE
from common.portable.engine.dropout import NO_DROPOUT, mask_key
from common.portable.engine.lanes import WIDE
from common.portable.engine.memory import aligned_empty
from common.portable.engine.threads import for_each_block, thread_count
from common.portable.engine.tiles import TILE_ROWS

_NORM_EPSILON, _DICE_EPSILON = 1e-3, 1e-8  # as the ordinary ops have them
_NONE = np.empty(0, np.float32)
_BLOCK_FLOATS = 110_000  # in a block's widest layer; several such fit a core's second cache
_WORTH_A_TASK = 1 << 21  # multiplications
_TASKS = 8  # each has a gradient of its own for every weight, so there are more only for more threads


class Weights(NamedTuple):
    """A layer's variables, or their gradients."""

    kernel: Any
    bias: Any = None
    gamma: Any = None  # with `beta`, for batch norm
    beta: Any = None
    slope: Any = None  # of each unit below zero, if it is learned


class Layer(NamedTuple):
    weights: Weights
    activation: str | None = None  # "relu", "prelu", or "dice", which cannot go with batch norm
    dropout: float = 0.0
    seed: Any = None  # of the dropout: a pair of int64

    @property
    def measures(self) -> bool:
        """Whether it needs the batch's mean and variance."""
        return self.weights.gamma is not None or self.activation == "dice"

    @property
    def is_plain_relu(self) -> bool:
        return self.activation == "relu" and not self.measures


class _Blocks:
    """How a batch's rows are cut up. A task is neighbouring blocks, which one thread takes in order."""

    def __init__(self, rows: int, kernels: Sequence[np.ndarray]) -> None:
        most = max(thread_count(), min(max(rows // 256, 2), _TASKS))
        self.tasks = max(min(most, rows * sum(kernel.size for kernel in kernels) // _WORTH_A_TASK), 1)
        fitting = max(_BLOCK_FLOATS // max(max(kernel.shape) for kernel in kernels), 128)
        self.per_task = max(-(-rows // (self.tasks * fitting)), 1)
        size = max(-(-rows // (self.tasks * self.per_task * TILE_ROWS)), 1) * TILE_ROWS
        self.rows = [slice(start, start + size) for start in range(0, rows, size)]
        self.tasks = -(-len(self.rows) // self.per_task)

    def run(self, work: Callable[[int, slice], Iterator[None]], after_waits: Sequence[Callable[[], None]]) -> None:
        """`work(block, rows)` yields once for each of `after_waits`, which is called when all blocks have."""
        blocks = [work(number, rows) for number, rows in enumerate(self.rows)]

        def advance(task: slice) -> None:
            for block in blocks[task]:
                next(block, None)

        for after_wait in after_waits:
            for_each_block(advance, len(blocks), self.per_task)
            after_wait()
        for_each_block(advance, len(blocks), self.per_task)


class _Stage:
    """A layer in one step, with what the backward pass needs of each block."""

    def __init__(self, layer: Layer, blocks: int, halved: bool) -> None:
        self.weights = weights = layer.weights
        self.width = width = weights.kernel.shape[1]
        self.padded_width = width + -width % WIDE
        self.measures, self.is_plain_relu, self.is_dice = (
            layer.measures,
            layer.is_plain_relu,
            layer.activation == "dice",
        )
        self.key = mask_key(layer.dropout, layer.seed) if layer.dropout else NO_DROPOUT
        self.boost = np.float32(1 / (1 - layer.dropout))
        self.panels = products.pack(weights.kernel, halved)
        self.units = np.zeros((4, width), np.float32)
        self.units[SCALE] = 1
        if layer.activation != "relu":
            self.units[SLOPE] = 1 if weights.slope is None else weights.slope
        if weights.bias is not None:
            self.units[SHIFT] = weights.bias
        self.inputs: dict[int, np.ndarray] = {}
        self.products: dict[int, np.ndarray] = {}  # the outputs take their place in a plain ReLU layer
        if self.measures:
            self.moments = np.zeros((blocks, 2, self.padded_width), np.float32)

    def normalize(self, block_shares: np.ndarray) -> None:
        scaling = (
            (_NONE, _NONE, _DICE_EPSILON) if self.is_dice else (self.weights.gamma, self.weights.beta, _NORM_EPSILON)
        )
        found = activations.join_moments(self.moments, block_shares, *scaling, self.units)
        self.mean, self.variance, self.precision = found


class Forward:
    """One step's forward pass. `row_weights` are for batch norm, and `halved` has products take bfloat16 factors."""

    def __init__(self, x: np.ndarray, layers: Sequence[Layer], row_weights: np.ndarray, halved: bool) -> None:
        self.blocks, self.halved = _Blocks(len(x), [layer.weights.kernel for layer in layers]), halved
        self.stages = [_Stage(layer, len(self.blocks.rows), halved) for layer in layers]
        self.x, self.output = x, aligned_empty((len(x), self.stages[-1].width))
        waits = []
        if any(stage.measures for stage in self.stages):
            self.shares = row_weights / np.float32(max(row_weights.sum(), 1))
            by_block = np.add.reduceat(self.shares, [rows.start for rows in self.blocks.rows])
            waits = [lambda stage=stage: stage.normalize(by_block) for stage in self.stages if stage.measures]
        self.blocks.run(self._block, waits)

    @property
    def outputs(self) -> list[np.ndarray]:
        """The last layer's, then the batch's mean and variance for each layer that measures them."""
        return [self.output, *(x for stage in self.stages if stage.measures for x in (stage.mean, stage.variance))]

    def backward(self, gradient: np.ndarray) -> _Backward:
        return _Backward(self, gradient)

    def _block(self, number: int, rows: slice) -> Iterator[None]:
        x = self.x[rows]
        for stage in self.stages:
            out = self.output[rows] if stage is self.stages[-1] else np.empty((len(x), stage.width), np.float32)
            product = out if stage.is_plain_relu else np.empty(out.shape, np.float32)
            products.multiply(x, stage.panels, product, False, self.halved)
            stage.inputs[number], stage.products[number] = x, product
            if stage.measures:
                activations.measure(product, self.shares[rows], stage.moments[number])
                yield
            activate = activations.dice if stage.is_dice else activations.activate
            activate(product, stage.units, rows.start, stage.key, stage.boost, out)
            x = out


class _StageBack:
    def __init__(self, stage: _Stage, blocks: _Blocks, halved: bool) -> None:
        self.stage = stage
        self.panels = products.pack_transposed(stage.weights.kernel, halved)
        self.sums = np.zeros((len(blocks.rows), PULL + 1, stage.padded_width), np.float32)
        self.of_kernel = aligned_empty((blocks.tasks, *stage.weights.kernel.shape))

    def join(self) -> None:
        self.totals = np.zeros((PULL + 1, self.stage.width), np.float32)
        activations.join_sums(self.sums, self.stage.precision if self.stage.measures else _NONE, self.totals)

    def gradients(self) -> list[np.ndarray]:
        """Of the weights that the layer has."""
        stage, (of_kernel, *parts) = self.stage, self.of_kernel
        for part in parts:
            of_kernel += part
        if not stage.measures:
            self.join()
        totals = self.totals
        of_bias = totals[OF_DICE_BIAS if stage.measures else OF_SHIFT]  # under batch norm that row stays zero
        found = Weights(of_kernel, of_bias, totals[OF_SCALE], totals[OF_SHIFT], totals[OF_SLOPE])
        return [gradient for gradient, weight in zip(found, stage.weights) if weight is not None]


class _Backward:
    """From the gradient of a forward pass's output. It leaves that pass as it is, so there can be several."""

    def __init__(self, forward: Forward, gradient: np.ndarray) -> None:
        self._forward, self._gradient = forward, gradient
        self._stages = [_StageBack(stage, forward.blocks, forward.halved) for stage in reversed(forward.stages)]
        self.of_inputs = [aligned_empty(forward.x.shape)]
        forward.blocks.run(self._block, [back.join for back in self._stages if back.stage.measures])

    def of_weights(self) -> list[np.ndarray]:
        return [gradient for back in reversed(self._stages) for gradient in back.gradients()]

    def _block(self, number: int, rows: slice) -> Iterator[None]:
        forward, gradient = self._forward, self._gradient[rows]
        task, earlier_blocks = divmod(number, forward.blocks.per_task)
        for back in self._stages:
            stage, sums = back.stage, back.sums[number]
            x, product = stage.inputs[number], stage.products[number]
            incoming = gradient
            if back is self._stages[0]:  # which is TensorFlow's, and must stay as it is
                gradient = np.empty(incoming.shape, np.float32)
            if stage.is_plain_relu:
                activations.relu_back(incoming, product, stage.boost, sums, gradient)
            else:
                go_back = activations.dice_back if stage.is_dice else activations.activate_back
                go_back(incoming, product, stage.units, rows.start, stage.key, stage.boost, sums, gradient)
            if stage.measures:
                yield
                activations.normalize_back(gradient, product, stage.units, forward.shares[rows], back.totals)
            products.multiply_transposed(x, gradient, back.of_kernel[task], earlier_blocks > 0, forward.halved)
            of_x = self.of_inputs[0][rows] if back is self._stages[-1] else np.empty(x.shape, np.float32)
            products.multiply(gradient, back.panels, of_x, False, forward.halved)
            gradient = of_x
