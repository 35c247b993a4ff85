"""`offload=True`: the dense numbers from pieces on the host, though every copy completes as late as it may."""

import copy
import warnings
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import zoo
from late_copies import bytes_on_device, late_copies
from parity import BOTH, CP2, DP2, ONE, PP2, PP_DP, TP2, compare_step, compare_training, mesh_id, pair
from torch import nn

import tpcompile
from tpcompile.distributed import job
from tpcompile.ops import flat
from tpcompile.tensors import ShardedTensor, hosted, streaming

BLOCKS = 6


def stack():
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x)
        return x

    def block():
        return nn.Sequential(
            nn.LayerNorm(plain.WIDTH), nn.Linear(plain.WIDTH, 96), nn.GELU(), nn.Linear(96, plain.WIDTH)
        )

    return plain.WithLoss(plain.Function(forward, blocks=nn.ModuleList(block() for _ in range(BLOCKS))))


def small_chunks():
    return mock.patch.object(streaming, "_CHUNK", 200)


def assert_on_host(*values):
    sharded = [each for each in torch.utils._pytree.tree_leaves(values) if isinstance(each, ShardedTensor)]
    assert sharded and all(each.shard.is_offloaded for each in sharded)


def _trains(mesh, name, options):
    with late_copies(), small_chunks(), mock.patch.object(streaming, "FETCHED_EARLY", 5000):
        dense, model = pair(lambda: zoo.build(name), mesh, offload=True, **options)
        found = compare_step(mesh, dense, model, zoo.batch(name))
        replicas = mesh["dp_replicate"].size() if "dp_replicate" in mesh.mesh_dim_names else 1
        assert found.bytes_share < 1.3 * replicas / mesh.size() and found.work_share < 1.5 / parity.peers(mesh)
        assert_on_host(list(model.parameters()), [each.grad for each in model.parameters()])
        dense.zero_grad(), model.zero_grad()
        compare_training(mesh, dense, model, [zoo.batch(name, seed=seed) for seed in range(2)])


@pytest.mark.parametrize(
    ("shape", "name", "options"),
    [
        (ONE, "gpt2", {}),
        (BOTH, "llama", {"sequence_parallel": True, "recompute": "full"}),
        (DP2, "mixtral", {"expert_parallel": True}),
        pytest.param(CP2, "llama", {"keep_weights": True}, marks=pytest.mark.slow),
        pytest.param((2, 1, 2), "llama", {}, marks=pytest.mark.slow),
        pytest.param(DP2, "llama", {"backend": "inductor"}, marks=pytest.mark.slow),
        pytest.param(PP2, "llama", {}, marks=pytest.mark.slow),
        pytest.param(PP_DP, "llama", {"recompute": "full"}, marks=pytest.mark.wide),
    ],
    ids=mesh_id,
)
def test_offloaded_model_trains_as_the_dense_one(ranks, shape, name, options):
    ranks.run(_trains, shape, name, options)


OPTIMIZERS = [
    lambda p: torch.optim.AdamW(p, 1e-2, fused=True),
    lambda p: torch.optim.AdamW(p, 1e-2, foreach=True, amsgrad=True),
    lambda p: torch.optim.AdamW(p, 1e-2, foreach=False),
    lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, fused=True),
    lambda p: torch.optim.NAdam(p, 1e-2, foreach=True),
    lambda p: torch.optim.Adagrad(p, 1e-2),
    lambda p: torch.optim.Adafactor(p, 1e-2),
    lambda p: torch.optim.Muon([each for each in p if each.ndim == 2], 1e-2),
]


def _optimizers(mesh):
    (_, plainly), (_, model) = pair(stack, mesh), pair(stack, mesh, offload=True)
    for make in OPTIMIZERS:
        for each in plainly, model:
            optimizer, scaler = make(list(each.parameters())), torch.amp.GradScaler("cpu")
            with late_copies(), small_chunks(), warnings.catch_warnings(action="ignore"):
                for step in range(2):
                    each.zero_grad()
                    scaler.scale(each(**parity.own_rows(plain.batch(step), mesh))).backward()
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                    scaler.step(optimizer), scaler.update()
        assert_on_host(list(model.parameters()), optimizer.state_dict())
        for ours, theirs in zip(model.parameters(), plainly.parameters(), strict=True):
            parity.assert_close(ours, theirs.full_tensor(), type(optimizer).__name__, 1e-4)
            ours.data.copy_(theirs.data)


def test_stock_optimizers_clipping_and_scaling_give_what_they_give_on_the_device(ranks):
    ranks.run(_optimizers, DP2)


def _passes_through(mesh):
    dense, model = pair(stack, mesh, offload=True)
    block = sum(each.piece.nbytes for each in model.body.blocks[0].parameters())
    most, batch, start = [], parity.own_rows(whole := plain.batch(), mesh), flat.Block._start

    def started(self, again):
        late.append(not self.fetching), most.append(bytes_on_device())
        start(self, again)

    with late_copies(), mock.patch.object(flat.Block, "_start", started):
        for _ in range(2):  # the second adds to the first's gradients
            late = []
            with tpcompile.no_sync(model):
                model(**batch).backward()
            dense(**whole).backward()
            assert sum(late) == 2 and len(late) >= 2 * BLOCKS, late  # backward's first two cannot be fetched earlier
        (model(**batch) + model(**batch)).backward()
        (2 * dense(**whole)).backward()
        parity.assert_same_gradients(model, dense)
    assert block <= max(most) <= 5.5 * block and all(each.grad.shard.unaveraged is None for each in model.parameters())

    optimizer, chunk = torch.optim.AdamW(model.parameters(), fused=True), 200 * torch.float32.itemsize
    optimizer.step(), hosted.release()
    with late_copies() as copies, small_chunks():
        optimizer.step()
        assert bytes_on_device() <= 4 * chunk
    stored = sum(each.piece.nbytes for each in model.parameters())
    assert max(copies.sizes) <= chunk and sum(copies.sizes) <= 8 * stored and max(copies.beside) >= 8


@pytest.mark.parametrize("shape", [ONE, DP2], ids=mesh_id)
def test_only_a_few_blocks_are_on_the_device_and_they_are_fetched_early(ranks, shape):
    ranks.run(_passes_through, shape)


def _checkpoints(mesh, folder):
    def trained(model, optimizer):
        parity.loss_of(model, parity.own_rows(zoo.batch(), mesh)).backward()
        optimizer.step(), optimizer.zero_grad()
        return tpcompile.full_state_dict(model)

    def made(**options):
        model = pair(lambda: zoo.build("llama"), mesh, **options)[1]
        return model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)

    with late_copies(), small_chunks():
        first, plainly, second = made(offload=True), made(), made(offload=True)
        trained(*first)
        saving = tpcompile.save(folder / "first", *first, {"average": first[0].lm_head.weight.detach() * 2}, wait=False)
        expected = trained(*first), trained(*first)
        saving.result()
        tpcompile.load(folder / "first", *plainly)
        actual = trained(*plainly)
        tpcompile.save(folder / "second", *plainly)
        assert_on_host(tpcompile.load(folder / "first", *second))
        tpcompile.load(folder / "second", *second)
        actual = actual, trained(*second)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
        assert_on_host(list(second[0].parameters()), second[1].state_dict())
        tpcompile.save(folder / "third", *second)
        tpcompile.load(folder / "third", *plainly)
        tpcompile.export(folder / "files", second[0])
    with late_copies() as copies:
        loaded = tpcompile.from_pretrained(folder / "files", mesh, offload=True, backend="eager")
        # Each piece is cleared once, and the files' values go straight to the host's memory.
        assert sum(copies.sizes) == sum(each.piece.nbytes for each in loaded.parameters())
    for model in loaded, plainly[0]:
        torch.testing.assert_close(tpcompile.full_state_dict(model), actual[1], rtol=0, atol=0)


def test_checkpoints_pass_between_offloaded_models_and_others(ranks, tmp_path):
    ranks.run(_checkpoints, BOTH, tmp_path)


def _changes(mesh):
    with late_copies(), small_chunks(), warnings.catch_warnings(action="ignore"):
        dense, model = pair(stack, mesh, offload=True, strict=False, memory_budget=1)
        for change in (
            lambda m: m.body.blocks[1][1].weight.data.mul_(2),
            lambda m: m.body.blocks[2][1].weight.detach()[0].zero_(),
            lambda m: setattr(m.body.blocks[3][1].weight, "data", torch.ones(96, plain.WIDTH) / 9),
            lambda m: m.double().float(),
        ):
            change(dense), change(model)
            compare_step(mesh, dense, model, plain.batch())
        with torch.inference_mode():
            parity.assert_close(model(**plain.batch()), dense(**plain.batch()))
        twin = copy.deepcopy(model)
        assert_on_host(list(model.parameters()), list(twin.parameters()))
        with torch.compiler.set_stance("force_eager"):  # each weight gathers itself
            twin.zero_grad(), dense.zero_grad()
            twin(**plain.batch()).backward(), dense(**plain.batch()).backward()
        parity.assert_same_gradients(twin, dense)
        assert_on_host([each.grad for each in twin.parameters()])


def test_writes_casts_copies_and_uncompiled_calls_keep_the_pieces_on_the_host(ranks):
    ranks.run(_changes, TP2)


def _mixed_precision(mesh):
    results = []
    for offload in False, True:
        _, model = pair(lambda: zoo.build("llama"), mesh, offload=offload, param_dtype=torch.bfloat16)
        (loss := parity.loss_of(model, parity.own_rows(zoo.batch(), mesh))).backward()
        results.append([loss.detach(), *(each.grad.full_tensor() for each in model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [ONE, DP2], ids=mesh_id)
def test_offloading_changes_no_number_in_mixed_precision(ranks, shape):
    ranks.run(_mixed_precision, shape)


def _too_large(mesh):
    model = stack()
    with mock.patch.object(job, "_ram", lambda: 2**12), pytest.raises(ValueError, match="offload=True needs"):
        tpcompile.parallelize(model, mesh, offload=True)
    assert all(type(each) is nn.Parameter for each in model.parameters())


def test_more_than_the_host_has_is_refused(ranks):
    ranks.run(_too_large, DP2)


def test_explain_leaves_offloaded_state_out_of_the_peak():
    plainly, offloaded = (
        tpcompile.explain(stack(), example_inputs=plain.batch(tokens=2), offload=each) for each in (False, True)
    )
    assert offloaded.peak_bytes < 0.5 * plainly.peak_bytes and not offloaded.collectives
    assert "gradients, on the host" in offloaded.text() and "on the host" not in plainly.text()


def _compiled_step(mesh):
    (dense, model), batches = (
        pair(lambda: plain.WithLoss(plain.gated()), mesh, offload=True),
        [plain.batch(0), plain.batch(1)],
    )

    def make(parameters):
        optimizer = torch.optim.AdamW(parameters, 1e-2, eps=1e-3)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return optimizer

    with late_copies():
        compare_training(mesh, dense, model, batches, make)
    assert_on_host(list(model.parameters()))


def test_optimizer_that_the_user_has_compiled(ranks):
    ranks.run(_compiled_step, ONE)


def test_limit_of_a_container_or_a_job_counts_as_the_hosts_memory(tmp_path):
    (tmp_path / "cgroup").write_text("1:name=other:/\n0::/slurm/job/step\n")
    for group, limit in ("slurm", "max"), ("slurm/job", "4096"), ("slurm/job/step", "8192"):
        (tmp_path / group).mkdir(), (tmp_path / group / "memory.max").write_text(f"{limit}\n")
    assert job._ram(tmp_path / "cgroup", tmp_path) == 4096 < job._ram(tmp_path / "absent", tmp_path)
