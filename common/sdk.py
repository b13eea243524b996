"""The one door to mx_rec and npu_bridge: the vendor's packages, or the portable runtime.

    from common import sdk
    sdk.select("auto")
    sdk.init(use_dynamic=False)
    table = sdk.create_table(...)

Every name in VENDOR_NAMES is an attribute of this module. All that differs between the back ends is a member of
`sdk.current()`, a `Backend`. Importing this module is cheap.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

from common import backends
from common.backends import BACKENDS as BACKENDS
from common.backends import current as current
from common.backends import reset as reset
from common.backends.names import VENDOR_NAMES as VENDOR_NAMES

if TYPE_CHECKING:
    from common.portable.engine.communicator import Communicator


def __getattr__(name: str) -> Any:
    if name not in VENDOR_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return current().vendor(name)


def select(requested: str = "auto") -> str:
    """Load a back end and return its name. A vendor install that is there but broken is an error."""
    return backends.select(requested).name


def world() -> Communicator:
    """The ranks, for collectives between hosts' processes. Both back ends start them through Open MPI."""
    from common.portable.engine.communicator import world

    return world()


# For users' own scripts, which may steer by the back end. The zoo asks `current()` to do the work instead.


def backend() -> str:
    return current().name


def is_portable() -> bool:
    return backend() == "portable"


def is_emulated() -> bool:
    """Whether the vendor's names lead to the portable runtime, as they do under `mxzoo run`."""
    return current().emulated


def zero_start_adagrad(learning_rate: Any, epsilon: float, by_address: bool) -> Any:
    return current().zero_start_adagrad(learning_rate, epsilon, by_address)


def table_report(table: Any) -> dict[str, Any]:
    return current().table_report(table)


def dropout_mask(shape: list[int], rate: float, seed: Any, kept: float, dropped: float) -> Any:
    """`dropped` with probability `rate`, else `kept`, as a function of a seed of two int64.

    On Ascend this takes an op that the NPU does not list, so prefer `current().dropout`.
    """
    from common.base.tf_compat import tf

    if not is_portable():
        return tf.where(tf.random.stateless_uniform(shape, seed) >= rate, tf.fill(shape, kept), tf.fill(shape, dropped))
    from common.portable.api import extras

    return extras.dropout_mask(shape, rate, seed, kept, dropped)


def fuses_relu_layers(rows: int | None, widths: Sequence[int], dropout: float) -> bool:
    """Whether `relu_layers` is there, and faster than uncompiled ops, for these widths of an input and its layers."""
    if not is_portable() or rows is None:
        return False
    from common.portable.engine.relu_layers import pays_off

    return pays_off(rows, widths, dropout)


# The rest is for the portable runtime alone.


def relu_layers(x: Any, kernels: Sequence[Any], biases: Sequence[Any], dropout: float, seeds: Any) -> Any:
    """Layer after layer of product, bias, ReLU and dropout, in one op. Each layer has a seed, as `dropout_mask` has."""
    from common.portable.api import extras

    return extras.relu_layers(x, kernels, biases, dropout, seeds)


def pooled_lookup(table: Any, ids: Any, bags: Sequence[int], **options: Any) -> Any:
    """`sparse_lookup` of [n, sum(bags)] ids, each bag summed: [n, len(bags), dim]. Never builds the unpooled tensor."""
    return current().vendor("sparse_lookup")(table, ids, mxzoo_bags=bags, **options)


def save_tables(tables: Sequence[Any], directory: Path, delta: bool) -> dict[Path, list[Any]]:
    from common.portable.engine import storage

    return storage.save_tables([table.engine for table in tables], directory, delta)


def load_table(table: Any, directory: Path, **options: Any) -> None:
    from common.portable.engine import storage

    storage.load_table(table.engine, directory, **options)


def mark_saved(table: Any) -> None:
    """The next delta holds what changes from now on."""
    table.engine.shard.mark_saved()


def clear_table(table: Any) -> None:
    table.engine.shard.clear()
