"""The portable runtime's one op for a stack of layers, beside TensorFlow's ordinary ops and its own gradients."""

import os
import subprocess
import sys

import numpy as np
import pytest

from common import sdk
from common.base.tf_compat import separate_graph, tf
from common.modeling.layers import Network, dice, glorot_uniform, prelu, relu, target_attention
from common.portable.engine import threads
from common.portable.engine.lanes import HAS_BFLOAT16

ROWS = 1100  # several tasks, of several blocks where a layer is wide, and a short last one


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    sdk.select("portable")
    sdk.init()
    monkeypatch.setattr(threads, "_count", 1)
    for threshold in ("_ACTIVATIONS", "_HALVED_MULTIPLICATIONS", "_ATTENTION_MULTIPLICATIONS"):
        monkeypatch.setattr(f"common.portable.api.fused_layers.{threshold}", 0)
    monkeypatch.setattr("common.portable.engine.dense_layers._WORTH_A_TASK", 1)
    monkeypatch.setattr("common.portable.engine.dense_layers._BLOCK_FLOATS", 1)
    yield
    sdk.terminate_config_initializer()
    sdk.reset()


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def results(layers, x, real=None, penalised=False, **options):
    """The output, the statistics and all gradients; and how many products TensorFlow made of the forward pass."""
    real = np.float32(np.arange(len(x)) < (len(x) if real is None else real))
    with separate_graph() as graph, tf.Session() as session:
        inputs = tf.constant(x)
        net = Network(1, row_weights=tf.constant(real), dropout_stream=tf.constant(5, tf.int64), **options)
        output = layers(net, inputs)
        products = sum(op.type == "MatMul" for op in graph.get_operations())
        variables = tf.trainable_variables()
        loss = tf.reduce_sum(tf.square(output) * normal(*output.shape.as_list(), seed=1) * real[:, None])
        if penalised:
            loss += sum(tf.nn.l2_loss(gradient) for gradient in tf.gradients(loss, [inputs, variables[0]]))
        fetches = {"output": output, **{average.op.name: value for average, value in net.statistics}}
        fetches.update(zip(["x", *(v.op.name for v in variables)], tf.gradients(loss, [inputs, *variables])))
        session.run(tf.global_variables_initializer())
        for number, variable in enumerate(variables):  # away from the ones and zeros, which would hide a slip
            variable.load(session.run(variable) + 0.1 * normal(*variable.shape.as_list(), seed=number), session)
        return session.run(fetches), products


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        # Batch norm cancels a bias, so that ordinary ops give it only rounding errors.
        size = np.abs(expected.get(name.replace("bias", "batch_norm/beta"), values)).max()
        np.testing.assert_allclose(found[name], values, atol=tolerance * size, rtol=0, err_msg=name)


def mlp(widths, dropout=0.0, activation=relu):
    return lambda net, x: net.mlp("mlp", x, widths, dropout, activation, bias=glorot_uniform)


def attention(net, x):
    """Over histories of none to three events."""
    mask = np.float32(np.arange(3) < np.arange(int(x.shape[0]))[:, None] % 4)
    events = tf.reshape(x[:, :51], [-1, 3, 17]) * mask[:, :, None] / 4
    return target_attention(net, "attention", events, x[:, 50:] / 4, [19], tf.constant(mask))


@pytest.mark.parametrize(
    ("layers", "batch_norm", "real"),
    [
        (mlp([1], 0.5), False, None),
        (mlp([70, 5, 128, 33], 0.3), False, None),
        (mlp([70, 17], activation=prelu), False, None),
        (mlp([70, 17], 0.2, dice), False, 900),
        (attention, False, None),
        (mlp([130, 48], 0.2), True, None),
        (mlp([20, 9], 0.2, prelu), True, 300),  # whole blocks are padding
    ],
)
def test_outputs_statistics_and_gradients_are_those_of_ordinary_ops(layers, batch_norm, real, monkeypatch):
    x = normal(ROWS, 67) + 3
    expected, products = results(layers, x, real, batch_norm=batch_norm, ordinary_ops=True)
    fused, none = results(layers, x, real, batch_norm=batch_norm)
    assert products > none == 0
    assert_close(fused, expected)

    monkeypatch.setattr(threads, "_count", 3)
    for name, values in results(layers, x, real, batch_norm=batch_norm)[0].items():
        np.testing.assert_array_equal(values, fused[name], name)


@pytest.mark.parametrize("layers", [mlp([20, 9], 0.2), attention])
def test_a_loss_may_hold_gradients(layers):
    x = normal(60, 67)
    expected, _ = results(layers, x, penalised=True, batch_norm=True, ordinary_ops=True)
    fused, products = results(layers, x, penalised=True, batch_norm=True)
    assert products == 0
    assert_close(fused, expected, 1e-4)


def test_layers_in_a_loop_are_ordinary_ops():
    def twice(net, x):
        net.mlp("mlp", x, [7], activation=prelu)  # makes the variables
        return tf.while_loop(
            lambda n, _: n < 2, lambda n, x: (n + 1, net.mlp("mlp", x, [7], activation=prelu)), (0, x)
        )[1]

    assert_close(results(twice, normal(60, 7))[0], results(twice, normal(60, 7), ordinary_ops=True)[0])


@pytest.mark.parametrize("mixed", [False, True])
def test_what_is_not_finite_is_passed_on(mixed):
    x = np.ones((ROWS, 3), np.float32)
    x[1000, 1] = np.nan
    found, products = results(mlp([8, 8], 0.5), x, mixed_precision=mixed)
    assert products == 0
    assert np.flatnonzero(np.isnan(found["output"]).any(axis=1)).tolist() == [1000]
    assert np.isnan(found["mlp/layer_0/kernel"]).any()


def to_bfloat16(values):
    bits = np.ascontiguousarray(values).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(np.float64)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor has no AVX512-BF16")
def test_mixed_precision_rounds_the_factors_and_nothing_else():
    x, kernel = normal(ROWS + 1, 1101), normal(1101, 65, seed=2)
    found, products = results(
        lambda net, x: net.linear("wide", x, 65, lambda *_: kernel, bias=None), x, mixed_precision=True
    )
    kernel, incoming = to_bfloat16(kernel + 0.1 * normal(1101, 65)), 2 * found["output"] * normal(len(x), 65, seed=1)
    x, incoming = to_bfloat16(x), to_bfloat16(incoming)
    assert products == 0
    assert_close(found, {"output": x @ kernel, "x": incoming @ kernel.T, "wide/kernel": x.T @ incoming})


NARROW_PRODUCTS = """
import numpy as np
from common.portable.engine import lanes, products
assert (lanes.WIDE, lanes.HAS_BFLOAT16) == (8, False)
left, right = np.float32(np.random.RandomState(0).randint(-9, 9, (2, 531, 531)))
left, right, out = left[:37].copy(), right[:27].copy(), np.empty((37, 27), np.float32)
products.multiply(left, products.pack_transposed(right, False), out, False, False)
assert np.array_equal(out, left @ right.T)
"""


@pytest.mark.skipif(not HAS_BFLOAT16, reason="on this processor the other tests already take the narrow path")
def test_products_without_512_bit_vectors(tmp_path):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", NARROW_PRODUCTS], env={**os.environ, **older}, check=True)
