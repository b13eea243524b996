"""FuxiCTR from Frappe's CSV files to a tested DeepFM, with BARS's settings. The last line printed is the test AUC.

    python -m benchmarks.contenders.fuxi_frappe TRAIN VALID TEST

Encoding and training are FuxiCTR's own. Its loaders are left out: batches are cut from tensors in memory, which is
faster than any of them.
"""

from __future__ import annotations

import sys
import tempfile
from typing import Any, Iterator

import numpy as np
import torch
from fuxictr.features import FeatureMap
from fuxictr.preprocess import FeatureProcessor
from fuxictr.pytorch.torch_utils import seed_everything

from benchmarks.contenders.fuxi import Batch, Model

_COLUMNS = ["user", "item", "daytime", "weekday", "isweekend", "homework", "cost", "weather", "country", "city"]
_NETWORK = {"emb_dim": 10, "hidden_units": [400, 400, 400], "dropout": 0.2, "batch_norm": True}
_BATCH = 4096


class _Batches:
    def __init__(self, columns: dict[str, Any], shuffle: bool) -> None:
        self._columns = {name: torch.from_numpy(np.array(values)) for name, values in columns.items()}
        self._rows, self._shuffle = len(columns["label"]), shuffle

    def __len__(self) -> int:
        return -(-self._rows // _BATCH)

    def __iter__(self) -> Iterator[Batch]:
        for rows in (torch.randperm if self._shuffle else torch.arange)(self._rows).split(_BATCH):
            yield {name: values[rows] for name, values in self._columns.items()}


def main(paths: list[str], folder: str) -> None:
    seed_everything(1)
    features = [{"name": _COLUMNS, "active": True, "dtype": "str", "type": "categorical"}]
    processor = FeatureProcessor(features, [{"name": "label", "dtype": "float"}], "frappe", folder)
    frames = [processor.preprocess(processor.read_data(path)) for path in paths]
    processor.fit(frames[0], min_categr_count=1)
    train, valid, test = (
        _Batches(processor.transform({x.name: x.to_numpy() for x in frame.collect()}), frame is frames[0])
        for frame in frames
    )
    feature_map = FeatureMap("frappe", folder)
    feature_map.load(processor.json_file, {"embedding_dim": _NETWORK["emb_dim"]})
    model = Model(feature_map, "deepfm", _NETWORK, folder, embedding_regularizer=0.05)
    model.fit(train, epochs=100, validation_data=valid)
    print(model.evaluate(test)["AUC"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], scratch)
