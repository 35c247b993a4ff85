"""`flex_attention` and variable-length flash attention are cut by heads."""

from unittest import mock

import plain_models as plain
import pytest
import torch
import torch.nn.attention.flex_attention as flex
import torch.nn.attention.varlen
import torch.nn.functional as F
import zoo
from parity import CP2, CP3, CP_TP, TOKENS, TP2, TP4, assert_close, compare_step, measure, mesh_id, on_device, pair
from ranks import BACKEND
from torch import Tensor, nn

import tpcompile

HEADS, KV_HEADS, SIZE = 4, 2, 16


def _attention(attend, heads=HEADS, kv_heads=KV_HEADS, **parts):
    def forward(m, x):
        q, k, v = (each(x).unflatten(-1, (-1, SIZE)) for each in (m.q, m.k, m.v))
        return m.out(attend(m, q, k, v).flatten(-2))

    sizes = {"q": heads, "k": kv_heads, "v": kv_heads}
    linears = {name: nn.Linear(plain.WIDTH, count * SIZE) for name, count in sizes.items()}
    return plain.WithLoss(plain.Function(forward, out=nn.Linear(heads * SIZE, plain.WIDTH), **linears, **parts))


def _flex_model(device="cpu", heads=HEADS, kv_heads=KV_HEADS):
    def attend(m, q, k, v):
        def score(value, batch, head, query, key):
            return value * (1 + head) + m.slopes[head] * (query - key)

        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return flex.flex_attention(q, k, v, score, m.mask, enable_gqa=True).transpose(1, 2)

    mask = flex.create_block_mask(lambda b, h, q, k: q + h >= k, None, heads, TOKENS, TOKENS, device)
    return _attention(attend, heads, kv_heads, slopes=plain.weight(heads), mask=mask)


def _flex_gradients(mesh):
    """Torch refuses flex_attention's backward on the CPU for want of a kernel, but its reference one runs."""
    with mock.patch.object(flex, "_validate_device", lambda *tensors: None):
        step = compare_step(mesh, *pair(_flex_model, mesh), plain.batch())
    assert step.forward.counts == {"all_reduce": 1} and step.work_share < 1.3 / mesh.size()


@pytest.mark.parametrize("shape", [TP2, pytest.param(TP4, marks=pytest.mark.wide)], ids=mesh_id)
def test_flex_attention_sees_dense_head_numbers_and_sums_captured_gradients(ranks, shape):
    ranks.run(_flex_gradients, shape)


def _flex_on_padded_heads(mesh, heads, kv_heads):
    with mock.patch.object(flex, "_validate_device", lambda *tensors: None):
        step = compare_step(mesh, *pair(lambda: _flex_model("cpu", heads, kv_heads), mesh), plain.batch())
    assert step.forward.counts["all_to_all"] == 4 and step.work_share < 1.2 / mesh.size()


@pytest.mark.parametrize(
    ("shape", "heads", "kv_heads"),
    [(CP_TP, 6, 2), *(pytest.param(*case, marks=pytest.mark.wide) for case in [(CP2, 9, 3), (CP3, 4, 2)])],
    ids=mesh_id,
)
def test_flex_attention_is_split_where_cp_does_not_divide_its_heads(ranks, shape, heads, kv_heads):
    ranks.run(_flex_on_padded_heads, shape, heads, kv_heads)


def _flex_kernel(mesh):
    with mock.patch.object(flex, "_validate_device", lambda *tensors: None):
        dense, model = pair(lambda: _flex_model(mesh.device_type), mesh, backend=BACKEND)
        return compare_step(mesh, dense, model, on_device(plain.batch(), mesh)).work_share


@pytest.mark.gpu
@pytest.mark.wide
@pytest.mark.parametrize("shape", [TP2, CP2, CP3], ids=mesh_id)
def test_flex_attention_on_the_devices_kernel(device_ranks, shape):
    assert max(device_ranks.run(_flex_kernel, shape)) < 0.65


@torch.no_grad()
def _flex_llama(mesh, backend):
    dense, model = pair(lambda: zoo.build("llama", "flex_attention", 1, head_dim=SIZE).eval(), mesh, backend=backend)
    dense.set_attn_implementation("sdpa")
    ids = zoo.batch()["input_ids"]
    with pytest.warns(tpcompile.FallbackWarning, match="graph break") as caught:  # where transformers makes the mask
        for _ in range(2):
            model(ids)
    assert not any("Gathered" in str(each.message) for each in caught), caught[0].message
    actual = measure(lambda: model(ids).logits)
    assert_close(actual.result, dense(ids).logits)
    assert actual.counts == {"all_reduce": 3, "all_gather": 1}


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.wide
def test_transformers_flex_attention(ranks, backend):
    ranks.run(_flex_llama, TP2, backend)


def _reference(q, k, v, ends, slopes):
    sequence = torch.bucketize(torch.arange(len(q)), ends, right=True)
    distance = torch.arange(len(q)) - torch.arange(len(q))[:, None]
    bias = (slopes[:, None, None] * distance).masked_fill(sequence != sequence[:, None], -torch.inf)
    heads_first = (each.transpose(0, 1) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, bias, enable_gqa=True).transpose(0, 1).contiguous()


# The package needs a GPU. These have the names and the leading arguments of its ops, and torch code inside.
@torch.library.custom_op("flash_attn_for_tests::_flash_attn_varlen_forward", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, dropout_p: float, alibi_slopes: Tensor
) -> tuple[Tensor, Tensor]:
    return _reference(q, k, v, cu_seqlens_q, alibi_slopes), q.new_zeros(q.shape[1], q.shape[0])


@torch.library.custom_op("flash_attn_for_tests::_flash_attn_varlen_backward", mutates_args=())
def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, alibi_slopes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grads = torch.func.vjp(lambda *qkv: _reference(*qkv, cu_seqlens_q, alibi_slopes), q, k, v)[1](dout)
    return tuple(grad.contiguous() for grad in grads)


_forward.register_fake(lambda q, *rest: (q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0])))
_backward.register_fake(lambda dout, q, k, v, *rest: tuple(each.new_empty(each.shape) for each in (q, k, v)))
_flash = torch.ops.flash_attn_for_tests


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, ends, slopes):
        ctx.save_for_backward(q, k, v, ends, slopes)
        return _flash._flash_attn_varlen_forward(q, k, v, ends, 0.0, alibi_slopes=slopes)[0][..., : q.size(2)]

    @staticmethod
    def backward(ctx, grad):
        return *_flash._flash_attn_varlen_backward(grad, *ctx.saved_tensors), None, None


def _packed(kernel):
    def attend(m, q, k, v):
        ends = torch.tensor([0, 5, 30, len(q) * TOKENS], dtype=torch.int32)
        return kernel(*(each.flatten(0, 1) for each in (q, k, v)), ends).view_as(q)

    return _attention(attend)


def _flash_function(mesh):
    def build():
        return _packed(lambda *operands: _Varlen.apply(*operands, torch.arange(HEADS) / 10))

    step = compare_step(mesh, *pair(build, mesh), plain.batch())
    assert step.forward.counts == {"all_reduce": 1} and step.work_share < 1.3 / mesh.size()


@pytest.mark.parametrize("shape", [TP2, TP4], ids=mesh_id)
def test_autograd_function_around_a_flash_kernel(ranks, shape):
    ranks.run(_flash_function, shape)


KERNELS = {
    "_varlen_attn": lambda q, k, v, ends: torch.ops.torch_attn._varlen_attn(q, k, v, ends, ends, 25, 25)[0],
    "_flash_attention_forward": lambda q, k, v, ends: torch.ops.aten._flash_attention_forward(
        q, k, v, ends, ends, 25, 25, 0.0, True, False
    )[0],
}


@pytest.mark.parametrize("name", KERNELS)
def test_torchs_own_kernels_are_cut_in_the_graph(name):
    report = tpcompile.explain(_packed(KERNELS[name]), tp=2, example_inputs=plain.batch())
    assert not report.findings and name in report.text(full=True)
    assert [(each.phase, each.kind) for each in report.collectives] == [("forward", "all-reduce")]
    assert report.work.rank == report.work.dense // 2
