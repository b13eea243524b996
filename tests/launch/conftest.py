import argparse

import pytest

from data_tools import cli as prepare
from tests.launch.jobs import Job


@pytest.fixture
def start(tmp_path):
    """Starts a launcher, and makes sure that a failed test leaves nothing running."""
    jobs = []

    def start(command, **options):
        jobs.append(Job(command, tmp_path, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A small generated data set, at an awkward path."""
    folder = tmp_path_factory.mktemp("data") / "点击 data é"
    parser = argparse.ArgumentParser()
    prepare.add_arguments(parser)
    prepare.run(parser.parse_args(["synthetic", "--rows", "3000", "--out", str(folder)]))
    return folder
