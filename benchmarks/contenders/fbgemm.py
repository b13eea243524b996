"""Wide & Deep on FBGEMM, TorchRec's CPU kernels, with the fused Adagrad. Its batches are already in memory."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen


def wide_deep(ids_file: str, slots: list[int], batch_size: int) -> Callable[[], Any]:
    local = np.load(ids_file) - np.cumsum([0, *slots[:-1]])
    by_field = [torch.from_numpy(part.T.reshape(-1).copy()) for part in np.split(local, len(local) // batch_size)]
    batches, offsets = itertools.cycle(by_field), torch.arange(batch_size * len(slots) + 1)
    labels = (torch.rand(batch_size) < 0.25).float()
    # One table a field holds both parts, which spares a second lookup. Widths must be multiples of 4.
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(size, 12, EmbeddingLocation.HOST, ComputeDevice.CPU) for size in slots],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
    )
    layers: list[Any] = []
    for inputs, units in ((312, 256), (256, 128), (128, 64)):
        layers += [torch.nn.Linear(inputs, units), torch.nn.ReLU(inplace=True), torch.nn.Dropout(0.5)]
    mlp = torch.nn.Sequential(*layers, torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(mlp.parameters(), fused=True)

    def step() -> None:
        deep, wide, _ = tables(next(batches), offsets).view(batch_size, len(slots), 12).split([8, 1, 3], dim=2)
        logits = 0.5 * (wide.sum((1, 2)) + mlp(deep.reshape(batch_size, -1))[:, 0])
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    return step
