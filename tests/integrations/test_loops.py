"""accelerate's and Lightning's loops against the stock ones in one process, at the same global batch."""

import contextlib
import fractions
import functools
import pickle
import tempfile
import warnings
from unittest import mock

import parity
import peft
import pytest
import torch
from commands import as_under_torchrun
from parity import BOTH, DP2, PP_DP, TP2, assert_close, mesh_id
from torch import nn
from torch.utils.data import DataLoader

import tpcompile

ROWS, CLASSES, EPOCHS, MICRO_BATCHES = 4, 21, 2, 2
OPTIONS = {"backend": "eager", "strict": True}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(CLASSES, 8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, ids):
        logits = self.head(self.down(self.up(self.table(ids)).relu()))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def _model(lora):
    torch.manual_seed(0)
    model = peft.get_peft_model(Network(), peft.LoraConfig(r=2, target_modules=["up", "down"])) if lora else Network()
    return parity.randomized(model)


def _loader(rows, count=16, **options):
    return DataLoader(torch.randint(CLASSES, (count, 5), generator=torch.Generator().manual_seed(0)), rows, **options)


def _stepping(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.05, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 4)


def _accelerated(mesh, lora, folder, resume):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    options = {"gradient_accumulation_steps": MICRO_BATCHES}
    accelerator = (
        accelerate.Accelerator(cpu=True, **options)
        if mesh is None
        else tpcompile.accelerate.Accelerator(mesh, **options, **OPTIONS)
    )
    model, rows = _model(lora), ROWS // accelerator.num_processes
    optimizer, _ = _stepping(model)
    steps = len(loader := _loader(rows)) * EPOCHS // MICRO_BATCHES
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if resume:
        accelerator.load_state(f"{folder}/0")
    for epoch in range(resume, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        accelerator.save_state(f"{folder}/{epoch}")
    rows = [accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(_loader(rows, 7))]
    return model, [accelerator.reduce(loss.detach(), "mean").item(), *torch.cat(rows).flatten().tolist()]


def _strategy(mesh, **options):
    if mesh is None:
        return {"accelerator": "cpu", "devices": 1}
    strategy = tpcompile.lightning.Strategy(**dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)), **OPTIONS)
    return {"accelerator": "cpu", "devices": mesh.size(), "strategy": strategy} | options


def _lit(model):
    import lightning
    import torchmetrics

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = model, torchmetrics.SumMetric()

        def training_step(self, batch):
            return self.model(batch)

        def validation_step(self, batch):
            self.seen.update(batch.sum())
            self.log("loss", self.model(batch), sync_dist=True)
            self.log("sum", batch.sum().float(), sync_dist=True, reduce_fx="sum")
            self.log("seen", self.seen)

        def configure_optimizers(self):
            optimizer, schedule = _stepping(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Module()


def _trained(mesh, lora, folder, resume):
    import lightning

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    options = {"accumulate_grad_batches": MICRO_BATCHES, "gradient_clip_val": 0.1, "max_epochs": EPOCHS}
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": mesh is not None}
    trainer = lightning.Trainer(**_strategy(mesh, use_distributed_sampler=False), **options, **quiet, callbacks=[saver])
    module, rows = _lit(_model(lora)), ROWS // (mesh["dp"].size() if mesh else 1)
    ordered = tpcompile.sampler(range(16), mesh, shuffle=False) if mesh else None  # Lightning's own would shuffle
    trainer.fit(module, _loader(rows, sampler=ordered), ckpt_path=f"{folder}/epoch=0.ckpt" if resume else None)
    [logged] = lightning.Trainer(**_strategy(mesh), **quiet).validate(module, _loader(rows), verbose=False)
    return module, [logged[key] for key in ("loss", "sum", "seen")]


def _woven(mesh, lora, folder, resume):
    import lightning

    fabric = lightning.Fabric(**_strategy(mesh))
    fabric.launch()
    optimizer, schedule = _stepping(inner := _model(lora))
    model, optimizer = fabric.setup(inner, optimizer)
    loader = fabric.setup_dataloaders(_loader(ROWS // (mesh["dp"].size() if mesh else 1)))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "epoch": 0}
    if resume:
        fabric.load(f"{folder}/1", state)
        assert state["epoch"] == 1
    while state["epoch"] < EPOCHS:
        for at, batch in enumerate(loader, 1):
            with fabric.no_backward_sync(model, enabled=at % MICRO_BATCHES > 0):
                fabric.backward(loss := model(batch))
            if at % MICRO_BATCHES == 0:
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        state["epoch"] += 1
        fabric.save(f"{folder}/{state['epoch']}", state)
    return inner, [fabric.all_reduce(loss.detach()).item(), fabric.all_gather(batch).sum().item()]


LOOPS = {"accelerate": _accelerated, "lightning": _trained, "fabric": _woven}


@functools.cache
def _stock(loop, lora):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), mock.patch.dict("os.environ"):
        warnings.simplefilter("ignore")
        model, logged = LOOPS[loop](None, lora, folder, False)
    return logged, {key: value.numpy() for key, value in model.state_dict().items()}


def _ours(mesh, loop, lora, folder, logged, weights):
    for resume in (False, True):
        with as_under_torchrun():
            model, ours = LOOPS[loop](mesh, lora, folder, resume)
        assert ours == pytest.approx(logged, rel=1e-4)
        state = tpcompile.full_state_dict(model)
        assert list(state) == list(weights)
        for key, expected in weights.items():
            assert_close(state[key], torch.from_numpy(expected), key, 1e-4)
    largest = max(model.parameters(), key=torch.numel)
    assert largest.piece.numel() < 1.2 * largest.numel() / (mesh["dp"].size() * mesh["tp"].size())


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("shape", "lora"),
    [(TP2, True)]
    + [
        pytest.param(*case, marks=pytest.mark.wide)
        for case in [(TP2, False), (DP2, False), (DP2, True), (BOTH, False), (BOTH, True), (PP_DP, False)]
    ],
    ids=mesh_id,
)
def test_logs_weights_and_a_resumed_run_equal_the_stock_loops(ranks, two_ranks, loop, shape, lora, tmp_path):
    (ranks if shape in (BOTH, PP_DP) else two_ranks).run(_ours, shape, loop, lora, tmp_path, *_stock(loop, lora))


def _stock_schedule(mesh):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with as_under_torchrun():
        accelerator, model = accelerate.Accelerator(cpu=True), tpcompile.parallelize(_model(False), mesh, **OPTIONS)
        optimizer, schedule = accelerator.prepare(*_stepping(model))
        for batch in _loader(ROWS, 12):
            accelerator.backward(model(batch))
            optimizer.step()
            schedule.step()
    return schedule.scheduler.last_epoch


def test_stock_accelerator_steps_the_schedule_once_a_step(two_ranks):
    assert two_ranks.run(_stock_schedule, TP2) == [3, 3]


def _refusals(mesh, folder):
    import lightning

    model = tpcompile.parallelize(_model(False), mesh, **OPTIONS)
    quiet = {"logger": False, "enable_progress_bar": False, "max_steps": 1, "default_root_dir": folder}
    with as_under_torchrun():
        for options in ({"strategy": "ddp", "devices": 2}, {"devices": 1}):
            with pytest.raises(RuntimeError, match=r"strategy=tpcompile\.lightning\.Strategy"):
                lightning.Trainer(accelerator="cpu", **options, **quiet).fit(_lit(model), _loader(ROWS))
        with pytest.raises(TypeError, match="Strategy got cp_size"):
            tpcompile.lightning.Strategy(tp=2, cp_size=2)
        loader = _loader(ROWS, sampler=torch.utils.data.DistributedSampler(range(16)))
        with pytest.raises(ValueError, match="gives peers different batches"):
            lightning.Trainer(**_strategy(mesh), **quiet).fit(_lit(model), loader)


def test_lightnings_own_strategies_say_what_to_use(two_ranks, tmp_path):
    two_ranks.run(_refusals, TP2, tmp_path)


@contextlib.contextmanager
def _prepared(mesh):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with as_under_torchrun():
        accelerator, model = tpcompile.accelerate.Accelerator(mesh, **OPTIONS), _model(False)
        yield accelerator, *accelerator.prepare(model, *_stepping(model), _loader(ROWS))


def _read_ahead(mesh):
    with _prepared(mesh) as (accelerator, model, optimizer, schedule, loader):
        for batch in (list(loader) * 2)[:3]:
            accelerator.backward(model(batch))
            optimizer.step()
            schedule.step()
        if accelerator.is_main_process:
            accelerator.set_trigger()
        return schedule.scheduler.last_epoch, accelerator.check_trigger(), accelerator.check_trigger()


def test_schedule_keeps_its_pace_after_the_loader_ends_and_all_ranks_see_a_trigger(ranks):
    assert ranks.run(_read_ahead, BOTH) == [(6, True, False)] * 4


def _evaluated_first(mesh):
    with _prepared(mesh) as (accelerator, model, optimizer, schedule, loader):
        for batch in loader:
            with torch.no_grad():
                model(batch)
        accelerator.backward(model(batch))
        optimizer.step()
        schedule.step()
        return schedule.scheduler.last_epoch


def test_an_evaluations_loader_does_not_set_the_schedules_pace(ranks):
    assert ranks.run(_evaluated_first, BOTH) == [1] * 4


def _averaged_in_a_hook(mesh, folder):
    import lightning

    def saving(checkpoint):
        state = checkpoint["state_dict"]
        state.update({"extra": torch.ones(1), "model.up.weight": torch.full_like(state["model.up.weight"], 7)})

    quiet, found = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}, []
    module = _lit(_model(False))
    module.on_save_checkpoint = saving
    module.on_load_checkpoint = lambda checkpoint: found.append(checkpoint["state_dict"].pop("extra"))
    with as_under_torchrun():
        (trainer := lightning.Trainer(**_strategy(mesh), **quiet, max_steps=1)).fit(module, _loader(ROWS))
        trainer.save_checkpoint(folder / "last")
        trainer.validate(module, _loader(ROWS), ckpt_path=folder / "last", verbose=False)
    assert found == [1] and (module.model.up.weight.full_tensor() == 7).all()
    assert list(tpcompile.load(folder / "last", module)["state_dict"]) == ["model.up.weight", "extra"]
    module.on_save_checkpoint = lambda checkpoint: saving(checkpoint) if trainer.is_global_zero else checkpoint.clear()
    with pytest.raises(ValueError, match="the sharded tensors in extra"):
        trainer.save_checkpoint(folder / "last")


def test_lightning_keeps_what_a_hook_puts_into_the_state(two_ranks, tmp_path):
    two_ranks.run(_averaged_in_a_hook, TP2, tmp_path)


def _registered(mesh, folder):
    with _prepared(mesh) as (accelerator, model, *_):
        average, scaler = torch.optim.swa_utils.AveragedModel(model), nn.BatchNorm1d(2)
        accelerator.register_for_checkpointing(average, scaler)
        average.update_parameters(model)
        expected = tpcompile.full_state_dict(average)
        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        for tensor in (*average.parameters(), average.n_averaged, scaler.weight):
            tensor.data.zero_()
        accelerator.load_state(folder)
    torch.testing.assert_close(tpcompile.full_state_dict(average), expected, rtol=0, atol=0)
    assert (scaler.weight == 1).all()


@pytest.mark.parametrize("shape", [DP2, TP2], ids=mesh_id)
def test_accelerate_keeps_a_registered_average_of_the_weights(two_ranks, tmp_path, shape):
    two_ranks.run(_registered, shape, tmp_path)


def _fabric_objects(mesh, folder):
    import lightning

    with as_under_torchrun():
        (fabric := lightning.Fabric(**_strategy(mesh))).launch()
        state = {"model": fabric.setup(_model(False)), "row": fabric.global_rank}
        fabric.save(folder, state | ({} if fabric.global_rank else {"share": fractions.Fraction(1, 3)}))
        state["row"] = None
        for weights_only in (None, True):
            with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
                fabric.load(folder, state, weights_only=weights_only)
        assert fabric.load(folder, state, weights_only=False) == {"share": fractions.Fraction(1, 3)}
    assert state["row"] == fabric.global_rank


def test_lightning_obeys_weights_only_and_gives_each_rank_its_own(two_ranks, tmp_path):
    two_ranks.run(_fabric_objects, DP2, tmp_path)
