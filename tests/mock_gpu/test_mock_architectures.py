"""Architectures under Inductor and CUDA's own autocast, with their dropout on."""

from unittest import mock

import peft
import pytest
import shrunk
import torch
import torch.nn.functional as F
import zoo
from parity import masks_of
from ranks import wide
from rehearsal import attention_kernels, llama, mesh_of, parallelized, steady, text, training_step
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import tpcompile
from tpcompile.ops import counting
from tpcompile.passes.ir.kernels import Numbering
from tpcompile.passes.parallel.splitter import Splitter
from tpcompile.passes.rules.table import is_product
from tpcompile.runtime.call.model import runtime_of

FLASH, EFFICIENT = ["flash", "flash_backward"], ["efficient", "efficient_backward"]
IN_BF16 = [
    "llama-tied", "llama-9-heads", "qwen3", "gemma2", "phi3", "olmo2", "gpt2", "gpt-neox", "bloom", "falcon", "bert",
    "t5", "vit", "whisper",
]  # fmt: skip


def _zoo_model(name):
    """With sizes that the fused attention kernels take."""
    sizes = {48: 64, 12: 16, 54: 144, 100: 128}
    wider = {key: sizes[value] for key, value in zoo.MODELS[name][2].items() if type(value) is int and value in sizes}
    rates = ("dropout", "pdrop", "dropout_prob", "dropout_rate")
    dropout = {key: 0.1 for key in vars(zoo.config_of(name)) if key.endswith(rates)}
    return zoo.build(name, layers=1, **wider, **dropout)


def _zoo_batch(name, tokens):
    return {key: value.cuda() for key, value in zoo.batch(name, tokens=tokens).items()}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.bfloat16) for name in IN_BF16), ("gpt2", torch.float16), ("llama", torch.float16)],
    ids=str,
)
def test_trains_at_changing_lengths_and_never_waits(name, dtype):
    """The host may read the batch's integers, which on the mock have always arrived."""
    with mesh_of(dp=2, tp=2) as mesh:
        step = training_step(tpcompile.parallelize(_zoo_model(name), mesh, param_dtype=dtype), dtype == torch.float16)
        step(_zoo_batch(name, 13))
        trace = steady(step, batch := _zoo_batch(name, 19))
        assert all(trace.counts[kind] >= 2 for kind in ("all_reduce", "all_gather", "reduce_scatter"))
        assert not any("math" in kernel for kernel in attention_kernels(step, batch))


@pytest.mark.parametrize(
    ("dtype", "changes", "masked", "kernels"),
    [
        (torch.bfloat16, {}, False, FLASH),
        pytest.param(torch.float16, {}, False, FLASH, marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, {"attention_dropout": 0.1}, True, EFFICIENT, marks=pytest.mark.wide),
        pytest.param(torch.bfloat16, {"head_dim": 512}, False, EFFICIENT, marks=pytest.mark.wide),  # too wide for flash
        pytest.param(None, {}, False, EFFICIENT, marks=pytest.mark.wide),
    ],
    ids=str,
)
def test_rank_with_one_kv_head_keeps_a_fused_kernel(dtype, changes, masked, kernels):
    with mesh_of(tp=2) as mesh:
        step = training_step(parallelized(llama(**changes), mesh, dtype))
        batch = text(rows=2) | ({"attention_mask": text(rows=2)["labels"]} if masked else {})
        assert not steady(step, batch).unaligned
        assert attention_kernels(step, batch) == kernels


@pytest.mark.parametrize("kind", wide(["position_ids", "attention_mask"], ["position_ids"]))
def test_packed_and_padded_rows_have_no_mask_and_count_their_labels_first(kind):
    tokens = 32_768
    with mesh_of(tp=2) as mesh:
        model = parallelized(llama(), mesh)
        step, batch = training_step(model), text(tokens=tokens) | {kind: text(tokens=tokens)["labels"]}
        assert steady(step, batch).peak_bytes < tokens * tokens / 2
        assert masks_of(model) == ["formula"]
        nodes = list(runtime_of(model).last_graphs[0].rewritten.nodes)
        assert next(node for node in nodes if node.target is counting.announce) < next(filter(is_product, nodes))
        for length in (1000, 77):  # any length, and one shorter than a tile
            step(text(tokens=length) | {kind: text(tokens=length)["labels"]})


class _BroadcastHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.shared, self.out = nn.Linear(256, 256), nn.Linear(256, 128), nn.Linear(256, 256)

    def forward(self, x):
        query = self.query(x).unflatten(-1, (4, 64)).transpose(1, 2)
        key, value = (each[:, None].expand_as(query) for each in self.shared(x).chunk(2, -1))
        return self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))


def test_kv_head_that_the_model_itself_broadcasts():
    with mesh_of(tp=2) as mesh:
        model = tpcompile.parallelize(_BroadcastHeads(), mesh, param_dtype=torch.bfloat16)
        assert attention_kernels(lambda x: model(x).sum().backward(), torch.empty(1, 64, 256, device="cuda")) == FLASH


class _Flex(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 3 * 192), nn.Linear(192, 64)

    def forward(self, x):
        query, key, value = (each.unflatten(-1, (3, 64)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        result = flex_attention(query, key, value, lambda score, row, head, own, seen: score + head * (seen - own))
        return self.out(result.transpose(1, 2).flatten(2))


@pytest.mark.wide
def test_flex_attention_on_heads_that_cp_pads():
    """The mock is the first rank, so it is given the numbers of the last, which has the padding."""
    with mesh_of(cp=2) as mesh, mock.patch.object(Splitter, "_numbering", return_value=Numbering(2, 3)) as numbering:
        model = tpcompile.parallelize(_Flex(), mesh, param_dtype=torch.bfloat16, strict=True)
        trace = steady(lambda x: model(x).sum().backward(), torch.empty(1, 256, 64, device="cuda"))
        assert numbering.called and trace.counts["all_to_all"] == 8


@pytest.mark.parametrize("dtype", wide([torch.bfloat16, torch.float16], [torch.float16]), ids=str)
def test_lora_on_a_half_precision_base(dtype):
    lora = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.1)
    model = peft.get_peft_model(llama().to(dtype), lora, low_cpu_mem_usage=True)
    with mesh_of(dp=2, tp=2) as mesh:
        step = training_step(parallelized(model, mesh, dtype, sequence_parallel=True), dtype == torch.float16)
        assert not steady(step, text()).unaligned
        assert attention_kernels(step, text()) == FLASH


@pytest.mark.parametrize(("words", "neurons", "tp"), [(50_257, 512, 1), (32_016, 10_936, 8)])
def test_odd_vocabularies_and_shares_give_aligned_products(words, neurons, tp):
    model = llama(vocab_size=words, intermediate_size=neurons, num_attention_heads=8)
    with mesh_of(dp=2, tp=tp) as mesh:
        assert not steady(training_step(parallelized(model, mesh, backend="eager")), text(tokens=61)).unaligned


@pytest.mark.wide
def test_vision_language_model_is_one_graph_and_its_forward_never_waits():
    """In backward torch's `masked_scatter` reads a count, which is garbage on the mock."""
    model = shrunk.built(name := "gemma3" + shrunk.WITH_MEDIA)
    batch = {key: value.cuda() for key, value in shrunk.batch(model, name).items()}
    with mesh_of(dp=2, tp=2) as mesh:
        tpcompile.parallelize(model, mesh, param_dtype=torch.bfloat16, strict=True)
        steady(lambda batch: model(**batch), batch)
        assert len(runtime_of(model).last_graphs) == 1
