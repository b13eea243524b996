import pytest

from tests.runs import mxzoo, train

pytestmark = pytest.mark.accuracy

QUICK = ("--no-checkpoints", "--eval-batch-size", 2048)


@pytest.mark.parametrize("name", ["lr", "deepfm", "pnn"])
def test_small_preset_reaches_its_auc_on_criteo(name, criteo_data, tmp_path):
    assert train(name, criteo_data, tmp_path, *QUICK)["auc"] >= 0.770


def test_din_beats_logistic_regression_on_movielens(real_data, tmp_path):
    data = tmp_path / "data"
    assert mxzoo("prepare", "movielens", real_data / "movielens" / "ml-100k", "--out", data) == 0
    din, lr = (train(name, data, tmp_path / name, *QUICK)["auc"] for name in ("din", "lr"))
    assert din > lr > 0.65
