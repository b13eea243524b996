import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from data_tools.synthetic.generator import CROSSES, Generator
from tests.data_tools.criteo_samples import all_rows, assert_same, encode, files_of, prepare, refusal


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    return prepare("synthetic", "--rows=20000", "--raw-out", folder / "raw.txt", out=folder / "data")


def test_the_raw_text_is_criteo_format_and_holds_the_same_rows(dataset, tmp_path):
    raw = dataset.path.with_name("raw.txt")
    assert {line.count("\t") for line in raw.read_text().splitlines()} == {39}
    assert_same(encode(dataset, raw), all_rows(dataset))
    assert_same(all_rows(prepare("criteo", raw, out=tmp_path / "data")), all_rows(dataset))


def test_the_seed_decides_the_rows_and_the_data_says_that_it_is_generated(tmp_path, capsys):
    first, again, other = (
        prepare("synthetic", "--rows=200", f"--seed={seed}", out=tmp_path / str(number))
        for number, seed in enumerate([1, 1, 2])
    )
    assert files_of(first.path) == files_of(again.path) != files_of(other.path)
    assert first.manifest.generated
    assert "This data is generated" in capsys.readouterr().out


def test_ids_are_skewed():
    (rows,) = Generator(0).read(0, 8000)
    _, counts = np.unique(rows["tokens"][rows["missing"] & 4 == 0, 2], return_counts=True)
    assert counts.max() > 0.1 * counts.sum() and (counts == 1).sum() > 300


def test_the_signal_can_be_learnt_and_part_of_it_needs_crosses(dataset):
    rows = all_rows(dataset)
    labels, categories = rows.labels.ravel(), rows.ids[:, 13:]

    def auc(ids):
        features = OneHotEncoder().fit_transform(ids)
        model = LogisticRegression(C=0.05, solver="liblinear").fit(features[:15000], labels[:15000])
        return roc_auc_score(labels[15000:], model.decision_function(features[15000:]))

    pairs = [categories[:, left] * dataset.schema.id_count + categories[:, right] for left, right in CROSSES]
    linear, crossed = auc(rows.ids), auc(np.column_stack([rows.ids, *pairs]))
    assert linear > 0.62 and crossed > max(0.78, linear + 0.05)


def test_an_existing_file_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "mine").write_text("keep")
    assert "File exists" in refusal(capsys, "synthetic", "--raw-out", tmp_path / "mine", out=tmp_path / "data")
    assert (tmp_path / "mine").read_text() == "keep"
