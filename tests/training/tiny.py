"""A tiny Wide & Deep run, and an independent NumPy version of it written from the formulas."""

import csv

import numpy as np

from common.data.dataset import open_dataset
from tests.runs import saved_state, train

STEPS, BATCH = 20, 48
MODEL = ("--set", "hidden_units=16,8", "--set", "dropout=0", "--set", "emb_stddev=0.05")
TINY = (*MODEL, "--batch-size", BATCH, "--max-steps", STEPS, "--decay-share", 0, "--epochs", 1)
TABLES = ("wide_embeddings", "deep_embeddings")
LAYERS = ("deep/layer_0", "deep/layer_1", "deep/output")
WEIGHTS = (*(f"{t}/embedding" for t in TABLES), *(f"{n}/{part}" for n in LAYERS for part in ("kernel", "bias")))


def tiny(data, out, *flags):
    """The saved state of a tiny run. Later flags win."""
    train("wide_deep", data, out, *TINY, *flags)
    return saved_state(out)


def csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def rows_of(data, split, count=None):
    found = open_dataset(data).split(split)
    return found.read(0, count or found.rows)


def assert_same_weights(state, reference, optimizer):
    """Adam and Adagrad magnify the rounding of a gradient near zero; their bound is 2% of one step."""
    rows = np.isin(reference.keys, state["deep_embeddings/key"])
    for name in WEIGHTS:
        expected = reference.weights[name][rows if name.endswith("embedding") else ...]
        atol = 1e-6 if optimizer == "sgd" else 2e-4
        np.testing.assert_allclose(state[name], expected, rtol=0, atol=atol, equal_nan=False, err_msg=name)


def schedule_factor(step, warmup, decay_start, decay):
    if step < warmup:
        return step / warmup
    if step < decay_start:
        return 1
    return ((decay_start + decay - step) / decay) ** 2 if step < decay_start + decay else 1 / decay


class NumpyWideDeep:
    """In float64, with no loss scale: a scale S only divides epsilon by S."""

    def __init__(self, state):
        self.keys = state["deep_embeddings/key"]
        self.weights = {name: state[name].astype(np.float64) for name in WEIGHTS}
        self._first = {name: np.zeros_like(value) for name, value in self.weights.items()}
        self._second = {name: np.zeros_like(value) for name, value in self.weights.items()}
        self._updates = 0

    def forward(self, ids, default=0.0):
        """The logits, and each layer's input."""
        places = np.minimum(np.searchsorted(self.keys, ids), len(self.keys) - 1)
        known = (self.keys[places] == ids)[:, :, None]
        wide, deep = (np.where(known, self.weights[f"{table}/embedding"][places], default) for table in TABLES)
        inputs = [deep.reshape(len(ids), -1)]
        for layer in LAYERS:
            output = inputs[-1] @ self.weights[f"{layer}/kernel"] + self.weights[f"{layer}/bias"]
            inputs.append(np.maximum(output, 0))
        return 0.5 * (wide.sum(axis=(1, 2)) + output[:, 0]), inputs[:-1]

    def gradients(self, ids, labels, loss="cross-entropy"):
        logits, inputs = self.forward(ids)
        p = 1 / (1 + np.exp(-logits))
        of_logit = (p - labels) * (4 * p * (1 - p) if loss == "square" else 1) / len(ids)
        upstream, found = 0.5 * of_logit[:, None], {}
        for layer, x in reversed(list(zip(LAYERS, inputs))):
            found[f"{layer}/kernel"], found[f"{layer}/bias"] = x.T @ upstream, upstream.sum(axis=0)
            upstream = upstream @ self.weights[f"{layer}/kernel"].T * (1 if layer == LAYERS[0] else x > 0)
        for table, values in zip(TABLES, (0.5 * of_logit[:, None, None], upstream.reshape(*ids.shape, -1))):
            found[f"{table}/embedding"] = np.zeros_like(self.weights[f"{table}/embedding"])
            np.add.at(found[f"{table}/embedding"], np.searchsorted(self.keys, ids), values)
        return found

    def step(self, ids, labels, optimizer, rate, epsilon=1e-8, clip=None, loss="cross-entropy"):
        """Returns whether the gradients were clipped."""
        gradients = self.gradients(ids, labels, loss)
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
        shrink = min(clip / norm, 1) if clip else 1
        self._updates += 1
        for name, gradient in gradients.items():
            rows = np.searchsorted(self.keys, np.unique(ids)) if name.endswith("embedding") else slice(None)
            g, first, second = shrink * gradient[rows], self._first[name], self._second[name]
            if optimizer == "adagrad":
                second[rows] += g * g
                g = g / (np.sqrt(second[rows]) + epsilon)
            elif optimizer == "adam":
                first[rows] = 0.9 * first[rows] + 0.1 * g
                second[rows] = 0.999 * second[rows] + 0.001 * g * g
                correction = np.sqrt(1 - 0.999**self._updates) / (1 - 0.9**self._updates)
                g = correction * first[rows] / (np.sqrt(second[rows]) + epsilon)
            self.weights[name][rows] -= rate * g
        return shrink < 1

    def train(self, data, optimizer, rates, skip=None, **options):
        """A step for each rate, over the rows in file order. Returns how many were clipped."""
        rows = rows_of(data, "train", len(rates) * BATCH)
        batches = zip(np.split(rows.ids, len(rates)), np.split(rows.labels[:, 0], len(rates)), rates)
        return sum(
            self.step(ids, labels, optimizer, rate, **options)
            for step, (ids, labels, rate) in enumerate(batches, 1)
            if step != skip
        )
