"""Whole training steps equal the dense model's, with the tools that people train with."""

import copy
import itertools

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import BOTH, DP2, ONE, TP2, TP3, assert_close, compare_training, mesh_id, own_rows, pair
from ranks import wide, wide_rows
from torch import nn

import tpcompile

MESHES = [ONE, TP2, TP3, DP2, BOTH]


def _train_llama(mesh, backend):
    dense, model = pair(lambda: zoo.build("llama"), mesh, backend=backend)
    compare_training(mesh, dense, model, [zoo.batch(seed=seed) for seed in range(3)])


@pytest.mark.parametrize("shape", wide(MESHES, but=[ONE, TP2, BOTH]), ids=mesh_id)
def test_llama_trains_like_dense(ranks, shape):
    ranks.run(_train_llama, shape, "eager")


def _train_plain(mesh):
    dense, model = pair(lambda: plain.LanguageModel(padding_idx=100, head_bias=True), mesh)
    compare_training(mesh, dense, model, [plain.text_batch(seed) for seed in range(3)])
    dense, model = pair(lambda: plain.build("encoder"), mesh)
    compare_training(mesh, dense, model, [plain.batch(seed) for seed in range(3)])


@pytest.mark.parametrize("shape", wide(MESHES, but=[TP3, DP2]), ids=mesh_id)
def test_plain_models_train_like_dense(ranks, shape):
    ranks.run(_train_plain, shape)


def _by_ndim(parameters):
    groups = [[p for p in parameters if (p.ndim >= 2) == decays] for decays in (True, False)]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-2, eps=1e-3, weight_decay=1
    )


OPTIMIZERS = {
    "loop": lambda p: torch.optim.AdamW(p, 1e-2, eps=1e-3, foreach=False, amsgrad=True),
    "foreach": lambda p: torch.optim.AdamW(p, 1e-2, eps=1e-3, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, 1e-2, eps=1e-3, fused=True),
    "by-ndim": _by_ndim,
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "sgd-foreach": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 1e-2, initial_accumulator_value=0.1),  # has state before the plan
    "rmsprop": lambda p: torch.optim.RMSprop(p, 1e-3, eps=1e-3, centered=True),
    "adafactor": lambda p: torch.optim.Adafactor(p, 1e-2),  # not elementwise
}


def _optimizers(mesh):
    for name, make in OPTIMIZERS.items():
        dense, model = pair(lambda: plain.build("gated"), mesh)
        compare_training(mesh, dense, model, [plain.batch(seed) for seed in range(3)], make)
        optimizer = make(list(model.parameters()))
        parity.loss_of(model, own_rows(plain.batch(), mesh)).backward()
        if name != "adafactor":
            assert parity.measure(optimizer.step).collectives == [], name
            for parameter, state in optimizer.state.items():
                assert all(t.piece.shape == parameter.piece.shape for t in state.values() if t.ndim), name


@pytest.mark.slow
def test_stock_optimizers_step_on_the_pieces(ranks):
    ranks.run(_optimizers, BOTH)


def _uncompiled(mesh):
    dense, model = pair(lambda: plain.LanguageModel(head_bias=True), mesh, backend=None, strict=False)
    batches = [{key: value.abs() for key, value in plain.text_batch(seed).items()} for seed in range(2)]
    # Uncompiled, a mean is each rank's own. So every rank gets the same number of labels.
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (dense, model)]
    with pytest.warns(tpcompile.FallbackWarning, match="Gathered .*tokens.weight.* not compiled"):
        for batch in batches:
            dense(**batch).backward()
            model(**own_rows(batch, mesh)).backward()
            parity.assert_same_gradients(model, dense)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def test_sharded_model_is_right_uncompiled(ranks):
    ranks.run(_uncompiled, BOTH)


def _weight_read_outside(mesh):
    """The tied table gets a sharded gradient from the graph, and from outside a dense one that differs by dp rank."""
    dense, model = pair(plain.LanguageModel, mesh)
    batch = plain.text_batch()
    for each, rows in ((dense, batch), (model, own_rows(batch, mesh))):
        penalty = (each.tokens.weight * rows["x"].float().mean()).mean() + each.tokens.weight[rows["x"]].mean()
        (each(**rows) + penalty + sum(p.square().sum() for p in each.parameters()) / 100).backward()
    parity.assert_same_gradients(model, dense)


def test_dense_and_sharded_gradients_of_one_weight_add_up(ranks):
    ranks.run(_weight_read_outside, BOTH)


def _accumulation(mesh):
    dense, model = pair(plain.LanguageModel, mesh)
    for seed in range(3):
        (dense(**plain.text_batch(seed)) / 3).backward()
        (model(**own_rows(plain.text_batch(seed), mesh)) / 3).backward()
    parity.assert_same_gradients(model, dense)
    for each, rows in ((dense, plain.text_batch()), (model, own_rows(plain.text_batch(), mesh))):
        each.zero_grad(set_to_none=False)
        loss = each(**rows)
        loss.backward(retain_graph=True)
        (2 * loss).backward()
    parity.assert_same_gradients(model, dense)


def test_gradients_accumulate(ranks):
    ranks.run(_accumulation, BOTH)


def _frozen(mesh):
    def build():
        model = plain.LanguageModel()
        model.unused = torch.nn.Linear(3, 3)
        model.qkv.weight.requires_grad_(False)
        model.mlp.down.requires_grad_(False)
        return model

    dense, model = pair(build, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    before = tpcompile.full_state_dict(model)
    parity.compare_step(mesh, dense, model, plain.text_batch())
    optimizer.step()
    for name, parameter in model.named_parameters():
        trains = parameter.requires_grad and "unused" not in name
        assert (parameter in optimizer.state) == trains
        assert torch.equal(parameter.full_tensor(), before[name]) != trains
    for each in (dense, model):
        each.load_state_dict(before)
        each.qkv.weight.requires_grad_(True)
    parity.compare_step(mesh, dense, model, plain.text_batch())


def test_frozen_and_unused_parameters_are_untouched(ranks):
    ranks.run(_frozen, BOTH)


def _overflow(mesh):
    _, model = pair(lambda: plain.build("gated"), mesh)
    for options in ({}, {"fused": True}):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.amp.GradScaler("cpu")
        for overflows in (True, False):
            before = copy.deepcopy(model.body.up.weight.piece)
            optimizer.zero_grad()
            scaler.scale(model(**own_rows(plain.batch(), mesh))).backward()
            if overflows and torch.distributed.get_rank() == 3:
                model.body.down.weight.grad.piece[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(before, model.body.up.weight.piece) == overflows
        assert scaler.get_scale() == 2.0**15


def test_overflow_in_one_shard_makes_all_ranks_skip(ranks):
    ranks.run(_overflow, BOTH)


def _steps_in_stages(mesh, options):
    """The gradients are given, so that only the storage is tested."""
    dense, model = pair(lambda: zoo.build("llama"), mesh, **options)
    generator, start = torch.Generator().manual_seed(0), copy.deepcopy(dense.state_dict())
    grads = [torch.randn(each.shape, generator=generator) for each in dense.parameters()]

    def give_gradients(module):
        for parameter, grad in zip(module.parameters(), grads, strict=True):
            parameter.grad = torch.zeros_like(parameter).copy_(grad)

    for order, foreach in itertools.product((2, 1, 3.5, torch.inf, 0, -1, -torch.inf), (True, False)):
        give_gradients(dense), give_gradients(model)
        ours, theirs = (nn.utils.clip_grad_norm_(m.parameters(), 1, order, foreach=foreach) for m in (model, dense))
        assert_close(ours, theirs, f"the norm of order {order}")
        parity.assert_same_gradients(model, dense)
    for name, make in OPTIMIZERS.items():
        for each in (dense, model):
            each.load_state_dict(start), give_gradients(each)
            optimizer = make(list(each.parameters()))
            optimizer.step(), optimizer.step()
        for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
            assert_close(ours, theirs.detach(), name)

    before = tpcompile.full_state_dict(model)
    for fused in (False, True):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones(())), give_gradients(model)
        if torch.distributed.get_rank() == mesh.size() - 1:
            next(each for each in model.parameters() if len(each.piece)).grad.piece[0] = torch.inf
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 2.0**15
    torch.testing.assert_close(tpcompile.full_state_dict(model), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (parity.PP_TP, {}),
        (parity.PP2, {"offload": True}),
        *wide_rows(*((each, {}) for each in (parity.PP3, parity.PP_DP, parity.PP_CP, parity.PP_REPLICAS))),
    ],
    ids=mesh_id,
)
def test_stages_clip_step_and_skip_an_overflow_as_one_model(ranks, shape, options):
    ranks.run(_steps_in_stages, shape, options)


def _unequal_labels(mesh):
    dense, model = pair(plain.LanguageModel, mesh)
    batch = plain.text_batch(rows=2, tokens=10)
    for first_rank_counts in (2, 0):
        batch["y"][0] = torch.where(torch.arange(10) < first_rank_counts, 7, -100)
        parity.compare_step(mesh, dense, model, batch)


def _weighted_by_own_count(mesh):
    """A loop that was written for DDP, and turns each rank's mean into its share of the joined one."""
    dense, model = pair(plain.LanguageModel, mesh)
    batch = plain.text_batch()
    own = own_rows(batch, mesh)
    share = (own["y"] != -100).sum() / (batch["y"] != -100).sum() * mesh["dp"].size()
    for loss in (model(**own), torch.nn.functional.cross_entropy(model(own["x"]).flatten(0, 1), own["y"].flatten())):
        (loss * share).backward()
        dense(**batch).backward()
        parity.assert_same_gradients(model, dense)


def test_ranks_may_scale_the_mean_differently(ranks):
    ranks.run(_weighted_by_own_count, DP2)


def test_mean_is_over_the_joined_batch(ranks):
    ranks.run(_unequal_labels, BOTH)


def _sum_over_global_count(mesh):
    dense, model = pair(lambda: zoo.build("llama"), mesh)
    batch = zoo.batch()
    count = (batch["labels"][:, 1:] != -100).sum()
    dense(**batch, num_items_in_batch=count).loss.backward()
    (model(**own_rows(batch, mesh), num_items_in_batch=count).loss * mesh["dp"].size()).backward()
    parity.assert_same_gradients(model, dense)


def test_local_sum_over_global_count_needs_times_dp(ranks):
    ranks.run(_sum_over_global_count, DP2)


def _low_precision(mesh, how):
    dtype = torch.bfloat16 if how == "weights" else torch.float32
    options = {"param_dtype": torch.bfloat16} if how == "param_dtype" else {}
    dense, model = pair(lambda: zoo.build("llama-biases", layers=1).to(dtype), mesh, **options)

    def loss_of(each, batch):
        with torch.autocast("cpu", enabled=how == "autocast" or (how == "param_dtype" and each is dense)):
            output = each(**batch)
        assert output.logits.dtype == torch.bfloat16
        return output.loss

    step = parity.compare_step(mesh, dense, model, zoo.batch(), 0.08, loss_of)  # bf16 has 8 bits
    assert step.work_share < 0.6
    assert step.backward.sized(parity.ROWS // 2 * parity.TOKENS * zoo.WIDTH) == 3
    block = list(model.model.layers[0].parameters())
    assert any(
        kind == "all_gather" and 2 <= size / sum(len(p.piece) for p in block) < 2.1
        for kind, size in step.forward.collectives
    )


@pytest.mark.parametrize("how", wide(["autocast", "weights", "param_dtype"], but=["param_dtype"]))
def test_bf16_is_split_and_gathered_in_two_bytes(ranks, how):
    ranks.run(_low_precision, BOTH, how)


def _fp32_island(mesh):
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.mlp(x)

    dense, model = pair(lambda: plain.Function(forward, mlp=plain.gated()), mesh, param_dtype=torch.bfloat16)
    assert_close(model(plain.batch()["x"]).detach(), dense(plain.batch()["x"]).detach())


def test_param_dtype_spares_code_that_turns_autocast_off(ranks):
    ranks.run(_fp32_island, TP2)


def _modes(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    batch = zoo.batch()
    expected = dense.eval()(**batch)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            output = model.eval()(**own_rows(batch, mesh))
        assert type(output.logits) is torch.Tensor
        assert_close(output.logits, own_rows(expected.logits.detach(), mesh))
        assert_close(output.loss, expected.loss.detach())


def test_eval_no_grad_and_inference_mode_give_plain_logits(ranks):
    ranks.run(_modes, BOTH)


def _dense_optimizer_state(mesh):
    """State from before `parallelize` is plain, and stays so."""
    for kind in (torch.optim.AdamW, torch.optim.Adagrad):
        torch.manual_seed(0)
        dense = parity.randomized(plain.WithLoss(plain.gated()))
        model = copy.deepcopy(dense)
        optimizers = [kind(each.parameters(), 0.1, eps=1e-3, fused=True) for each in (dense, model)]
        for step in range(3):
            if step == 1:
                tpcompile.parallelize(model, mesh, backend="eager")
            for each, optimizer in zip((dense, model), optimizers, strict=True):
                each(**(own_rows(plain.batch(step), mesh) if step and each is model else plain.batch(step))).backward()
                optimizer.step()
                optimizer.zero_grad()
        for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
            assert_close(ours, theirs.detach(), kind.__name__, 1e-4)


def test_fused_optimizer_with_state_from_before_parallelize(ranks):
    ranks.run(_dense_optimizer_state, BOTH)


def _casts_inside_composite_ops(mesh):
    """Autocast knows `nll_loss`, but not the op that calls it. On CUDA the same goes for `cross_entropy`."""

    def forward(m, x):
        scores = m.head(m.mlp(x)).flatten(0, 1).log_softmax(-1)
        return F.nll_loss(scores, torch.zeros(len(scores), dtype=torch.long), reduction="sum")

    dense, model = pair(lambda: plain.Function(forward, mlp=plain.gated(), head=nn.Linear(plain.WIDTH, 40)), mesh)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (each(plain.batch()["x"]).detach() for each in (model, dense))
    assert_close(ours, theirs, "loss", 1e-2)
    assert ours.dtype == torch.float32 and ours != ours.bfloat16()


def test_autocast_inside_a_composite_op_is_kept(ranks):
    ranks.run(_casts_inside_composite_ops, TP2)


def _classes_are_tokens(mesh):
    """A span loss. Only one rank's length changes, so one has a static graph and the other a dynamic one."""

    def build():
        def forward(m, x):
            return F.cross_entropy(m.head(m.mlp(x))[..., 0], torch.ones(len(x), dtype=torch.long))

        return plain.Function(forward, mlp=plain.gated(), head=nn.Linear(plain.WIDTH, 1)).bfloat16()

    dense, model = pair(build, mesh)
    for lengths in ((5, 5), (5, 7)):
        inputs = [plain.batch(seed)["x"][:, :length].bfloat16() for seed, length in enumerate(lengths)]
        loss = model(inputs[mesh["dp"].get_local_rank()])
        loss.backward()
        assert_close(loss.detach(), (sum(map(dense, inputs)) / 2).detach(), "loss", 1e-2)


def test_static_and_dynamic_ranks_join_a_mean_in_one_dtype(ranks):
    ranks.run(_classes_are_tokens, parity.DP2)


def _linear_as_one_op_or_two(mesh):
    dense, model = pair(lambda: torch.nn.Linear(4, 3), mesh, backend=None, strict=False)
    batches = [torch.arange(rows * 20.0).view(5, rows, 4).transpose(0, 1) for rows in (1, 2)]  # one is contiguous
    sum(dense(x).sum() / 2 for x in batches).backward()
    with pytest.warns(tpcompile.FallbackWarning, match="not compiled"):
        model(batches[mesh["dp"].get_local_rank()]).sum().backward()
    parity.assert_same_gradients(model, dense)


def test_uncompiled_ranks_gather_in_one_order_whatever_their_strides(ranks):
    ranks.run(_linear_as_one_op_or_two, DP2)
