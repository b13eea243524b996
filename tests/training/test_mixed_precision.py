"""--mixed-precision through the whole trainer."""

import numpy as np
import pytest

from common.portable.engine.lanes import HAS_BFLOAT16
from tests.training.tiny import tiny

FLAGS = ("--batch-norm", "--set", "dropout=0.2", "--importance-rows", 0)
KERNEL = "deep/layer_0/kernel"


@pytest.fixture(scope="module")
def in_float32(generated_data, tmp_path_factory):
    return tiny(generated_data, tmp_path_factory.mktemp("float32"), *FLAGS)


@pytest.mark.skipif(not HAS_BFLOAT16, reason="the processor has no AVX512-BF16")
def test_it_stays_near_float32_and_resumes_bit_for_bit(generated_data, in_float32, tmp_path):
    flags = (*FLAGS, "--mixed-precision")
    whole = tiny(generated_data, tmp_path / "whole", *flags)
    assert 0 < np.abs(whole[KERNEL] - in_float32[KERNEL]).mean() < 0.02 * np.abs(in_float32[KERNEL]).mean()

    tiny(generated_data, tmp_path / "resumed", *flags, "--max-steps", 7)
    for name, values in tiny(generated_data, tmp_path / "resumed", *flags).items():
        np.testing.assert_array_equal(values, whole[name], name)


def test_another_processor_says_so_and_stays_in_float32(generated_data, in_float32, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("common.backends.portable.HAS_BFLOAT16", False)
    state = tiny(generated_data, tmp_path, *FLAGS, "--mixed-precision")
    assert "training stays in float32" in capsys.readouterr().err
    np.testing.assert_array_equal(state[KERNEL], in_float32[KERNEL])
