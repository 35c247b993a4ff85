"""A lazy tensor has the values of the real one, and a part of it reads only what that part needs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tpcompile.checkpoint.lazy import Lazy

IN_PARTS = {
    "cast": lambda x: x.double().contiguous(),
    "transpose": lambda x: x.transpose(0, -1),
    "permute": lambda x: x.permute(*range(1, x.ndim), 0),
    "chunk": lambda x: x.chunk(2, -1)[-1],
    "split": lambda x: x.split([0, len(x)])[1],
    "stack": lambda x: torch.stack(x.unbind(0), -1),
    "cat": lambda x: torch.cat([x[-1:], x[:-1]]),
    "squeeze": lambda x: x[:, None].squeeze(1).squeeze(0)[None] if len(x) == 1 else x[:, None].squeeze(1),
}
WHOLE = {
    "reshape": lambda x: x.reshape(x.shape[::-1]),
    "stride": lambda x: x[::2],
    "arithmetic": lambda x: 2 * x + 1,
    "mask": lambda x: x[[at % 2 == 0 for at in range(len(x))]],
    "write": lambda x: x.clone().mul_(3),
}


def _written(change):
    def written(x):
        before, view = x * 1, (own := x.clone())[-1:]
        change(own)
        return torch.cat([before, own, view])

    return written


WHOLE |= {
    "write to a row": _written(lambda x: x[-1].zero_()),
    "set an item": _written(lambda x: x.transpose(0, -1).__setitem__(0, 7)),
    "write through data": _written(lambda x: x.data.view(-1).mul_(2) if isinstance(x, Lazy) else x.mul_(2)),
    "set data": _written(lambda x: setattr(x, "data", x + 1)),
}


def _counting(real, reads):
    return Lazy(real.shape, real.dtype, lambda index: reads.append(real[index].numel()) or real[index])


@given(names=st.lists(st.sampled_from([*IN_PARTS, *WHOLE]), max_size=5), data=st.data())
def test_any_part_after_any_ops(names, data):
    real, reads = torch.arange(60.0).view(3, 4, 5), []
    lazy = _counting(real, reads)
    for name in names:
        real, lazy = map((IN_PARTS | WHOLE)[name], (real, lazy))
    if isinstance(lazy, Lazy):
        starts = [data.draw(st.integers(0, size - 1)) for size in real.shape]
        index = tuple(
            slice(at, data.draw(st.integers(at + 1, size))) for at, size in zip(starts, real.shape, strict=True)
        )
        real, lazy = real[index], lazy.read(index)
    torch.testing.assert_close(lazy, real, rtol=0, atol=0)
    assert sum(reads) == real.numel() or set(names) & set(WHOLE)


@pytest.mark.parametrize("name", ["reshape", "stride", "arithmetic"])
def test_other_ops_wait_too(name):
    assert isinstance(WHOLE[name](_counting(torch.ones(4, 3), reads := [])), Lazy) and not reads
