"""What a model's main_mxrec.py hands to the trainer."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Callable, Mapping, NamedTuple

from easydict import EasyDict

from common.data.schema import Schema
from common.features import Features, Inputs
from common.layers import Network
from common.loss_scale import LossScalePolicy
from common.optimizers import OptimizerChoices
from common.tf_compat import tf


class Table(NamedTuple):
    """An embedding table over all of the model's ids."""

    dim: int
    stddev: float  # of a truncated normal; 0 starts every row at zero


@dataclass(frozen=True)
class Model:
    features: Features
    tables: Mapping[str, Table]
    forward: Callable[[Network, Inputs], tf.Tensor]  # logits, [batch, labels]
    optimizers: OptimizerChoices
    loss_scale: LossScalePolicy


Definition = Callable[[EasyDict, Schema], Model]


def load_definition(name: str) -> Definition:
    return importlib.import_module(f"{name}.main_mxrec").define
