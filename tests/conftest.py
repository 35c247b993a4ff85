import argparse
import re
import zlib

import pytest
from hypothesis import HealthCheck, settings
from ranks import DEVICE, Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _slice(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("must be K/N, with K from 0 to N - 1")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--slice", type=_slice, default=(0, 1), metavar="K/N", help="of the wide tests, run one Nth")
    parser.addoption("--slice-all", action="store_true", help="take the slice of the other tests too")


def pytest_collection_modifyitems(config, items):
    """A test's slice follows from its name, so it stays there when others are added."""
    own, count = config.getoption("--slice")
    sliced = (item for item in items if config.getoption("--slice-all") or item.get_closest_marker("wide"))
    others = [item for item in sliced if zlib.crc32(item.nodeid.encode()) % count != own]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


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
