"""Train PNN: `python -m pnn.main_mxrec --data DIR --out RUN`."""

from __future__ import annotations

import sys

from easydict import EasyDict

from common.data.schema import Schema
from common.features import Features, Inputs
from common.layers import Network
from common.model import Model, Table
from common.tf_compat import tf
from common.training.command import main
from pnn.config import recipe
from pnn.delay_loss_scale import loss_scale
from pnn.model import pnn
from pnn.optimizer import optimizers


def define(cfg: EasyDict, schema: Schema) -> Model:
    features = Features(schema, recipe.name, cfg.numeric)
    tables = {"embeddings": Table(cfg.emb_dim, cfg.emb_stddev)}

    def forward(net: Network, inputs: Inputs) -> tf.Tensor:
        return pnn(net, cfg, inputs.fields("embeddings"), inputs.dense)

    return Model(features, tables, forward, optimizers, loss_scale)


if __name__ == "__main__":
    sys.exit(main(recipe, define))
