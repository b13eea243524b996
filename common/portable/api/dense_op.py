"""A stack of dense layers as one node of a training graph, with its gradients."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np

from common.base.tf_compat import tf
from common.portable.api.host_ops import host_op
from common.portable.engine.dense_layers import Backward, Forward, Layer, Weights

Plain = Callable[[tf.Tensor], tf.Tensor]


class DenseOp:
    """The layers' weights are variables, and each seed is a number, which is paired with the step's stream.

    `plain` builds the same layers from ordinary ops. It is called only for the gradient of a gradient.
    """

    def __init__(self, layers: Sequence[Layer], halved: bool, plain: Plain) -> None:
        self._layers, self._halved, self._plain = layers, halved, plain
        self._variables = [variable for layer in layers for variable in layer.weights if variable is not None]
        self._last: Any = None  # forward pass

    def apply(self, x: tf.Tensor, row_weights: tf.Tensor, stream: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The output, and the mean and the variance of each layer with batch norm."""
        shapes = [self._output_shape(x)]
        for layer in self._layers:
            if layer.weights.gamma is not None:
                shapes += [layer.weights.gamma.shape] * 2
        statistics: list[tf.Tensor] = []

        @tf.custom_gradient
        def differentiable(*inputs: tf.Tensor) -> Any:
            described = [(tf.float32, shape) for shape in shapes]
            output, *statistics[:] = host_op(self._run, [row_weights, stream, *inputs], described, "dense_layers")
            return output, lambda incoming: self._gradients(tf.convert_to_tensor(incoming), output, inputs)

        return differentiable(x, *map(tf.convert_to_tensor, self._variables)), statistics

    def _output_shape(self, x: tf.Tensor) -> tf.TensorShape:
        return x.shape[:1].concatenate(self._layers[-1].weights.kernel.shape[1:])

    def _run(self, row_weights: np.ndarray, stream: np.ndarray, x: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
        self._last = None  # frees the last step's memory for this one
        self._last = Forward(x, self._with_values(values, int(stream)), row_weights, self._halved)
        return [self._last.output, *self._last.statistics]

    def _with_values(self, values: Iterable[np.ndarray], stream: int) -> list[Layer]:
        remaining = iter(values)
        return [
            Layer(Weights(*[None if v is None else next(remaining) for v in weights]), relu, dropout, (seed, stream))
            for weights, relu, dropout, seed in self._layers
        ]

    def _gradients(self, incoming: tf.Tensor, output: tf.Tensor, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        unfinished: list[Backward] = []

        def of_x(incoming: np.ndarray, _: np.ndarray) -> np.ndarray:
            unfinished[:] = [Backward(self._last, incoming)]
            return unfinished[0].of_x

        def of_weights() -> list[np.ndarray]:
            found = zip(self._layers, unfinished.pop().of_weights())
            return [g for layer, gradients in found for v, g in zip(layer.weights, gradients) if v is not None]

        # As an input, the output is waited for, even by a constant gradient, and TensorFlow does not reuse its memory.
        described = [(tf.float32, tensor.shape) for tensor in inputs]
        first = host_op(of_x, [incoming, output], described[:1], "dense_layers_backward")
        with tf.control_dependencies(first):
            others = host_op(of_weights, [], described[1:], "dense_layers_weights")
        return [
            *self._twice_differentiable(first, 0, incoming, inputs),
            *self._twice_differentiable(others, 1, incoming, inputs),
        ]

    def _twice_differentiable(
        self, gradients: list[tf.Tensor], start: int, incoming: tf.Tensor, inputs: Sequence[tf.Tensor]
    ) -> list[tf.Tensor]:
        """For a loss that holds gradients, such as a penalty on them. These are of the inputs from `start` on."""

        def second_order(*of_gradients: tf.Tensor) -> list[Any]:
            seed, x = leaves = [tf.identity(incoming), tf.identity(inputs[0])]
            wanted = [x, *self._variables][start : start + len(gradients)]
            again = tf.gradients(self._plain(x), wanted, seed, stop_gradients=leaves)
            return tf.gradients(again, [*leaves, *self._variables], list(of_gradients), stop_gradients=leaves)  # type: ignore[no-any-return]

        return list(tf.custom_gradient(lambda *_: (gradients, second_order))(incoming, *inputs))
