"""The versions of torch that have been tested, and what happens on a newer one."""

import contextlib
import os
import warnings
from typing import Any
from unittest import mock

import torch

#: The newest release on which the tests run. requirements-newest.txt names it for them.
NEWEST_TESTED = "2.16"


def is_untested() -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) > tuple(map(int, NEWEST_TESTED.split(".")))


def warn_if_untested() -> None:
    """Warn on the job's first rank."""
    if is_untested() and os.environ.get("RANK", "0") == "0":
        warnings.warn(
            f"tpcompile has been tested up to torch {NEWEST_TESTED}, and this is {torch.__version__}. It reads torch's "
            "private names, so check your model with `tpcompile verify --backend inductor` before a long run.",
            stacklevel=3,
        )


def unusable(cause: Exception) -> RuntimeError:
    """Return the error for a torch that lacks a name without which nothing can be split."""
    return RuntimeError(
        f"tpcompile cannot run on torch {torch.__version__}: {cause}. Upgrade tpcompile, or install a torch from 2.11 "
        f"to {NEWEST_TESTED}."
    )


def patched_if_present(owner: Any, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    """Replace an attribute for a block, unless torch has renamed it. For patches that no result depends on."""
    return mock.patch.object(owner, name, value) if hasattr(owner, name) else contextlib.nullcontext()
