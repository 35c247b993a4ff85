"""Hooks that log, `uncompiled` and `stats`."""

import sys
import warnings

import parity
import pytest
import torch
import torch.distributed as dist
import zoo
from commands import TORCHRUN, run
from parity import BOTH, CP2, TP2, assert_close, mesh_id, pair
from ragged import distinct_tokens, ragged_batch
from ranks import wide
from torch._dynamo.utils import counters

import tpcompile
from tpcompile.inspection import stats
from tpcompile.runtime.call.meter import Reading
from tpcompile.runtime.call.model import runtime_of


def _llama():
    return zoo.build("llama", layers=3)


def _same_step(model, dense, mesh, batch):
    for each in model, dense:
        each.zero_grad()
    losses = model(**parity.own_rows(batch, mesh), use_cache=False).loss, dense(**batch, use_cache=False).loss
    for loss in losses:
        loss.backward()
    assert_close(*losses)
    parity.assert_same_gradients(model, dense)


class _Counter:
    def __init__(self, seen):
        self.seen, self.step = seen, 0

    def __call__(self, module, args, output):
        self.step += 1
        self.seen[self.step] = output.detach().std()


def _through_a_helper(seen):
    def record(value):
        seen[len(seen)] = value.item()

    return lambda module, args, output: record(output.std())


def _on_one_rank_inside(seen):
    def hook(module, args, output):
        if dist.get_rank() == 0:
            seen[len(seen)] = float(output.detach().std())

    return hook


class _Recorder:
    def __init__(self, seen):
        self.seen = seen

    def record(self, value):
        self.seen[len(self.seen)] = value.detach().std()


def _through_an_object(seen):
    recorder = _Recorder(seen)
    return lambda module, args, output: recorder.record(output)


def _of_the_gradient(seen):
    def hook(module, args, output):
        output.register_hook(_Recorder(seen).record)

    return hook


def _backward(seen):
    return lambda module, inputs, outputs: _Recorder(seen).record(outputs[0])


def _traceable(seen):
    def hook(module, args, output):
        seen[0] = output.detach().std()

    return hook


def _logging(mesh, make, path, is_alone, start, options):
    warnings.simplefilter("ignore", tpcompile.FallbackWarning)
    (dense, model), seen, expected, graphs = pair(_llama, mesh, **options), {}, {}, []
    batch, handles = ragged_batch(), []
    register = (
        torch.nn.Module.register_full_backward_hook if make is _backward else torch.nn.Module.register_forward_hook
    )
    register(dense.get_submodule(path), make(expected))
    for step in range(start + 4):
        if step == start and not (is_alone and dist.get_rank()):
            expected.clear()
            handles.append(register(model.get_submodule(path), make(seen)))
        _same_step(model, dense, mesh, batch)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[-1] == graphs[-3], f"graphs after each step: {graphs}"
    if dist.get_rank() == 0 and parity.peers(mesh) == mesh.size():
        assert seen and list(map(float, seen.values())) == pytest.approx(list(map(float, expected.values())), 1e-5)
    for handle in handles:
        handle.remove()
    _same_step(model, dense, mesh, batch)
    assert len(runtime_of(model).last_graphs) == 1


BLOCK, COLUMNS = "model.layers.1", "model.layers.1.mlp.up_proj"
HOOKS = {
    "counter": (TP2, _Counter, BLOCK, False, 0, {}),
    "late": (TP2, _through_a_helper, COLUMNS, False, 3, {}),
    "alone-and-late": (TP2, _traceable, COLUMNS, True, 3, {}),
    "object": (TP2, _through_an_object, BLOCK, False, 0, {}),
    "gradient": (TP2, _of_the_gradient, COLUMNS, True, 0, {}),
    "backward": (TP2, _backward, COLUMNS, True, 0, {}),
    "rank-inside": (CP2, _on_one_rank_inside, BLOCK, False, 0, {}),
    "alone-on-both": (BOTH, _through_a_helper, BLOCK, True, 0, {"sequence_parallel": True, "recompute": "full"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", HOOKS)
def test_a_hook_that_logs_sees_dense_values_and_recompiles_nothing(ranks, case):
    ranks.run(_logging, *HOOKS[case])


def _logs_in_forward(mesh, steps):
    (dense, model), seen = pair(lambda: zoo.build("llama", layers=1), mesh), {}
    mlp = model.model.layers[0].mlp

    def keep(module, args, output):
        if module.logs:
            seen["std"] = output.detach().std()

    mlp.register_forward_hook(keep)
    for logs in steps:
        mlp.logs = logs and dist.get_rank() == 0
        _same_step(model, dense, mesh, ragged_batch())
        assert parity.skips_tokens(model) != logs


def test_one_peer_may_read_padding_that_the_others_would_skip(ranks):
    ranks.run(_logs_in_forward, TP2, (False, True, False, False, True, False))


def _doubling(module, args, output):
    return 2 * output


def _zeroing(module, args, output):
    output.mul_(0)


def _failing(module, args):
    raise KeyError("absent")


def _in_a_hook(mesh):
    warnings.simplefilter("ignore", tpcompile.FallbackWarning)
    _, model = pair(lambda: zoo.build("llama", layers=1), mesh, check_batches=True)
    handle = model.model.norm.register_forward_pre_hook(_failing)
    with pytest.raises(KeyError, match=r"raised in the forward pre-hook _failing of model\.norm"):
        model(**zoo.batch())
    with tpcompile.uncompiled(), pytest.raises(KeyError, match="raised in the forward pre-hook _failing"):
        model(**zoo.batch())
    handle.remove()
    factor = 1.0 + dist.get_rank()
    model.model.layers[0].input_layernorm.register_forward_hook(lambda module, args, output: factor * output)
    with pytest.raises(ValueError, match=r"different ops.* may be the forward hook .*<lambda> of model\.layers\.0\."):
        model(**zoo.batch())


def test_an_error_names_the_hook(ranks):
    ranks.run(_in_a_hook, TP2)


def _weight_norm(module, args, output):
    print(module.weight.norm().item())


ON_ONE_PEER = {
    "late": "rank 0 chooses its own tokens to skip (to log on one peer alone, pass check_batches=True)",
    "_weight_norm": "rank 0 reads a weight in the forward hook _weight_norm of model.layers.0.mlp.up_proj",
    "_doubling": "Only some peers have the forward hook _doubling of model.layers.0.mlp.up_proj, and it changes",
    "_zeroing": "Only some peers have the forward hook _zeroing of model.layers.0.mlp.up_proj, and it changes",
}


@pytest.mark.slow
@pytest.mark.parametrize("hook", wide(ON_ONE_PEER, but=["late", "_weight_norm", "_zeroing"]))
def test_a_hook_that_one_peer_may_not_run_alone_ends_the_job_with_its_name(hook):
    result = run(*TORCHRUN, __file__, hook, PYTHONPATH="tests:.")
    assert result.returncode and ON_ONE_PEER[hook] in result.stderr, result.stderr


def _debugged(mesh):
    (dense, model), seen, graphs = pair(_llama, mesh), [], counters["stats"]["unique_graphs"]
    for each in dense, model:
        mlp, each.config.use_cache = each.train().model.layers[1].mlp, False
        each.gradient_checkpointing_enable()
        mlp.act_fn.forward = lambda x: seen.append((type(x), x.shape[-1], x.sum().item())) or torch.relu(x)
    batch = zoo.batch()
    with tpcompile.uncompiled():
        loss = model(**parity.own_rows(batch, mesh)).loss
    loss.backward()
    (expected := dense(**batch).loss).backward()
    assert_close(loss, expected)
    parity.assert_same_gradients(model, dense)
    assert seen[0][:2] == (torch.Tensor, 100) and counters["stats"]["unique_graphs"] == graphs
    if parity.peers(mesh) == mesh.size():
        assert seen[0][2] == pytest.approx(seen[-1][2], 1e-5)
    del vars(mlp.act_fn)["forward"]
    model(**parity.own_rows(batch, mesh))
    assert counters["stats"]["unique_graphs"] > graphs


@pytest.mark.parametrize("shape", [BOTH, CP2], ids=mesh_id)
def test_uncompiled_shows_real_values_and_gives_the_dense_step(ranks, shape):
    ranks.run(_debugged, shape)


def _counted(mesh):
    _, model = pair(lambda: zoo.build("llama", layers=1), mesh)
    assert tpcompile.stats(model).tokens == 0
    batch = ragged_batch()

    def steps(count, batch):
        for _ in range(count):
            model(**batch, use_cache=False).loss.backward()
        measured = parity.measure(lambda: tpcompile.stats(model))
        assert not measured.collectives
        return measured.result

    first, steady = steps(1, batch), steps(2, batch)
    assert 0 < first.compile_seconds <= first.seconds and not first.recompiles
    assert (steady.tokens, steady.tokens_skipped) == (2 * 96, 2 * (96 - distinct_tokens()))
    assert steady.compile_seconds == 0 and steady.tokens_per_second == pytest.approx(192 / steady.seconds)
    assert steady.share_of_peak is None and steady.peak_bytes > 2**20
    shorter = steps(1, {name: value[:3] for name, value in batch.items()})
    assert "size mismatch" in shorter.recompiles[0] and "recompiled: " in str(shorter) and shorter.compile_seconds > 0
    assert stats.for_log(model)["stats/recompiles"] == len(shorter.recompiles), "a trainer reads apart from the user"


def test_stats_count_the_calls_since_they_were_last_asked(ranks):
    ranks.run(_counted, TP2)


@pytest.mark.parametrize("name", ["llama-tied", "mixtral"])
@pytest.mark.parametrize("trains", [True, False])
def test_the_formula_for_work_is_near_torchs_count(name, trains):
    from torch.utils.flop_counter import FlopCounterMode

    model, batch, reading = zoo.build(name), zoo.batch(padded=False), Reading()
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(trains):
        loss = model(**batch).loss
        if trains:
            loss.backward()
    rows, length = batch["input_ids"].shape
    reading.computed[trains], reading.attended[trains] = rows * length, rows * length**2
    assert stats._flops(model, reading) == pytest.approx(counter.get_total_flops(), 0.01)


if __name__ == "__main__":
    two = tpcompile.init_mesh(tp=2)
    if sys.argv[1] == "late":
        _logs_in_forward(two, (False, False, True))
    llama = tpcompile.parallelize(zoo.build("llama", layers=1), two, backend="eager")
    if dist.get_rank() == 0:
        llama.model.layers[0].mlp.up_proj.register_forward_hook(globals()[sys.argv[1]])
    llama(**zoo.batch())
