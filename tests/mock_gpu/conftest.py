import gc
import warnings

import pytest
import torch

import tpcompile


@pytest.fixture(autouse=True)
def _on_an_empty_mock():
    assert torch.cuda.is_available() and torch.cuda.get_device_name() == "Mock GPU", "Run `make test-mock-gpu`."
    while gc.collect():  # so that no test counts another's memory
        pass
    with warnings.catch_warnings():
        warnings.simplefilter("error", tpcompile.FallbackWarning)
        warnings.filterwarnings("error", category=FutureWarning, module=r"torch\.distributed|tpcompile")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        yield
