import pytest
from hypothesis import HealthCheck, settings
from ranks import DEVICE, Ranks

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


@pytest.fixture(scope="session")
def device_ranks(ranks):
    """Under `make test-gpu`, ranks on NCCL."""
    pool = ranks if DEVICE == "cpu" else Ranks(device=DEVICE)
    yield pool
    pool.stop()
