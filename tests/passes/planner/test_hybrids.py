"""Linear attention, state-space layers and short convolutions are split by heads or channels."""

import math

import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import zoo
from parity import BOTH, CP2, ROWS, TOKENS, TP2, compare_step, mesh_id, on_device, pair
from ranks import wide
from torch import Tensor, nn

import tpcompile

_SIZES = {"hidden_size": zoo.WIDTH, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention"]}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
#: Each one's options, and the activation-sized all-reduces of its one layer.
HYBRIDS = {
    "qwen3_5_text": (_DELTA, 2),
    "qwen3_next": (_DELTA | {"num_experts": 0}, 2),
    "mamba2": ({"num_heads": 8, "head_dim": 12, "n_groups": 2, "state_size": 4, "chunk_size": 8}, 1),
    "mamba": ({"state_size": 4}, 1),
    "lfm2": ({"layer_types": ["conv"]}, 2),
}


def _build(name):
    options = _SIZES | HYBRIDS[name][0] | {"vocab_size": zoo.VOCABULARY, "num_hidden_layers": 1, "use_cache": False}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **options))


def _step(mesh, name):
    return compare_step(mesh, *pair(lambda: _build(name), mesh), on_device(zoo.batch(), mesh), 1e-4)


@pytest.mark.parametrize("name", wide(HYBRIDS, but=["qwen3_5_text", "mamba2"]))
def test_mixer_takes_one_all_reduce_each_way(ranks, name):
    for step in ranks.run(_step, TP2, name):
        assert step.work_share <= 0.6 and step.forward.counts["all_gather"] == 1  # the loss's
        size = ROWS * TOKENS * zoo.WIDTH
        assert step.forward.sized(size) == step.backward.sized(size) == HYBRIDS[name][1] + 1


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "name"), [(BOTH, "qwen3_5_text"), (CP2, "qwen3_5_text"), (CP2, "mamba2"), (CP2, "lfm2")], ids=mesh_id
)
def test_mixer_on_other_axes(device_ranks, shape, name):
    for step in device_ranks.run(_step, shape, name):
        assert step.bytes_share < 1.2 / math.prod(shape) and step.work_share < 0.65


def test_over_cp_a_scan_stays_split_by_heads_however_many_chunks_it_has():
    reports = [tpcompile.explain(_build("qwen3_5_text"), 1, 1, zoo.batch(tokens=n), cp=2) for n in (100, 200)]
    sent = [[each.phase for each in report.collectives if each.kind == "all-to-all"] for report in reports]
    assert [each.count("forward") for each in sent] == [8, 8] and not reports[0].findings


def _reference(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)))


# causal-conv1d needs a GPU. These have the names and the conventions of its ops, and torch code inside.
@torch.library.custom_op("conv_for_tests::_causal_conv1d_fwd_cpp", mutates_args=["out"])
def _forward(x: Tensor, weight: Tensor, bias: Tensor, out: Tensor) -> None:
    assert x.stride(1) == 1 and x.stride(2) % 8 == 0, "the kernel takes aligned channels, innermost"
    out.copy_(_reference(x, weight, bias))


@torch.library.custom_op("conv_for_tests::_causal_conv1d_bwd_cpp", mutates_args=["grads"])
def _backward(x: Tensor, weight: Tensor, bias: Tensor, dout: Tensor, grads: list[Tensor]) -> None:
    torch._foreach_copy_(grads, torch.func.vjp(_reference, x, weight, bias)[1](dout))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, bias)
        _forward(x, weight, bias, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, grad):
        _backward(*ctx.saved_tensors, grad, grads := [torch.empty_like(each) for each in ctx.saved_tensors])
        return tuple(grads)


def _kernel(mesh, backend):
    def forward(m, x):
        values, gates = m.into(x).split([32, 8], -1)  # a rank's rows are 20 wide
        mixed = _Convolution.apply(values.mT, m.taps, m.bias).mT
        return m.out((mixed.unflatten(-1, (8, 4)) * gates[..., None]).flatten(-2))

    def build():
        linears = {"into": nn.Linear(plain.WIDTH, 40), "out": nn.Linear(32, plain.WIDTH)}
        return plain.WithLoss(plain.Function(forward, taps=plain.weight(32, 3), bias=plain.weight(32), **linears))

    step = compare_step(mesh, *pair(build, mesh, backend=backend), plain.batch())
    assert step.forward.counts == {"all_reduce": 1} and step.work_share < 0.65


@pytest.mark.parametrize("backend", wide(["eager", "inductor"], but=["eager"]))
def test_causal_conv1d_kernel_is_split_by_channels(ranks, backend):
    ranks.run(_kernel, TP2, backend)
