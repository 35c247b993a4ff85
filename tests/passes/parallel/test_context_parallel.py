"""Context parallelism against the dense model: its numbers, its share of the work, and its collectives."""

import contextlib
import random
import statistics
import warnings
from pydoc_data.topics import topics

import parity
import plain_models as plain
import pytest
import torch
import transformers
import zoo
from parity import CP2, CP3, CP_TP, DP_CP, mesh_id
from ranks import wide
from torch import nn

import tpcompile
from tpcompile.tensors.sharded import stored_bytes


def _batch(name, **options):
    return zoo.batch(name, **options) | ({"use_cache": False} if zoo.MODELS[name][1] in ("causal", "seq2seq") else {})


def _llama(mesh):
    dense, model = parity.pair(lambda: zoo.build("llama"), mesh)
    step = parity.compare_step(mesh, dense, model, _batch("llama", tokens=12))
    assert step.work_share < 1.05 / parity.peers(mesh) and step.bytes_share < 1.05 / mesh.size()
    # Queries, keys and values go to heads, and the result back to tokens. Backward also sends each block's gradients.
    assert step.forward.counts["all_to_all"] == 4 * zoo.LAYERS
    assert step.backward.counts["all_to_all"] == 4 * zoo.LAYERS + zoo.LAYERS + 2
    # Each block's weights are gathered, and with tp the loss's statistics.
    assert step.forward.counts["all_gather"] == zoo.LAYERS + 2 + (mesh["tp"].size() > 1), step.forward.collectives


@pytest.mark.parametrize("shape", wide([CP2, CP_TP, DP_CP], but=[DP_CP]), ids=mesh_id)
def test_a_block_takes_four_all_to_alls_each_way_and_gathers_no_activation(ranks, shape):
    ranks.run(_llama, shape)


def _reads_logits(mesh, options):
    dense, model = parity.pair(lambda: zoo.build("llama", layers=1), mesh, **options)

    def loss_of(each, batch):
        output = each(**batch)
        return output.loss + output.logits[:, ::2].sin().mean()

    for tokens in 7, 9:
        parity.compare_step(mesh, dense, model, _batch("llama", rows=1, tokens=tokens), loss_of=loss_of)


@pytest.mark.wide
@pytest.mark.parametrize(("shape", "options"), [(CP3, {}), (CP_TP, {"sequence_parallel": True})], ids=mesh_id)
def test_logits_gather_their_hidden_states_when_read(ranks, shape, options):
    ranks.run(_reads_logits, shape, options)


def _sampled(mesh):
    return list(tpcompile.sampler(range(8), mesh))


def test_sampler_gives_cp_peers_the_same_rows(ranks):
    first, peer, second, last = ranks.run(_sampled, DP_CP)
    assert (first, second) == (peer, last) and sorted(first + second) == list(range(8))


def _architecture(mesh, name, options):
    dense, model = parity.pair(lambda: zoo.build(name, layers=1), mesh, **options)
    return parity.compare_step(mesh, dense, model, _batch(name)).work_share * parity.peers(mesh)


NAMES = ["llama-1-kv-head", "llama-9-heads", "gemma2", "gpt2", "bloom", "bert", "t5", "vit", "mixtral", "deepseek-v3"]


@pytest.mark.parametrize("name", wide(NAMES, but=["llama-1-kv-head"]))
def test_architecture_on_a_length_that_cp_does_not_divide(ranks, name):
    assert max(ranks.run(_architecture, CP3 if name.startswith("llama") else CP2, name, {})) < 1.45


@pytest.mark.wide
@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        (CP_TP, "llama-9-heads", {"sequence_parallel": True, "recompute": "full"}),
        (DP_CP, "mixtral", {"expert_parallel": True}),
        (CP_TP, "mixtral", {"recompute": "selective"}),
        (CP2, "mistral", {"backend": "inductor", "recompute": "full"}),
        ((2, 1, 2, 1), "llama-tied", {}),
    ],
    ids=mesh_id,
)
def test_it_composes_with_the_other_options(ranks, shape, name, options):
    assert statistics.mean(ranks.run(_architecture, shape, name, options)) < 1.45  # experts' loads differ


def _routed(mesh, seed, unsort, **options):
    """On lengths that cp does not divide, or that leave a rank no token."""
    choices = {"unsort": unsort, "top": 2, "norm": mesh["tp"].size() == 1, "weighs_first": seed == 1}
    dense, model = parity.pair(lambda: plain.Experts(6, 8, random.Random(seed), **choices), mesh, **options)
    for tokens in 7, 2, 1:
        batch = {"x": torch.randn(1, tokens, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()}
        step = parity.compare_step(mesh, dense, model, batch, loss_of=lambda each, batch: each(**batch).sin().sum())
        assert "all_to_all" not in step.forward.counts


@pytest.mark.slow
@pytest.mark.parametrize("shape", wide([CP3, CP_TP], but=[CP3]), ids=mesh_id)
@pytest.mark.parametrize(
    ("seed", "unsort"),
    [(1, "index"), (3, "add")]
    + [
        pytest.param(*case, marks=pytest.mark.wide)
        for case in [(0, "copy"), (2, "put"), (4, "scatter"), (5, "inverse")]
    ],
)
def test_experts_run_on_a_ranks_own_tokens(ranks, shape, seed, unsort):
    ranks.run(_routed, shape, seed, unsort)


@pytest.mark.wide
def test_compiled_experts_run_on_a_ranks_own_tokens(ranks):
    ranks.run(_routed, CP2, 1, "index", backend="inductor")


class OddExperts(plain.Experts):
    """Its last expert's rows go to none, and its result is normalised with no epsilon."""

    flaw = None

    def _product(self, at, rows, ids, offsets):
        ids = ids + self.count * (torch.arange(len(ids)) == 0) if self.flaw == "index" else ids
        return super()._product(at, rows, ids, offsets[:-1][[0, 1, 1]])

    def _summed(self, rows, order, tokens):
        result = rows[order.argsort(descending=self.flaw == "backwards")].view(len(tokens), self.top, -1).sum(1)
        return result * result.square().sum(-1, keepdim=True).rsqrt()


def _odd_routes(mesh):
    batch = {"x": torch.randn(1, 4, 6, generator=torch.Generator().manual_seed(0))}
    for flaw in None, "backwards", "index":
        choices = {"count": 3, "top": 2, "bias": flaw == "index", "norm": False, "flaw": flaw}
        dense, model = parity.pair(lambda: OddExperts(6, 8, random.Random(0), **choices), mesh)  # noqa: B023
        if flaw != "index":
            parity.compare_step(mesh, dense, model, batch, loss_of=lambda each, batch: each(**batch).sin().sum())
    with pytest.raises(RuntimeError, match="out of bounds"):  # on every rank, though one has that row
        model(**batch)


def test_rows_of_no_expert_an_index_that_is_no_inverse_and_one_out_of_bounds(ranks):
    ranks.run(_odd_routes, CP3)


def _dealt(mesh, choices):
    """One dp rank has a single token, and later one alone has a symbolic length."""
    dense, model = parity.pair(
        lambda: plain.Experts(6, 8, random.Random(0), count=4, **choices), mesh, expert_parallel=True
    )
    for lengths in (1, 5), (1, 7):
        batches = [torch.randn(1, each, 6, generator=torch.Generator().manual_seed(each)) for each in lengths]
        model(batches[mesh["dp"].get_local_rank()]).sin().sum().backward()
        (sum(dense(batch).sin().sum() for batch in batches) / 2).backward()
    parity.assert_same_gradients(model, dense)


@pytest.mark.parametrize("top", wide([1, 2], but=[1]))
def test_dp_ranks_of_any_lengths_send_the_experts_the_same_values(ranks, top):
    ranks.run(_dealt, DP_CP, {"top": top, "bias": True, "gate": "apart", "weighs_first": True})


def test_mixture_exchanges_only_for_attention():
    with torch.device("meta"):
        model = zoo.build("gpt-oss")
    report = tpcompile.explain(model, 2, 1, _batch("gpt-oss"), cp=2, compact_tokens=False)
    assert sum((each.kind, each.axis) == ("all-to-all", "cp") for each in report.collectives) == 8 * zoo.LAYERS


def _rows_of_any_length(mesh):
    dense, model = parity.pair(lambda: zoo.adapted("mistral", layers=1), mesh)
    ids = torch.arange(3, 16)[None]
    packed = {"input_ids": ids, "position_ids": torch.cat([torch.arange(5), torch.arange(8)])[None]}
    first_only = ids.masked_fill(ids > 5, -100)
    for batch in packed | {"labels": first_only}, {"input_ids": ids[:, :2], "labels": ids[:, :2]}:
        parity.compare_step(mesh, dense, model, batch | {"use_cache": False})
    with pytest.raises(RuntimeError, match="out of bounds"):  # on every rank, though the last has that token
        model(input_ids=ids[:, :2], labels=torch.tensor([[3, zoo.VOCABULARY]]), use_cache=False)


@pytest.mark.slow
def test_documents_windows_and_labels_across_the_cuts_and_a_row_shorter_than_cp(ranks):
    ranks.run(_rows_of_any_length, CP3)


def _single_row(mesh, dtype):
    dense, model = parity.pair(plain.LanguageModel, mesh, same_path=True, joined_loss=False, param_dtype=dtype)
    batches = [dict.fromkeys("xy", torch.arange(1, 1 + tokens)[None]) for tokens in (1, 3)]
    model(**batches[mesh["dp"].get_local_rank()]).backward()
    (sum(dense(**batch) for batch in batches) / 2).backward()
    parity.assert_same_gradients(model, dense, *[0.08] * bool(dtype))  # bf16 has 8 bits


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_dp_rank_with_one_token_gathers_as_the_others_do(ranks, dtype):
    ranks.run(_single_row, DP_CP, dtype)


def _published(mesh):
    """Its large activations enlarge rounding. So each gradient is held to dense fp32's own distance from fp64.

    Both of those take the loss in fp64. The model's own takes it in fp32, where torch's CPU kernel drops the smallest
    of 49,152 probabilities from their sum, and the gradients end 20 times as far from fp64 as ours.
    """
    name = "HuggingFaceTB/SmolLM2-135M"
    dense = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = tpcompile.from_pretrained(name, mesh, dtype=torch.float32, backend="eager", strict=True)
    documents = transformers.AutoTokenizer.from_pretrained(name)([topics[key][:90] for key in ("if", "pass", "while")])
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in documents.input_ids])
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    ours = [parameter.grad.full_tensor() for parameter in model.parameters()]

    def gradients(dtype):
        output = dense.to(dtype)(**batch, use_cache=False)
        parity.assert_close(loss.detach(), output.loss.detach())
        exact = nn.functional.cross_entropy(output.logits[0, :-1].double(), batch["labels"][0, 1:])
        return torch.autograd.grad(exact, list(dense.parameters()))

    if torch.distributed.get_rank() == 0:
        runs = dense.named_parameters(), ours, gradients(torch.float32), gradients(torch.float64)
        for (name, _), *rounded, exact in zip(*runs, strict=True):
            errors = [(each - exact).norm() for each in rounded]
            assert errors[0] <= 4 * errors[1] <= 1e-3 * exact.norm(), (name, errors, exact.norm())


@pytest.mark.wide
@pytest.mark.parametrize("shape", [CP2, CP_TP], ids=mesh_id)
def test_published_model_on_packed_text(ranks, shape):
    ranks.run(_published, shape)


def _generates_and_saves(mesh, folder):
    dense, model = parity.pair(lambda: zoo.build("llama", layers=1), mesh)
    options = {"input_ids": zoo.batch(padded=False)["input_ids"][:2], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.eval().generate(**options), dense.eval().generate(**options))
    tpcompile.save(folder / "state", model)
    tpcompile.export(folder / "model", model)


def _loads(mesh, folder):
    dense, model = parity.pair(lambda: zoo.build("llama", layers=1), mesh)
    exported = tpcompile.from_pretrained(folder / "model", mesh, backend="eager")
    for parameter in model.parameters():
        parameter.detach().zero_()
    tpcompile.load(folder / "state", model)
    for each in model, exported:
        torch.testing.assert_close(tpcompile.full_state_dict(each), dense.state_dict(), rtol=0, atol=0)
    assert sum(map(stored_bytes, model.parameters())) < 0.3 * sum(map(stored_bytes, dense.parameters()))


@pytest.mark.wide
@pytest.mark.parametrize(("first", "second"), [(DP_CP, CP_TP), (CP_TP, DP_CP)], ids=mesh_id)
def test_generate_and_checkpoints_on_another_mesh(ranks, tmp_path, first, second):
    ranks.run(_generates_and_saves, first, tmp_path)
    ranks.run(_loads, second, tmp_path)


class Mixer(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        self.convolution = nn.Conv1d(10, 10, 3, padding=2, groups=groups)

    def forward(self, x):
        mixed = self.convolution(self.up(x).mT)[..., : x.shape[1]].cumsum(-1).mT
        return self.down(mixed.tanh()).sum(-1).sin().mean()


def _mixes_tokens(mesh, groups):
    dense, model = parity.pair(lambda: Mixer(groups), mesh)
    batch = {"x": torch.randn(2, 7, 6, generator=torch.Generator().manual_seed(0))}
    warns = pytest.warns(tpcompile.FallbackWarning, match="over cp, because aten.convolution.*needs all its tokens")
    with warns if groups == 1 else contextlib.nullcontext():
        return parity.compare_step(mesh, dense, model, batch).forward.counts.get("all_to_all", 0)


@pytest.mark.parametrize(("groups", "exchanges"), [(10, 2), (1, 1)])
def test_convolution_and_scan_run_by_channels_or_else_gather_with_a_warning(ranks, groups, exchanges):
    assert ranks.run(_mixes_tokens, CP3, groups) == [exchanges] * 3


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6))

    def forward(self, x):
        hidden = self.mlp(x)
        return (hidden - x).square().mean() + hidden.sin().sum() + hidden.mean((0, 1), keepdim=True).cos().sum()


def _regresses(mesh):
    batch = {"x": torch.randn(1, 7, 6, generator=torch.Generator().manual_seed(0))}
    return parity.compare_step(mesh, *parity.pair(Regression, mesh), batch).forward.sized(1)


@pytest.mark.parametrize("shape", wide([CP3, CP_TP], but=[CP3]), ids=mesh_id)
def test_sum_and_mean_of_all_elements_all_reduce_one_number_and_leave_out_padding(ranks, shape):
    assert set(ranks.run(_regresses, shape)) == {2}


def _sums_both_ways(mesh):
    def forward(m, x):
        hidden = m.up(x).tanh()
        return m.down(hidden).sin().sum() + hidden.sum((1, 2)).sin().sum()

    batch = {"x": torch.randn(1, 7, 6, generator=torch.Generator().manual_seed(0))}
    dense, model = parity.pair(lambda: plain.Function(forward, up=nn.Linear(6, 8), down=nn.Linear(8, 6)), mesh)
    return parity.compare_step(mesh, dense, model, batch).forward.counts["all_reduce"]


def test_sum_over_split_tokens_and_split_features_takes_an_all_reduce_on_each_axis(ranks):
    assert ranks.run(_sums_both_ways, CP_TP) == [4] * 4


class Odd(nn.Module):
    """One KV head that is broadcast, and a result of which one tp rank holds nothing."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.wide = nn.Linear(6, 32), nn.Linear(6, 2), nn.Linear(6, 8)

    def forward(self, x):
        query, key = self.query(x).unflatten(-1, (16, 2)).transpose(1, 2), self.key(x)[:, None]
        attended = nn.functional.scaled_dot_product_attention(query, key, key)
        return attended.sin().mean() + self.wide(x).tanh()[..., :2].cumsum(-1).sum()


def _odd(mesh):
    overrides = {"wide": "column", "query": "replicate", "key": "replicate"}
    batch = {"x": torch.randn(2, 7, 6, generator=torch.Generator().manual_seed(0))}
    with warnings.catch_warnings(action="ignore"):
        parity.compare_step(mesh, *parity.pair(Odd, mesh, overrides=overrides), batch)


@pytest.mark.parametrize("shape", [CP3, CP_TP], ids=mesh_id)
def test_broadcast_kv_head_and_a_rank_with_no_share(ranks, shape):
    ranks.run(_odd, shape)


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 64), nn.Linear(64, 64)

    def forward(self, x):
        return nn.functional.dropout(self.down(nn.functional.dropout(self.up(x), 0.5)), 0.5)


def _masks(mesh, options):
    kept = parity.pair(Dropped, mesh, **options)[1](torch.ones(8, 4)) != 0
    return kept.numpy().tobytes(), len(kept.unique(dim=0))


@pytest.mark.parametrize("options", [{}, {"sequence_parallel": True}], ids=str)
def test_each_token_has_a_dropout_mask_of_its_own_on_which_all_ranks_agree(ranks, options):
    masks, distinct = zip(*ranks.run(_masks, CP_TP, options), strict=True)
    assert len(set(masks)) == 1 and distinct[0] == 8


def test_explain_shows_the_exchanges_and_a_share_of_the_activations():
    with torch.device("meta"):
        model = zoo.build("llama")
    whole, report = (tpcompile.explain(model, 1, 2, _batch("llama", tokens=64), cp=cp) for cp in (1, 2))
    assert sum((each.kind, each.axis) == ("all-to-all", "cp") for each in report.collectives) == 8 * zoo.LAYERS
    angles = 64 * 6 * zoo.IS_OLD  # it takes the rotary angles as a product, which each rank repeats
    assert report.work.rank == (report.work.dense + angles) // 2 and "dp=2 × cp=2 × tp=1" in report.text()
    assert report.memory["activations"].rank < 0.6 * whole.memory["activations"].rank
