"""The Ascend back end: the vendor's packages. A rehearsal under `mxzoo run` runs every line of it."""

from __future__ import annotations

import importlib
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.backends.base import Backend
from common.backends.names import VENDOR_NAMES, vendor_path
from common.base.errors import RunError, UserError
from common.base.tf_compat import tf
from common.portable.engine.communicator import world

if TYPE_CHECKING:
    from common.config.settings import Settings

_IS_TF_2 = not tf.__version__.startswith("1.")


class Ascend(Backend):
    name = "ascend"
    iterations_per_loop = 10
    # The vendor's optimizers read the step's keys from queues, so a step that left them out would put every later
    # gradient on the wrong rows. Graphs with dynamic shapes cannot hold a branch at all.
    can_branch = False
    pads_exchange = True

    def __init__(self) -> None:
        try:
            for name in VENDOR_NAMES:
                path = vendor_path(name, _IS_TF_2)
                self.vendor(name)
            if _IS_TF_2:  # this loads the adapter, as the import alone does on TensorFlow 1
                path = "npu_device.compat"
                importlib.import_module(path).enable_v1()
        except Exception as error:
            raise RunError(
                f"mx_rec is installed, but {path} cannot be loaded: {type(error).__name__}: {error}. "
                "Mend the install (see `mxzoo doctor`), or pass --backend portable to train on the CPU"
            ) from error
        self.emulated = self.vendor("init").__module__.startswith("common.portable")
        self.description = "the vendor's names on the portable runtime, no NPU" if self.emulated else "NPU"

    def vendor(self, name: str) -> Any:
        module, _, attribute = vendor_path(name, _IS_TF_2).rpartition(".")
        return getattr(importlib.import_module(module), attribute)

    def reset(self) -> None:
        """Nothing can be undone: the vendor's `init` is for once in a process."""

    def check(self, settings: Settings) -> list[str]:
        if settings.padding_key:
            raise UserError(
                "--padding-key cannot work on Ascend: the vendor's create_table drops padding_keys_len, so each step "
                "could exchange only one key. Leave the flag out, or pass --backend portable"
            )
        if settings.default_value and settings.multi_lookup and settings.graph_mode:
            raise UserError(
                "on Ascend, --default-value cannot go with --multi-lookup in graph mode: the vendor drops the value "
                "when it merges the lookups. Leave one of the two out"
            )
        if settings.optimizer == "adagrad" and settings.cache_mode != "HBM":
            raise UserError(
                f"on Ascend, adagrad cannot go with CACHE_MODE={settings.cache_mode}: the vendor's Adagrad keeps its "
                "accumulator outside the table, so it cannot swap it with the rows. Choose adam, ftrl or sgd, or HBM"
            )
        warnings = []
        if settings.optimizer == "ftrl":
            warnings.append(
                "the vendor's FTRL adds a term that the paper subtracts, so an NPU trains other weights than a CPU"
            )
        if settings.mixed_precision:
            warnings.append("--mixed-precision is for CPUs, so the graph stays in float32; an NPU has --precision-mode")
        return warnings

    def start_device(self) -> list[str]:
        """Overflow must give infinity, for the step's guard to see it. The adapter only logs a failure to set that."""
        plugin = self.vendor("npu_plugin")
        plugin.set_device_sat_mode(1)
        if not hasattr(plugin, "is_inf_nan_enabled") or plugin.is_inf_nan_enabled():  # older adapters cannot tell
            return []
        return [
            "this NPU clamps an overflow to the largest number, so a step that overflows is not skipped; "
            "keep --loss-scale low, or pass --precision-mode must_keep_origin_dtype"
        ]

    def table_initializer(self, stddev: float, seed: int) -> Any:
        """The vendor's host code replaces an initializer whose class it does not know by one with a deviation of 1."""
        if not _IS_TF_2:
            return super().table_initializer(stddev, seed)
        import tensorflow as tf_2

        if not stddev:
            return tf_2.constant_initializer(0.0)

        # `create_table` accepts only TensorFlow's classes, and the host knows only Keras's truncated normal.
        # That is one of TensorFlow's only if Keras was first loaded after `enable_v1`.
        known = tf_2.keras.initializers.TruncatedNormal
        if not issubclass(known, tf.truncated_normal_initializer):
            known = type("TruncatedNormal", (tf.truncated_normal_initializer, known), {})
        return known(stddev=stddev, seed=seed)

    def session_config(self, settings: Settings, iterations_per_loop: int) -> tf.ConfigProto:
        options = {
            "use_off_line": True,
            "enable_data_pre_proc": True,
            "mix_compile_mode": False,
            "hcom_parallel": False,
            "min_group_size": True,  # upstream sets this one through the boolean field
            "iterations_per_loop": iterations_per_loop,
            "op_execute_timeout": 2000,
            "precision_mode": settings.precision_mode,
            "HCCL_algorithm": "level0:fullmesh;level1:fullmesh",
            "stream_max_parallel_num": "DNN_VM_AICPU:3,AIcoreEngine:3",
            "op_precision_mode": _existing(settings.op_precision_file),
            "fusion_switch_file": _existing(settings.fusion_switch_file),
        }
        config = tf.ConfigProto()
        rewrites = config.graph_options.rewrite_options
        rewrites.remapping = rewrites.OFF
        rewrites.memory_optimization = rewrites.NO_MEM_OPT
        npu = rewrites.custom_optimizers.add(name="NpuOptimizer")
        for name, value in options.items():
            if isinstance(value, str):
                npu.parameter_map[name].s = value.encode()
            elif value is not None:
                setattr(npu.parameter_map[name], "b" if isinstance(value, bool) else "i", value)
        return config

    def dropout(self, x: tf.Tensor, rate: float, seed: int, stream: tf.Tensor) -> tf.Tensor:
        """The NPU lists no random op that takes its seed from a tensor, so masks do not follow from the step."""
        own_seed = zlib.crc32(f"{seed} {world().rank}".encode()) >> 1
        kept = tf.random.uniform(x.shape.as_list(), seed=own_seed) >= rate
        return x * (tf.cast(kept, tf.float32) * (1 / (1 - rate)))


def _existing(path: str | None) -> str | None:
    if path and not Path(path).is_file():
        raise UserError(f"{path} does not exist")
    return str(Path(path).resolve()) if path else None
