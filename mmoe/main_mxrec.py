"""Train MMoE: `python -m mmoe.main_mxrec --data DIR --out RUN`."""

from __future__ import annotations

import sys

from easydict import EasyDict

from common.data.schema import Schema
from common.features import Features, Inputs
from common.layers import Network
from common.model import Model, Table
from common.tf_compat import tf
from common.training.command import main
from mmoe.config import recipe
from mmoe.delay_loss_scale import loss_scale
from mmoe.model import mmoe
from mmoe.optimizer import optimizers


def define(cfg: EasyDict, schema: Schema) -> Model:
    features = Features(schema, recipe.name, cfg.numeric, tasks=True)
    tables = {"sparse_embeddings": Table(cfg.emb_dim, cfg.emb_stddev)}

    def forward(net: Network, inputs: Inputs) -> tf.Tensor:
        return mmoe(net, cfg, inputs.fields("sparse_embeddings"), inputs.dense, len(features.labels))

    return Model(features, tables, forward, optimizers, loss_scale)


if __name__ == "__main__":
    sys.exit(main(recipe, define))
