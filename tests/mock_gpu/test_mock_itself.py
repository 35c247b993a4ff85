"""The mock sees the faults that the other tests say are absent."""

import pytest
import torch
import torch.distributed as dist
from rehearsal import as_first_rank, steady, traced


def _matrix(rows, columns):
    return torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda")


def test_sees_a_wait_of_the_host():
    with traced() as trace:
        _matrix(8, 8).sum().item()
    assert trace.counts["sync"] == 1
    with pytest.raises(RuntimeError, match="synchronizing"):
        steady(lambda x: (x @ x).sum().item(), _matrix(8, 8))


def test_sees_odd_sizes_strides_and_addresses():
    with traced() as trace:
        _matrix(5, 16) @ _matrix(16, 24)
        _matrix(8, 16) @ _matrix(16, 25)
        torch.nn.functional.linear(_matrix(16, 20)[:, :16], _matrix(32, 16), _matrix(1, 32)[0])
        _matrix(1, 513)[0, 1:].view(32, 16) @ _matrix(16, 8)
    assert trace.counts["product"] == 4 and trace.unaligned == {(25, 8, 16), (32, 16, 16), (8, 32, 16)}


def test_sees_what_runs_beside_a_collective():
    x = _matrix(8, 8)
    with as_first_rank(2), traced() as trace:
        for products in (0, 2):
            work = dist.all_reduce(_matrix(8, 8), async_op=True)
            for _ in range(products):
                x @ x
            work.wait()
            x @ x
    assert [(each.bytes, each.beside) for each in trace.sent()] == [(128, 0), (128, 2)]
