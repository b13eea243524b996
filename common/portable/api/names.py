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
    optimizer_factories,
    optimizers,
    pipeline,
    session,
    tables,
)


def _pick(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


_hccl_ops = SimpleNamespace(**_pick(collectives, "allreduce", "allgather", "broadcast"))

MODULES: dict[str, dict[str, Any]] = {
    "mx_rec.util.initialize": _pick(config, "init", "terminate_config_initializer", "ConfigInitializer"),
    "mx_rec.util.variable": _pick(tables, "get_dense_and_sparse_variable"),
    "mx_rec.util.ops": _pick(feature_process, "import_host_pipeline_ops"),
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
    "npu_bridge.npu_init": {"hccl_ops": _hccl_ops, "util": SimpleNamespace(**_pick(session, "set_iteration_per_loop"))},
}
