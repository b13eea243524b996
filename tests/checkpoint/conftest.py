import pytest

from tests.checkpoint.scenarios import training
from tests.runs import mxzoo


@pytest.fixture(scope="session")
def unbroken(generated_data, tmp_path_factory):
    """A run of 50 steps: a base at step 10, and a delta every 10 steps after it. Tests only read it."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    flags = ["--max-steps", 50, "--save-steps", 10, "--deltas", 9]
    assert mxzoo(*training(generated_data, run, *flags)) == 0
    return run
