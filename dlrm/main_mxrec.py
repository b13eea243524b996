"""Train DLRM: `python -m dlrm.main_mxrec --data DIR --out RUN`."""

from __future__ import annotations

import sys

from easydict import EasyDict

from common.data.schema import Schema
from common.features import Features, Inputs
from common.layers import Network
from common.model import Model, Table
from common.tf_compat import tf
from common.training.command import main
from dlrm.config import recipe
from dlrm.delay_loss_scale import loss_scale
from dlrm.model import dlrm
from dlrm.optimizer import optimizers


def define(cfg: EasyDict, schema: Schema) -> Model:
    features = Features(schema, recipe.name, cfg.numeric)
    features.require(features.dense or len(features.fields) > 1, "a second feature to take products with")
    tables = {"sparse_embeddings": Table(cfg.emb_dim, cfg.emb_stddev)}

    def forward(net: Network, inputs: Inputs) -> tf.Tensor:
        return dlrm(net, cfg, inputs.fields("sparse_embeddings"), inputs.dense)

    return Model(features, tables, forward, optimizers, loss_scale)


if __name__ == "__main__":
    sys.exit(main(recipe, define))
