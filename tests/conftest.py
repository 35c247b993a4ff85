import pytest
from hypothesis import HealthCheck, settings
from ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def two_ranks():
    """For code that takes the mesh to be the whole job."""
    pool = Ranks(2)
    yield pool
    pool.stop()
