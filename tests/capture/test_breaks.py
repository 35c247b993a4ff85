"""Code at which Dynamo would break the graph, and kernels that run behind a break."""

import ctypes
import warnings

import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
from parity import DP2, TP2, compare_step, mesh_id, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

import tpcompile
from tpcompile.ops.head_loss import head_loss
from tpcompile.runtime.call.model import runtime_of


class _Scored(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.table, self.head, self.score = nn.Embedding(37, 16), nn.Linear(16, 37), score

    def forward(self, ids, labels, keep):
        return self.score(self.head(self.table(ids).tanh()), labels, keep)


def _batch():
    ids = torch.randint(37, (4, 6), generator=torch.Generator().manual_seed(0))
    keep = (torch.arange(6) < torch.tensor([[6], [5], [1], [0]])).long()
    return {"ids": ids, "labels": ids.flip(1).masked_fill(keep == 0, 999), "keep": keep}


def _one_mask(logits, labels, keep):
    keep = keep.bool()
    return F.cross_entropy(logits[keep].to(torch.float64).float(), labels[keep], label_smoothing=0.1)


def _equal_masks(logits, labels, keep):
    keep = keep[:, 1:]
    logits, labels = logits[:, :-1][keep != 0].contiguous(), labels[:, 1:][keep != 0]
    return nn.CrossEntropyLoss(ignore_index=3)(logits.view(-1, logits.size(-1)), labels.view(-1))


def _other_masks(logits, labels, keep):
    return F.cross_entropy(logits[keep.flip(1) != 0], labels[keep != 0])


def _mask_is_written(logits, labels, keep):
    flags = keep.flip(1)
    logits = logits[flags != 0]
    flags.copy_(keep)
    return F.cross_entropy(logits, labels[flags != 0])


def _logits_are_written(logits, labels, keep):
    picked = logits[keep := keep.bool()]
    kept = F.leaky_relu(logits, 0.1, True)
    return F.cross_entropy(picked, labels[keep]) + kept.mean()


def _in_a_checkpoint(logits, labels, keep):
    return checkpoint(_one_mask, logits, labels, keep, use_reentrant=False)


def _narrow_assert(logits, labels, keep):
    assert keep.to(torch.uint8).max().item() < 256
    return logits.square().mean()


def _reads_the_count(logits, labels, keep):
    logits = logits[keep := keep.bool()]
    return F.cross_entropy(logits, labels[keep], reduction="sum") / logits.shape[0]


def _for_each_row(logits, labels, keep):
    return F.cross_entropy(logits[keep := keep.bool()], labels[keep], reduction="none").mean()


def _fused(mesh, score):
    dense, model = pair(lambda: _Scored(score), mesh)
    compare_step(mesh, dense, model, _batch())
    (graph,) = runtime_of(model).last_graphs
    assert graph.rewritten.find_nodes(op="call_function", target=head_loss)


@pytest.mark.parametrize(("score", "shape"), [(_one_mask, TP2), (_equal_masks, TP2), (_equal_masks, DP2)], ids=mesh_id)
def test_loss_on_masked_rows_is_fused_in_one_graph(ranks, score, shape):
    ranks.run(_fused, shape, score)


def _broken(mesh, score):
    with pytest.warns(tpcompile.FallbackWarning, match="graph break"):
        compare_step(mesh, *pair(lambda: _Scored(score), mesh), _batch())


@pytest.mark.parametrize(
    "score",
    [
        _other_masks,
        _mask_is_written,
        _logits_are_written,
        _in_a_checkpoint,
        _narrow_assert,
        _reads_the_count,
        _for_each_row,
    ],
)
def test_any_other_use_of_masked_rows_or_items_breaks_and_stays_right(ranks, score):
    ranks.run(_broken, TP2, score)


def _asserting(logits, labels, keep):
    assert keep.max().item() <= 1
    return logits.square().mean()


def _asserted(mesh):
    dense, model = pair(lambda: _Scored(_asserting), mesh)
    compare_step(mesh, dense, model, batch := _batch())
    with pytest.raises(RuntimeError, match=r"(?i)assert"):
        model(**batch | {"keep": 2 * batch["keep"]})


def test_assert_on_an_item_stays_in_the_graph_and_still_fails(ranks):
    ranks.run(_asserted, TP2)


def _at_address(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=torch.float32).as_strided(tensor.shape, tensor.stride())


class _Kernel(torch.autograd.Function):
    """It reads its operands by their addresses, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return _at_address(x) * _at_address(scale)

    @staticmethod
    def backward(ctx, grad):
        x, scale, grad = map(_at_address, (*ctx.saved_tensors, grad.contiguous()))
        return grad * scale, (grad * x).sum(0)


@torch.compiler.disable
def _kernel(x, scale):
    return _Kernel.apply(x, scale)


class _WithKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.scale = nn.Linear(8, 32), nn.Linear(32, 8), nn.Parameter(torch.ones(32))

    def forward(self, x):
        hidden = self.up(x).tanh()
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():  # the plan's trace
            return self.down(hidden * self.scale)
        return F.cross_entropy(self.down(_kernel(hidden, self.scale)), x.argmax(1))


def _by_address(mesh):
    dense, model = pair(_WithKernel, mesh, strict=False)
    with pytest.warns(tpcompile.FallbackWarning, match="Gathered scale"):
        compare_step(mesh, dense, model, {"x": torch.arange(32.0).view(4, 8).sin()})


@pytest.mark.parametrize("shape", [TP2, DP2], ids=mesh_id)
def test_kernel_that_takes_addresses_gets_dense_operands(ranks, shape):
    ranks.run(_by_address, shape)


def _written_by_address(mesh):
    _, model = pair(_WithKernel, mesh, strict=False)

    @torch.compiler.disable
    def doubles(*_):
        _at_address(model.scale).mul_(2)

    model.down.register_forward_pre_hook(doubles)
    with pytest.raises(RuntimeError, match="wrote to a gathered copy of scale"):
        model(torch.ones(4, 8))


def test_kernel_that_writes_to_a_gathered_weight_is_refused(ranks):
    ranks.run(_written_by_address, TP2)


def _layers_around_breaks(mesh):
    def forward(m, x):
        for block in m.blocks:
            x = block(x).tanh()
            torch._dynamo.graph_break()
        return x.square().mean()

    def build():
        return plain.Function(forward, blocks=torch.nn.ModuleList(plain.gated() for _ in range(6)))

    dense, model = pair(build, mesh, strict=False)
    with warnings.catch_warnings(action="ignore"):
        assert compare_step(mesh, dense, model, {"x": plain.batch()["x"]}).work_share < 0.6
    return len(graphs := runtime_of(model).last_graphs), len(set(graphs))


def test_layers_that_are_called_one_by_one_share_one_graph(ranks):
    assert ranks.run(_layers_around_breaks, TP2)[0] == (6, 2)  # the first layer's input has no gradient
