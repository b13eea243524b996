import pytest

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
