"""Update rules, row kernels, first values and dropout, against NumPy."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.types import unliteral

from common.portable.engine import initializers, optimizers, rows, threads
from common.portable.engine.dropout import keep_mask
from common.portable.engine.shard import Limits, Shard
from tests.engine.tables import ADAM, DIM, int64, make_shard

WIDTHS = [1, 3, 8, 13, 16, 128]


def sgd(g, w, lr, decay):
    return [w - lr * (g + decay * w)]


def adagrad(g, w, a, lr, inner, outer):
    a = a + g**2
    return [w - lr * g / (np.sqrt(a + inner) + outer), a]


def lazy_adam(g, w, m, v, lr, b1, b2, eps):
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
    return [w - lr * m / (np.sqrt(abs(v)) + eps), m, v]


def ftrl(g, w, n, z, lr, p, l1, l2, shrinkage):
    """As tf.raw_ops.ApplyFtrlV2 documents it: `s w` is subtracted."""
    new = n + g**2
    z = z + g + 2 * shrinkage * w - (new**-p - n**-p) / lr * w
    return [np.where(abs(z) > l1, (np.sign(z) * l1 - z) / (new**-p / lr + 2 * l2), 0), new, z]


@pytest.mark.parametrize("dim", WIDTHS)
@pytest.mark.parametrize(
    ("reference", "fields", "hyper"),
    [
        (sgd, 1, [0.1, 0.01]),
        (adagrad, 2, [0.1, 0, 0]),
        (adagrad, 2, [0.1, 0.3, 0.05]),
        (lazy_adam, 3, [0.1, 0.9, 0.99, 0.01]),
        (ftrl, 3, [0.5, -0.5, 0, 0, 0]),
        (ftrl, 3, [0.5, -0.3, 0.7, 0.2, 0.1]),
    ],
)
def test_rule_agrees_with_numpy(reference, fields, hyper, dim):
    random = np.random.RandomState(dim)
    table = random.uniform(0.1, 1, (60, fields * dim)).astype(np.float32)
    expected = table.astype(np.float64)
    for _ in range(4):
        places = random.permutation(np.arange(-1, 50, dtype=np.int32))[:40]
        gradients = random.randn(40, dim).astype(np.float32)
        getattr(optimizers, reference.__name__)(table, places, gradients, np.array(hyper, np.float32))
        held = places[places >= 0]
        expected[held] = np.hstack(reference(gradients[places >= 0], *np.hsplit(expected[held], fields), *hyper))
    np.testing.assert_allclose(table, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(table[50:], expected[50:])


def test_ftrl_at_rate_zero_changes_nothing():
    table = np.ones((1, 3), np.float32)
    optimizers.ftrl(table, rows.positions(1), np.ones((1, 1), np.float32), np.array([0, -0.5, 0, 0, 0], np.float32))
    assert table.tolist() == [[1, 1, 1]]


@pytest.fixture(params=[1, 3])
def one_thread_or_three(request, monkeypatch):
    monkeypatch.setattr(threads, "_count", request.param)
    monkeypatch.setattr(threads, "_WORTH_A_THREAD", 1)


@pytest.mark.usefixtures("one_thread_or_three")
def test_an_update_reaches_each_row_once():
    shard, keys = Shard("table", 3, initializers.constant(1), Limits()), int64(range(10))
    shard.train(keys)
    gradients = np.arange(30, dtype=np.float32).reshape(10, 3)
    shard.update(optimizers.sgd, keys, gradients, np.array([0.5, 0], np.float32))
    np.testing.assert_array_equal(shard.peek(keys), 1 - gradients / 2)


def summed(values, places, count):
    total = np.zeros((count + 1, values.shape[1]), np.float32)
    np.add.at(total, places, values)
    return total[:-1]


@pytest.mark.usefixtures("one_thread_or_three")
@pytest.mark.parametrize("count", [30, 9000])
@pytest.mark.parametrize("width", WIDTHS)
def test_gather_pool_and_their_gradients(width, count):
    random = np.random.RandomState(width)
    source = random.randn(count, width).astype(np.float32)
    places = random.randint(-1, 25, 60).astype(np.int32)
    places[:2] = -1
    looked_up = np.where(places[:, None] >= 0, source[places], 0).astype(np.float32)
    np.testing.assert_array_equal(rows.gather(source, places, width), looked_up)
    np.testing.assert_array_equal(rows.gather(source, places, 1), looked_up[:, :1])
    gradients = random.randn(60, width).astype(np.float32)
    np.testing.assert_array_equal(rows.sum_by_row(gradients, places, count), summed(gradients, places, count))

    bag_of = np.array([0, 0, 1, 2, 2, 2], np.int32)
    bags = (3 * np.arange(10)[:, None] + bag_of).ravel()
    np.testing.assert_array_equal(rows.pool(source, places, bag_of), summed(looked_up, bags, 30))
    unpooled = rows.unpool(gradients[:30], places, bag_of, count)
    np.testing.assert_array_equal(unpooled, summed(gradients[bags], places, count))


def first_values(initializer, keys, name="table", dim=10):
    return Shard(name, dim, initializer, Limits()).train(int64(keys))


def normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


@pytest.mark.parametrize(
    ("initializer", "cdf"),
    [
        (initializers.uniform(-1, 3), lambda x: (x + 1) / 4),
        (initializers.normal(1, 2).scaled(0.5), lambda x: normal_cdf(x - 0.5)),
        (initializers.normal(0, 1, truncated=True), lambda x: (normal_cdf(x) - normal_cdf(-2)) / math.erf(2**0.5)),
    ],
)
def test_first_values_follow_the_distribution(initializer, cdf):
    values = np.sort(first_values(initializer, range(5000)), axis=None)
    levels = np.array([cdf(value) for value in values.tolist()])
    assert 0 < levels[0] < levels[-1] < 1
    assert abs(levels - np.linspace(0, 1, len(values))).max() < 1.95 / len(values) ** 0.5  # Kolmogorov, at 0.1%


def test_first_values_are_uncorrelated_across_columns_keys_seeds_and_tables():
    plain, keys = initializers.uniform(0, 1), range(100_000)
    draws = [first_values(plain, keys), first_values(plain, range(1, 100_001)), first_values(plain, keys, "other")]
    draws.append(first_values(initializers.uniform(0, 1, seed=1), keys))
    assert abs(np.corrcoef(np.hstack(draws).T) - np.eye(40)).max() < 4.5 / len(keys) ** 0.5


def test_first_values_do_not_depend_on_arrival_order():
    keys = int64(range(-300, 300, 2))
    shard = Shard("table", 10, initializers.normal(0, 1), Limits())
    for part in np.split(np.random.RandomState(0).permutation(keys), 10):
        shard.train(part)
    np.testing.assert_array_equal(shard.peek(keys), first_values(initializers.normal(0, 1), keys))


def test_a_constant_may_differ_by_column():
    assert first_values(initializers.constant([1, 2]).scaled(3), [5, 6], dim=2).tolist() == [[3, 6], [3, 6]]


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9])
def test_dropout_rate(rate):
    mask = keep_mask((1000, 448), rate, int64([3, 4]))
    assert set(np.unique(mask).tolist()) == ({0, 1} if rate else {1})
    assert mask.mean() == pytest.approx(1 - rate, abs=0.003)
    assert abs(mask.mean(axis=0) - (1 - rate)).max() < 0.07


def test_dropout_masks_repeat_and_are_independent():
    size = 1 << 17
    seeds = [(0, 0), (0, 1), (1, 0), (1, 1), (-5, 2**62)]
    masks = [2 * keep_mask((size,), 0.5, int64(seed)) - 1 for seed in seeds]
    np.testing.assert_array_equal(masks[1], 2 * keep_mask((size,), 0.5, int64(seeds[1])) - 1)
    spectra = [np.fft.rfft(mask) for mask in masks]
    for i, first in enumerate(spectra):
        for j, second in enumerate(spectra[: i + 1]):
            at_every_shift = np.fft.irfft(first * second.conj())[int(i == j) :] / size
            assert abs(at_every_shift).max() < 6 / size**0.5


def test_read_only_and_strided_inputs_compile_no_second_kernel():
    shard, keys = make_shard(), int64(range(4))
    read_only = np.ones((4, DIM), np.float32)
    read_only.flags.writeable = False
    for gradients in (read_only, np.ones((DIM, 4), np.float32).T, np.ones((4, DIM))):
        shard.train(keys)
        shard.update(optimizers.lazy_adam, keys, gradients, ADAM)
        shard.update(optimizers.lazy_adam, keys[::-1], gradients, ADAM)
    for name, module in list(sys.modules.items()):
        if name.startswith("common.portable.engine."):
            for kernel in vars(module).values():
                if getattr(kernel, "signatures", None) and kernel.__name__ not in ("mix", "_home"):
                    # Numba gives each constant that one kernel passes to another a type of its own.
                    assert len({tuple(map(unliteral, kinds)) for kinds in kernel.signatures}) == 1, kernel


def test_the_engine_imports_no_tensorflow():
    root = Path(rows.__file__).parents[3]
    modules = [f"common.portable.engine.{path.stem}" for path in Path(rows.__file__).parent.glob("[a-z]*.py")]
    script = f"import sys, {', '.join(modules)}; sys.exit('tensorflow' in sys.modules or 'mpi4py' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=root, check=True)
