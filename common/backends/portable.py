"""The portable back end: the vendor's calls on a CPU, and faster ways than those calls allow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

from common.backends.base import Backend, HiddenLayers
from common.backends.names import VENDOR_NAMES
from common.base.machine import threads_per_rank
from common.base.tf_compat import tf
from common.portable.api import config, extras, patches
from common.portable.api.names import MODULES
from common.portable.api.optimizers import SparseAdagrad
from common.portable.api.state import graph_state
from common.portable.engine.relu_layers import pays_off

if TYPE_CHECKING:
    from common.config.settings import Settings


class Portable(Backend):
    name = "portable"
    description = "CPU"
    iterations_per_loop = 1
    can_branch = True
    pads_exchange = False

    def __init__(self) -> None:
        patches.install()

    def vendor(self, name: str) -> Any:
        module, _, attribute = VENDOR_NAMES[name].rpartition(".")
        return MODULES[module][attribute]

    def reset(self) -> None:
        config.reset()
        patches.uninstall()

    def check(self, settings: Settings) -> list[str]:
        return []

    def session_config(self, settings: Settings, iterations_per_loop: int) -> tf.ConfigProto:
        options = tf.ConfigProto(intra_op_parallelism_threads=threads_per_rank(), inter_op_parallelism_threads=2)
        rewrites = options.graph_options.rewrite_options
        rewrites.arithmetic_optimization = rewrites.OFF  # it makes AddN, whose order of addition depends on timing
        if iterations_per_loop > 1:  # the runtime counts steps as the device does, by this option
            npu = rewrites.custom_optimizers.add(name="NpuOptimizer")
            npu.parameter_map["iterations_per_loop"].i = iterations_per_loop
        return options

    def dropout(self, x: tf.Tensor, rate: float, seed: int, stream: tf.Tensor) -> tf.Tensor:
        return x * _mask(x, rate, _seeds(seed, stream), kept=1 / (1 - rate), dropped=0.0)

    def pooling_options(self, bags: Sequence[int]) -> dict[str, Any] | None:
        """The unpooled tensor is never built."""
        return {"mxzoo_bags": bags} if max(bags) > 1 else {}

    def distinct_rows(self, table: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return graph_state().training.groups[table].distinct()

    def faster_mlp(self, net: Any, name: str, x: tf.Tensor, layers: HiddenLayers) -> tf.Tensor | None:
        rows, *_, inputs = x.shape.as_list()
        plain = layers.activation is None and not net.batch_norm and x.shape.ndims == 2
        if plain and rows is not None and pays_off(rows, [inputs, *layers.widths], layers.dropout):
            return _fused_mlp(net, name, x, layers)
        if layers.dropout and x.shape.ndims == 2:
            return _mlp_with_cheap_dropout(net, name, x, layers)
        return None

    def zero_start_adagrad(self, learning_rate: Any, epsilon: float, by_address: bool) -> Any:
        return SparseAdagrad(learning_rate, 0.0, "Adagrad", epsilon=epsilon)

    def table_report(self, table: Any) -> dict[str, Any]:
        engine = table.engine
        tiers = engine.shard.tier_report()
        return {"keys": table.size(), "largest_send_count": engine.largest_send_count, "tiers": tiers}


def _fused_mlp(net: Any, name: str, x: tf.Tensor, layers: HiddenLayers) -> tf.Tensor:
    """Layer after layer of product, bias, ReLU and dropout, in one op."""
    kernels, biases, seeds = [], [], []
    for number, shape in enumerate(zip([int(x.shape[-1]), *layers.widths], layers.widths)):
        layer = f"{name}/layer_{number}"
        kernels.append(net.variable(f"{layer}/kernel", shape, layers.kernel))
        biases.append(net.variable(f"{layer}/bias", shape[1:], layers.bias))
        seeds.append(_seeds(net.dropout_seed(layer), net.dropout_stream))
    return extras.relu_layers(x, kernels, biases, layers.dropout, tf.stack(seeds))


def _mlp_with_cheap_dropout(net: Any, name: str, x: tf.Tensor, layers: HiddenLayers) -> tf.Tensor:
    """Dropout's 1 / (1 - rate) is applied to the next kernel, which is smaller than the activations."""
    scale = 1 / (1 - layers.dropout)
    for number, units in enumerate(layers.widths):
        layer = f"{name}/layer_{number}"
        kernel = net.variable(f"{layer}/kernel", [int(x.shape[-1]), units], layers.kernel)
        x = tf.matmul(x, kernel * scale if number else kernel)
        x = tf.nn.bias_add(x, net.variable(f"{layer}/bias", [units], layers.bias))
        if net.batch_norm:
            x = net.normalize(f"{layer}/batch_norm", x)
        seeds = _seeds(net.dropout_seed(layer), net.dropout_stream)
        if layers.activation is None:  # pushing a unit far below zero drops it, at no cost to the backward pass
            x = tf.nn.relu(x + _mask(x, layers.dropout, seeds, kept=0.0, dropped=-1e30))
        else:
            x = layers.activation(net, layer, x) * _mask(x, layers.dropout, seeds, kept=1.0, dropped=0.0)
    return x * scale if layers.widths else x


def _mask(x: tf.Tensor, rate: float, seeds: tf.Tensor, kept: float, dropped: float) -> tf.Tensor:
    return extras.dropout_mask(x.shape.as_list(), rate, seeds, kept, dropped)


def _seeds(seed: int, stream: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.constant(seed, tf.int64), stream])
