"""The state that `sdpa_kernel` sets."""

import contextlib

import torch
from torch.nn import attention


def backends() -> list[int]:
    """Return the kernels that attention may use now, the preferred first."""
    allowed = {int(each) for each in attention._cur_sdpa_kernel_backends()}
    return [each for each in torch._C._get_sdp_priority_order() if each in allowed]


def with_backends(chosen: list[int]) -> contextlib.AbstractContextManager[object]:
    return attention.sdpa_kernel(list(map(attention.SDPBackend, chosen)), set_priority=True)


def restore(earlier: list[int]) -> None:
    if backends() != earlier:
        attention._sdpa_kernel(list(map(attention.SDPBackend, earlier)), set_priority=True)
