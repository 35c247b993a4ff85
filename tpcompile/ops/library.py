"""Defining our ops in `torch.library`.

An op's only kernel applies an `autograd.Function`. AOTAutograd traces through it, so Inductor sees functional
collectives, and yet graphs that hold the op can be cached.
"""

from collections.abc import Callable
from typing import Any

import torch

from tpcompile.compat.dispatch import OpOverload

_library = torch.library.Library("tpcompile", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any]) -> OpOverload:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.tpcompile, name).default
