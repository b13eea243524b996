import numpy as np
import pytest

from common import sdk
from common.errors import UserError
from common.layers import Network, ones, prelu, relu
from common.tf_compat import tf

ROWS = 20_000


@pytest.fixture(autouse=True)
def portable_runtime():
    sdk.select("portable")
    sdk.init()
    yield
    sdk.reset()


def hidden_layers(widths, dropout, activation, stream=None):
    """With positive inputs and weights no activation bends, so the expectation passes through every layer."""
    with tf.Graph().as_default(), tf.Session() as session:
        net = Network(1) if stream is None else Network(1, False, tf.ones([ROWS]), tf.constant(stream, tf.int64))
        output = net.mlp("mlp", tf.ones([ROWS, 2]), widths, dropout, activation, kernel=ones, bias=ones)
        session.run(tf.global_variables_initializer())
        return session.run(output)


@pytest.mark.parametrize("activation", [relu, prelu])
def test_dropout_keeps_the_expectation(activation):
    expected = (2 + 1) * 8 + 1
    np.testing.assert_array_equal(hidden_layers([8, 4], 0.3, activation), expected)
    trained = hidden_layers([8, 4], 0.3, activation, stream=7)
    np.testing.assert_allclose(trained.mean(axis=0), expected, rtol=0.02)
    assert np.mean(trained == 0) == pytest.approx(0.3, abs=0.01)


def test_dropout_follows_the_stream():
    first, again, other = (hidden_layers([4], 0.5, relu, stream) for stream in (7, 7, 8))
    np.testing.assert_array_equal(first, again)
    assert np.mean(first == other) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("widths", "dropout", "message"), [([4], 1.0, "below 1, got 1.0"), ([0], 0.0, "1 or more")])
def test_impossible_layers_are_refused(widths, dropout, message):
    with pytest.raises(UserError, match=message):
        hidden_layers(widths, dropout, relu)
