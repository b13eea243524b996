import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real samples, which their licences keep out of the repository."""
    folder = os.environ.get("MXZOO_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("real data is not shipped; set MXZOO_TEST_DATA to the folder that holds the samples")
    return Path(folder).resolve()
