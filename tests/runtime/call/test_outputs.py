"""Which ops leave a split output split, and which give a plain tensor that one rank may read alone."""

import torch
from parity import TP2, assert_close, measure

import tpcompile
from tpcompile.distributed import Cut, Split
from tpcompile.distributed.mesh import axes_of
from tpcompile.tensors.split import SplitTensor, part_of


@torch.library.custom_op("tests::grouped", mutates_args=())
def grouped(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * scale.repeat_interleave(x.shape[-1] // scale.shape[-1])


grouped.register_fake(lambda x, scale: torch.empty_like(x))
tpcompile.register_rule(grouped, "...f,f->...f")

ROWS = torch.tensor([2, 0])
STAY_SPLIT = {
    "rows": lambda z: z[ROWS],
    "masked rows": lambda z: z.flatten(0, 1)[torch.arange(15) % 4 == 0],
    "index_select": lambda z: z.index_select(1, ROWS),
    "cat": lambda z: torch.cat([z, z], 1),
    "moved": lambda z: (z[:, 1:].transpose(0, 2) / 2).double()[:, 0],
    "own op": lambda z: grouped(z, torch.arange(8.0)),
    "own op, broadcast": lambda z: grouped(z, torch.tensor([3.0])),
}
GATHER = {
    "two indices": lambda z: z[ROWS, ROWS],
    "second dimension": lambda z: z[:, ROWS],
    "two-dimensional mask": lambda z: z[torch.arange(15).view(3, 5) % 2 == 0],
    "classes": lambda z: z[..., 1:],
    "squeezed": lambda z: z[:1].squeeze(),
    "cat with a plain tensor": lambda z: torch.cat([z, torch.ones(1, 5, 8)]),
    "sigmoid": torch.sigmoid,
    "own op, grouped": lambda z: grouped(z, torch.arange(4.0)),
}


def _on_logits(mesh):
    dense, split = torch.arange(120.0).view(3, 5, 8), Split(Cut.even(2, 8, 2), axes_of(mesh).tp, vocabulary=True)
    for name, function in (STAY_SPLIT | GATHER).items():
        ran = measure(lambda: function(SplitTensor(part_of(dense, split), split)))  # noqa: B023
        assert (type(ran.result), ran.counts) == (
            (SplitTensor, {}) if name in STAY_SPLIT else (torch.Tensor, {"all_gather": 1})
        ), name
        assert_close(ran.result, function(dense), name)
    mask = dense % 3 == 0
    assert torch.equal(dense[SplitTensor(part_of(mask, split), split)], dense[mask])


def test_ops_on_split_logits(ranks):
    ranks.run(_on_logits, TP2)
