"""A pipeline against the dense model, on real ranks."""

import contextlib
import warnings
from unittest import mock

import parity
import plain_models as plain
import pytest
import ragged
import torch
import torch.nn.functional as F
import zoo
from parity import (
    PP2,
    PP3,
    PP_CP,
    PP_DP,
    PP_REPLICAS,
    PP_TP,
    assert_close,
    assert_same_gradients,
    compare_step,
    compare_training,
    measure,
    mesh_id,
    own_rows,
    pair,
)
from ranks import wide, wide_rows
from torch import nn

import tpcompile
from tpcompile.runtime.call import batched
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.call.stages import run_in_stages

OTHERS = ("gpt2", "gemma2", "bert", "vit", "whisper", "bloom", "opt", "qwen2-moe")


def micro_batches(model):
    return max(history.micro_batches for history in runtime_of(model).last_graphs)


def _llama(name="llama", layers=4, **changes):
    return lambda: zoo.build(name, layers=layers, **changes)


def _step(mesh, name):
    dense, model = pair(lambda: zoo.build(name, layers=2 if name in ("t5", "whisper") else 4).eval(), mesh)
    step = compare_step(mesh, dense, model, zoo.batch(name))
    return step.work_share, step.bytes_share, micro_batches(model)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("llama-tied", PP3), ("llama", PP_TP), ("t5", PP2),
        *wide_rows(("llama", PP2), ("llama", PP_CP), ("llama", PP_REPLICAS), ("llama-tied", PP_DP), ("t5", PP_TP)),
        *wide_rows(("mixtral", PP2), ("mixtral", PP_TP), *((name, PP2) for name in OTHERS)),
    ],
    ids=mesh_id,
)  # fmt: skip
def test_a_step_equals_dense_and_each_stage_does_its_share(ranks, name, shape):
    work, stored, counts = zip(*ranks.run(_step, shape, name), strict=True)
    peers, rows = shape[0] * shape[3] * shape[4], 4 // (shape[1] * shape[2])
    assert set(counts) == {rows}
    assert max(work) < 1.45 / peers and max(stored) < 1.5 * shape[1] / len(stored)


def _training(mesh, options):
    dense, model = pair(_llama("llama-tied"), mesh, micro_batches=3, **options)
    sizes = [(8, 11), (8, 11), (10, 17), (2, 6), (14, 5)]
    compare_training(mesh, dense, model, [zoo.batch(seed=at, rows=r, tokens=t) for at, (r, t) in enumerate(sizes)])
    return micro_batches(model)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (PP_DP, {}),
        *wide_rows((PP2, {"backend": "inductor"}), (PP_TP, {"sequence_parallel": True, "recompute": "full"})),
    ],
    ids=mesh_id,
)
def test_training_follows_dense_while_rows_and_lengths_change(ranks, shape, options):
    assert set(ranks.run(_training, shape, options)) == {3}


def _traffic(mesh, count):
    dense, model = pair(_llama(use_cache=True), mesh, micro_batches=count)
    step = compare_step(mesh, dense, model, zoo.batch(rows=16, padded=False))
    return step.forward.counts, step.backward.counts, max(step.forward.bytes), step.backward.work


def test_dp_gathers_and_reduces_once_and_only_the_boundary_travels(ranks):
    few, many = (ranks.run(_traffic, PP_DP, count)[0] for count in (2, 8))
    assert few[1] == many[1] and few[1]["all_to_all"] == few[0]["all_gather"] == many[0]["all_gather"] > 0
    assert many[0]["send"] == many[0]["recv"] == 4 * few[0]["send"] == 8 * 3  # two chunks on each stage
    assert many[0]["broadcast"] == few[0]["broadcast"] == 1  # the sums of the loss and their counts, and no cache
    assert many[3] == 0  # backward only scales


def _held(mesh, rows):
    """The most bytes that autograd has saved at once."""
    _, model = pair(_llama(), mesh, micro_batches=rows)
    batch, now, most = zoo.batch(rows=rows, padded=False), 0, 0

    class Saved:
        def __init__(self, tensor):
            nonlocal now, most
            self.tensor, now = tensor.detach(), now + tensor.nbytes
            most = max(most, now)

        def __del__(self):
            nonlocal now
            now -= self.tensor.nbytes

    model(**batch).loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        model(**batch).loss.backward()
    return most


@pytest.mark.wide
def test_activations_do_not_grow_with_the_micro_batches(ranks):
    one, few, many = (ranks.run(_held, PP2, rows) for rows in (1, 8, 24))
    assert many == few and one[0] < few[0] <= 2.6 * one[0]


def _other_results(mesh):
    dense, model = pair(_llama("llama-tied"), mesh)
    batch = zoo.batch()
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}

    def outside(model):
        return F.cross_entropy(model(**inputs).logits.flatten(0, 1), batch["labels"].flatten())

    def with_more(model):
        output = model(**batch, output_hidden_states=True)
        keys = output.past_key_values.layers[1].keys
        return 3 * output.loss + output.logits.sin().mean() + output.hidden_states[2].mean() + keys.square().mean()

    def twice(model):
        (loss := model(**batch).loss).backward(retain_graph=True)
        return loss / 7

    for loss_of in (outside, with_more, twice):  # their gradients add up
        expected, actual = loss_of(dense), loss_of(model)
        expected.backward(), actual.backward()
        assert_close(actual.detach(), expected.detach(), loss_of.__name__)
        assert_same_gradients(model, dense)
    with pytest.raises(RuntimeError, match="a second time"):
        actual.backward()
    with torch.no_grad():
        expected, actual = dense(**batch), model(**batch)
    assert_close(actual.logits, expected.logits, "logits")
    assert_close(actual.past_key_values.layers[3].values, expected.past_key_values.layers[3].values, "values")
    return micro_batches(model)


@pytest.mark.parametrize("shape", wide([PP2, PP_TP], but=[PP2]), ids=mesh_id)
def test_an_outside_loss_other_results_and_evaluation_equal_dense(ranks, shape):
    assert set(ranks.run(_other_results, shape)) == {4}


def _skipping_with_logits(mesh):
    """Behind a graph break the logits are needed at once, with their padding."""

    def forward(m, batch):
        output = m.inner(**batch)
        torch._dynamo.graph_break()
        return output.loss + output.logits.sin().mean()

    dense, model = pair(lambda: plain.Function(forward, inner=ragged.builder(layers=4)()), mesh, micro_batches=2)
    with warnings.catch_warnings(action="ignore"):
        compare_training(mesh, dense, model, [ragged.ragged_batch()], loss_of=lambda own, batch: own(batch))
    return micro_batches(model)


@pytest.mark.wide
def test_logits_that_are_needed_at_once_have_every_place(ranks):
    assert ranks.run(_skipping_with_logits, PP2) == [2, 2]


def _skipping(mesh):
    dense, model = pair(ragged.with_lora(ragged.builder(layers=4)), mesh, micro_batches=2)
    return (
        ragged.same_step(dense, model, ragged.ragged_batch((13, 24, 14, 17)), mesh),
        parity.skips_tokens(model),
        micro_batches(model),
    )


@pytest.mark.parametrize("shape", wide([PP2, PP_DP, PP_CP], but=[PP2]), ids=mesh_id)
def test_each_micro_batch_skips_its_own_tokens(ranks, shape):
    said, skips, count = ranks.run(_skipping, shape)[0]
    assert skips and count == 2, said


def _experts(mesh, options, changes):
    dense, model = pair(_llama("mixtral", **changes), mesh, **options)
    batch = zoo.batch("mixtral")
    compare_step(mesh, dense, model, batch)
    return micro_batches(model)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "options", "changes", "count"),
    [
        (PP_DP, {"expert_parallel": True}, {}, 2),
        (PP2, {}, {"output_router_logits": True, "router_aux_loss_coef": 1.0}, 4),
    ],
    ids=["dealt", "balancing loss"],
)
def test_experts(ranks, shape, options, changes, count):
    assert set(ranks.run(_experts, shape, options, changes)) == {count}


def _vision(mesh):
    dense, model = pair(lambda: zoo.hf.AutoModelForImageTextToText.from_config(_llava()), mesh)
    batch = zoo.batch()
    batch["input_ids"][:, 2:6], batch["input_ids"][1, 2:6] = 1, 7  # the second row has no image
    batch["pixel_values"] = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"):  # transformers reads the count of image tokens on the host
        compare_step(mesh, dense, model, batch)
    return micro_batches(model)


def _llava():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = zoo.hf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    return zoo.hf.LlavaConfig(vision_config=vision, text_config=zoo.config_of("llama"), image_token_index=1)


@pytest.mark.wide
def test_a_vision_tower_runs_before_the_micro_batches(ranks):
    assert ranks.run(_vision, PP2) == [4, 4]


class Regression(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), between(), nn.Tanh()) for _ in range(4)))
        self.unused = nn.Linear(6, 1)

    def forward(self, x, y):
        hidden = self.layers(x)
        return {"loss": (hidden - y).square().mean(), "other": self.unused(hidden)}


class Shifted(nn.Module):
    """With one row, autograd gives both weights views of one gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return x + self.first[None] + self.second[None]


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def _plain(mesh, between, reason):
    dense, model = pair(lambda: Regression(between), mesh)
    x, y = torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0))
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    with pytest.warns(tpcompile.FallbackWarning, match=reason) if reason else contextlib.nullcontext():
        losses = [each(given, y)["loss"] for each, given in zip((dense, model), inputs, strict=True)]
    for loss in losses:
        loss.backward()
    assert_close(losses[1].detach(), losses[0].detach(), "loss")
    assert_close(inputs[1].grad, inputs[0].grad, "the input's gradient")
    assert_same_gradients(model, dense, 1e-4)
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        assert_close(ours, theirs, "a buffer")
    return micro_batches(model)


def _batch_norm():
    return nn.BatchNorm1d(6)


@pytest.mark.parametrize(
    ("between", "reason"), [(Shifted, ""), (Centered, "mean.* may mix rows"), (_batch_norm, "writes to")]
)
def test_rows_that_depend_on_each_other_run_as_one_micro_batch(ranks, between, reason):
    assert ranks.run(_plain, PP2, between, reason) == [1 if reason else 5] * 2


class Breaking(Regression):
    """It keeps a state from call to call."""

    memory = torch.zeros(1, 1, 6)

    def forward(self, x, y):
        x = x + self.memory.mean((0, 1))
        torch._dynamo.graph_break()
        hidden = self.layers(x)
        self.memory = hidden.detach()[None]
        return (hidden - y).square().mean()


def _behind_a_break(mesh, backend):
    dense, model = pair(lambda: Breaking(nn.Identity), mesh, backend=backend)
    run = model if backend else torch.compile(model, backend="tpcompile")
    values = torch.randn(3, 2, 5, 6, generator=torch.Generator().manual_seed(0))
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(batched, "run_in_stages", wraps=run_in_stages) as spy,
    ):
        batches = [{"x": x, "y": y} for x, y in values]
        compare_training(
            mesh, dense, model, batches, loss_of=lambda own, batch: (run if own is model else own)(**batch)
        )
    return [len(call.args[0]) for call in spy.call_args_list]


@pytest.mark.parametrize("backend", ["eager", pytest.param(None, marks=pytest.mark.wide)])
def test_rows_are_found_behind_a_graph_break(ranks, backend):
    assert ranks.run(_behind_a_break, PP2, backend) == [[5] * 3] * 2


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


def _time_first(m, batch):
    x, y, positions = batch
    hidden = (m.table(x) + m.places(positions)[:, None]).transpose(0, 1)
    for layer in m.layers:
        heads = layer(hidden).unflatten(-1, (2, 4)).transpose(1, 2)
        hidden = hidden + F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
    return F.cross_entropy(F.linear(hidden, Clipped.apply(m.table.weight)).flatten(0, 1), y.flatten())


def _columns(mesh):
    def build():
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        return plain.Function(_time_first, table=nn.Embedding(9, 8), places=nn.Embedding(20, 8), layers=layers)

    dense, model = pair(build, mesh)
    ids = [torch.randint(9, (length, 3), generator=torch.Generator().manual_seed(0)) for length in (12, 16)]
    batches = [(x, x.t().contiguous(), torch.arange(len(x))) for x in ids]
    with warnings.catch_warnings(action="ignore"):
        compare_training(mesh, dense, model, batches, loss_of=lambda own, batch: own(batch))
    x, y, positions = batches[0]
    for bad in (x, y + 9, positions), (x + 9, y, positions):  # though one stage alone reads it
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(bad)
    return micro_batches(model)


def test_a_batch_is_not_cut_along_its_tokens_and_every_stage_refuses_a_bad_index(ranks):
    assert ranks.run(_columns, PP2) == [1, 1]


def _too_small(mesh):
    with pytest.raises(
        ValueError, match="pp=2 needs a layer with weights of its own for each stage, but the model has 1"
    ):
        tpcompile.parallelize(nn.Linear(3, 3), mesh)
    with pytest.raises(ValueError, match="micro_batches must be a positive integer"):
        tpcompile.parallelize(plain.gated(), mesh, micro_batches=0)


def test_a_model_that_cannot_be_cut_is_refused(ranks):
    ranks.run(_too_small, PP2)


def _dropout(mesh):
    _, model = pair(lambda: zoo.adapted("llama", layers=4, lora_dropout=0.3), mesh)
    ids = zoo.batch(padded=False)["input_ids"][:1].repeat(4, 1)
    output = model(input_ids=ids, labels=ids)
    logits = output.logits.detach().clone()
    assert_close(F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), output.loss.detach(), "loss")
    assert len({row.sum().item() for row in logits}) == 4
    return output.loss.item()


@pytest.mark.wide
def test_each_micro_batch_has_its_own_dropout_and_the_logits_have_the_losses(ranks):
    assert len(set(ranks.run(_dropout, PP2))) == 1


def _narrow(mesh, dtype):
    dense, model = pair(_llama("llama-tied"), mesh, param_dtype=dtype)
    parity.assert_as_close_as_autocast(mesh, dense, model, zoo.batch(rows=8), dtype)
    return measure(model(**own_rows(zoo.batch(rows=8), mesh)).loss.backward).work


@pytest.mark.wide
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_and_fp16_waits_for_the_scale_of_its_loss(ranks, dtype):
    assert (ranks.run(_narrow, PP_DP, dtype)[0] > 0) == (dtype == torch.float16)
