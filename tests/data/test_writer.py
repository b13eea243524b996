import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import xxhash

from common.base.errors import RunError, UserError
from common.data import writer as writer_module
from common.data.dataset import open_dataset
from common.data.writer import DatasetWriter
from tests.data.samples import PADDED, PLAIN, assert_rows_equal, make_rows, read_all, take, write_dataset

ROWS = make_rows(PLAIN, 6000)
JOB = {"inputs": [("raw.txt", 123)]}


def prepare(out, job=JOB, chunk=700, midway=None):
    """As a data tool does it. Returns how many rows an earlier attempt had left."""
    with DatasetWriter(out, kind="sample", job=job, rows_per_file=2048) as writer:
        done = writer.rows_done("train")
        if not done:
            (writer.encoding_dir / "vocabulary").write_text("abc")
            (writer.scratch_dir / "counts").write_text("123")
        assert (writer.scratch_dir / "counts").exists()
        writer.start(PLAIN)
        for start in range(done, len(ROWS.labels), chunk):
            writer.write("train", take(ROWS, slice(start, start + chunk)))
            if midway and start + chunk > 3100:  # one file is finished, and the next has a record
                midway()
        writer.write("test", take(ROWS, slice(writer.rows_done("test"), 5)))
        writer.commit({"bins": 3}, generated=True)
    return done


def raising(error):
    def fail(*_):
        raise error

    return fail


def interrupt(out, job=JOB):
    with pytest.raises(KeyboardInterrupt):
        prepare(out, job, midway=raising(KeyboardInterrupt()))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "set"
    prepare(out, job=None, chunk=6000)
    return contents(out)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_result_holds_what_the_manifest_says_however_the_rows_arrive(out, unbroken):
    out.mkdir()
    prepare(out, chunk=333)
    assert contents(out) == unbroken
    assert os.listdir(out.parent) == ["out"]
    manifest = open_dataset(out).manifest
    assert (manifest.kind, manifest.encoding, manifest.generated) == ("sample", {"bins": 3}, True)
    listed = {f"{split}/{part.name}": part.checksum for split, parts in manifest.splits.items() for part in parts}
    listed["encoding/vocabulary"] = manifest.encoding_files["vocabulary"]
    assert listed == {name: xxhash.xxh3_64_hexdigest(data) for name, data in unbroken.items() if "/" in name}


def test_changed_encoding_file_is_found(out):
    prepare(out)
    dataset = open_dataset(out)
    dataset.manifest.check_encoding_files(dataset.encoding_dir)
    (dataset.encoding_dir / "vocabulary").write_text("abd")
    with pytest.raises(UserError, match="vocabulary is corrupt"):
        dataset.manifest.check_encoding_files(dataset.encoding_dir)


@pytest.mark.parametrize("threads", [1, 3])
def test_files_roll_over_by_size(out, monkeypatch, threads):
    monkeypatch.setattr(writer_module, "threads_per_rank", lambda: threads)
    monkeypatch.setattr(writer_module, "BYTES_PER_FILE", 40_000)
    dataset = write_dataset(out, PLAIN, ROWS)
    assert [part.rows for part in dataset.manifest.splits["train"]] == [2048, 2048, 1904]
    assert_rows_equal(read_all(dataset.splits["train"]), ROWS)


def test_writing_goes_on_while_a_large_file_is_synced_which_counts_only_then(out, monkeypatch):
    disk = threading.Event()
    monkeypatch.setattr(writer_module, "threads_per_rank", lambda: 2)
    monkeypatch.setattr(writer_module, "_BYTES_SYNCED_ASIDE", 0)
    monkeypatch.setattr(writer_module, "sync", lambda path: disk.wait(60))
    with DatasetWriter(out, kind="sample", rows_per_file=2048) as writer:
        writer.start(PLAIN)
        writer.write("train", ROWS)
        done = writer.rows_done("train")
        disk.set()
        writer.write("test", ROWS)
        manifest = writer.commit({})
    assert done == 0
    assert [part.rows for part in manifest.splits["train"]] == [2048, 2048, 1904]
    assert_rows_equal(read_all(open_dataset(out).splits["train"]), ROWS)


def test_killed_job_continues_to_the_same_bytes(out, unbroken):
    code = "import os, sys, tests.data.test_writer as t; t.prepare(sys.argv[1], midway=lambda: os.kill(os.getpid(), 9))"
    assert subprocess.call([sys.executable, "-c", code, str(out)], cwd=Path(__file__).parents[2]) == -signal.SIGKILL
    assert not out.exists()
    assert prepare(out) == 2048
    assert contents(out) == unbroken


def test_interruption_at_every_sync_leaves_all_or_nothing(tmp_path, unbroken, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    prepare(tmp_path / "counted")
    assert len(syncs) > 10
    for survived in range(len(syncs)):
        out, countdown = tmp_path / str(survived), iter(range(survived, -1, -1))
        monkeypatch.setattr(os, "fsync", lambda _, left=countdown: next(left, 1) or raising(KeyboardInterrupt())())
        with pytest.raises(KeyboardInterrupt):
            prepare(out)
        if not out.exists():
            prepare(out)
        assert contents(out) == unbroken


def test_damaged_part_of_an_interrupted_job_is_written_again(out, unbroken):
    interrupt(out)
    os.truncate(next(out.parent.rglob("part-00000.tfrecord")), 10)
    assert prepare(out) == 0
    assert contents(out) == unbroken


@pytest.mark.parametrize("job", [None, {"inputs": [("raw.txt", 124)]}])
def test_another_job_starts_afresh(out, unbroken, job):
    interrupt(out)
    assert prepare(out, job) == 0
    assert contents(out) == unbroken


def test_resuming_with_another_schema_is_refused(out):
    interrupt(out)
    writer = DatasetWriter(out, kind="sample", job=JOB, rows_per_file=2048)
    with pytest.raises(UserError, match="input has changed"), writer:
        writer.start(PADDED)


@pytest.mark.parametrize(("job", "error"), [(None, KeyboardInterrupt()), (JOB, UserError("bad row"))])
def test_work_that_cannot_continue_is_removed(out, job, error):
    with pytest.raises(type(error)):
        prepare(out, job, midway=raising(error))
    assert os.listdir(out.parent) == []


@pytest.mark.parametrize("in_the_tool", [False, True])
def test_full_disk_is_named_and_the_job_continues(out, unbroken, monkeypatch, in_the_tool):
    full = raising(OSError(errno.ENOSPC, "No space left on device"))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="out: the disk is full"):
        prepare(out, midway=full if in_the_tool else lambda: patch.setattr(os, "fsync", full))
    assert prepare(out) == 2048
    assert contents(out) == unbroken


def test_second_writer_is_refused_and_harms_nothing(out, unbroken):
    def second():
        with pytest.raises(UserError, match="another process is preparing"):
            prepare(out, job=None)

    prepare(out, midway=second)
    assert contents(out) == unbroken


@pytest.mark.parametrize(
    ("name", "message"),
    [("out/mine", "already exists"), ("out", "already exists"), (".out.partial/mine", "did not make it")],
)
def test_users_files_are_never_touched(out, name, message):
    (out.parent / name).parent.mkdir(exist_ok=True)
    (out.parent / name).write_text("mine")
    with pytest.raises(UserError, match=message):
        prepare(out)
    assert contents(out.parent) == {name: b"mine"}


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("dense", np.nan, "position is nan"),
        ("dense", -np.inf, "position is -inf"),
        ("dense", 1e39, "position is 1e.39"),
        ("labels", 0.5, "label is 0.5"),
    ],
)
def test_unusable_value_is_located(out, part, value, message):
    values = getattr(ROWS, part).astype(np.float64)
    values[41, -1] = value
    with pytest.raises(UserError, match=f"row 42 of the train split: {message}"):
        write_dataset(out, PLAIN, ROWS._replace(**{part: values}))


def test_empty_split_is_refused(out):
    with pytest.raises(UserError, match=r"test split .* no rows"), DatasetWriter(out, kind="sample") as writer:
        writer.start(PLAIN)
        writer.write("train", ROWS)
        writer.commit({})
    assert not out.exists()
