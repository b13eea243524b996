"""The vendor's import paths, current and old, and what each one holds here."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from common.portable.api import (
    collectives,
    config,
    constants,
    feature_process,
    features,
    lookup,
    npu,
    optimizer_factories,
    optimizers,
    pipeline,
    saver,
    session,
    tables,
)
from common.portable.api.checks import MissingAttributeError


def _pick(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


class _Namespace(SimpleNamespace):
    """Stands for a module that scripts take from another one."""

    def __getattr__(self, name: str) -> Any:
        raise MissingAttributeError(f"the portable runtime does not implement {name!r}; it has {', '.join(vars(self))}")


_INITIALIZE = _pick(config, "init", "terminate_config_initializer", "ConfigInitializer")
_VARIABLE = _pick(tables, "get_dense_and_sparse_variable")
_OPS = _pick(feature_process, "import_host_pipeline_ops")
_RANKS = _pick(config, "get_rank_id", "get_rank_size", "get_local_rank_size", "get_device_id")
_COLLECTIVES = _pick(collectives, "allreduce", "allgather", "broadcast")
_UTIL = _pick(session, "set_iteration_per_loop")
_PLUGIN = _pick(npu, "set_device_sat_mode")
_ADAPTER = {"hccl_ops": _Namespace(**_COLLECTIVES), "npu_ops": _Namespace()}

MODULES: dict[str, dict[str, Any]] = {
    "mx_rec.util.initialize": _INITIALIZE,
    "mx_rec.util.variable": _VARIABLE,
    "mx_rec.util.ops": _OPS,
    "mx_rec.util": {**_INITIALIZE, **_VARIABLE, **_OPS, "hccl_ops": _ADAPTER["hccl_ops"]},
    "mx_rec.core.embedding": {**_pick(tables, "create_table"), **_pick(lookup, "sparse_lookup")},
    "mx_rec.core.asc.feature_spec": _pick(features, "FeatureSpec"),
    "mx_rec.core.asc.helper": _pick(features, "FeatureSpec", "get_asc_insert_func"),
    "mx_rec.core.asc.manager": _pick(pipeline, "start_asc_pipeline"),
    "mx_rec.core.feature_process": _pick(feature_process, "EvictHook"),
    "mx_rec.graph.modifier": _pick(pipeline, "modify_graph_and_start_emb_cache", "GraphModifierHook"),
    "mx_rec.constants.constants": _pick(constants, "BaseEnum", *filter(str.isupper, vars(constants))),
    "mx_rec.optimizers.base": _pick(optimizers, "CustomizedOptimizer"),
    "mx_rec.optimizers.gradient_descent": {"create_hash_optimizer": optimizer_factories.gradient_descent},
    "mx_rec.optimizers.gradient_descent_by_addr": {
        "create_hash_optimizer_by_addr": optimizer_factories.gradient_descent_by_addr
    },
    "mx_rec.optimizers.adagrad": {"create_hash_optimizer": optimizer_factories.adagrad},
    "mx_rec.optimizers.adagrad_by_addr": {"create_hash_optimizer_by_address": optimizer_factories.adagrad_by_addr},
    "mx_rec.optimizers.lazy_adam": {"create_hash_optimizer": optimizer_factories.lazy_adam},
    "mx_rec.optimizers.lazy_adam_by_addr": {"create_hash_optimizer_by_address": optimizer_factories.lazy_adam_by_addr},
    "mx_rec.optimizers.ftrl": {"create_hash_optimizer": optimizer_factories.ftrl},
    "mx_rec.saver.sparse": _pick(saver, "export"),
    "rec_sdk_common.communication.hccl.hccl_info": _RANKS,
    "rec_sdk_common.util.tf_adapter": _ADAPTER,
    "rec_sdk_common.log": _pick(config, "logger"),
    # Older releases
    "mx_rec.util.communication.hccl_ops": _RANKS,
    "mx_rec.util.tf_version_adapter": _ADAPTER,
    "mx_rec.util.log": _pick(config, "logger"),
    "npu_bridge.npu_init": {**_ADAPTER, "util": _Namespace(**_UTIL), "npu_plugin": _Namespace(**_PLUGIN)},
}
