"""transformers' `Trainer` and its subclasses, for a parallelized model."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset

from tpcompile.checkpoint import lazy_models
from tpcompile.checkpoint.export import export_for
from tpcompile.checkpoint.loading import Checkpoint, opened
from tpcompile.checkpoint.saving import save
from tpcompile.compat import libraries
from tpcompile.distributed import Axes, rng
from tpcompile.distributed.agreement import together
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.mesh import axes_of, device_of
from tpcompile.inspection import stats
from tpcompile.integrations import embeddings, engines, models, resuming, rollouts, streams, trl_trainers
from tpcompile.integrations.accelerator import Accelerator
from tpcompile.integrations.resuming import STATE
from tpcompile.runtime.call.skipping import skip_padding
from tpcompile.runtime.losses.logits import split_logits
from tpcompile.runtime.setup.planning import plan_among, plan_of

_REFUSED = (
    "fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size", "use_liger_kernel",
    "use_transformers_continuous_batching", "activation_offloading",
)  # fmt: skip


def adapt(cls: type, mesh: DeviceMesh | None = None, **options: Any) -> Any:
    """Return a subclass of any transformers `Trainer`, such as TRL's, that trains over a mesh.

    With `mesh` it takes a dense model or a name. It parallelizes that with `options` once the trainer has prepared it,
    as by adding adapters. Without, it takes a parallelized model. Reference and reward models are parallelized alike.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"adapt needs a subclass of transformers.Trainer, such as trl.SFTTrainer, but got {cls!r}.")
    models.require_known(options, "adapt")
    if mesh is None and options:
        raise ValueError(f"adapt got {', '.join(options)} for parallelize, and so needs the mesh too.")
    return adapted(cls, None if mesh is None else models.Target(mesh, options))


def adapted(cls: type, target: models.Target | None) -> Any:
    own = [] if cls in (transformers.Trainer, Trainer) else [cls]
    first = [*[embeddings.Overrides] * embeddings.is_trainer(cls), *trl_trainers.corrections(cls)]
    bases = _Adapted, *first, *own, *[_Parallel] * (not own or not is_ours(cls))
    return type(cls.__name__, bases, {"target": target, "__doc__": cls.__doc__})


def is_ours(cls: type) -> bool:
    return issubclass(cls, _Parallel)


class _Adapted:
    """What stands before the adapted class's own methods."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        model: Any = args[0] if args else kwargs.get("model")
        if self.target is None:
            if not (plan := isinstance(model, nn.Module) and plan_among(model.parameters())):
                name = type(self).__name__
                raise ValueError(f"The model is not parallelized, so pass the mesh: tpcompile.hf.adapt({name}, mesh).")
            self.target = models.Target(plan.mesh, {})
        with lazy_models.loading(self.target.note_model):  # for a name, and for reference and reward models
            super().__init__(*args, **kwargs)
        self._ensure_parallelized()

    def _precompute_ref_logps(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL calls the model in its `__init__`.

        Its main process writes the results beside the dataset. One in memory has a folder for each rank, so all write.
        """
        self._ensure_parallelized()
        all_write = libraries.replaced(Accelerator, is_main_process=True)
        with contextlib.nullcontext() if getattr(dataset, "cache_files", None) else all_write:
            return super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate on the joined batch's tokens, as the stock Trainer does. TRL takes each data rank's own mean."""
        compute_loss = super().compute_loss  # type: ignore[misc]
        is_counted = len(args) > 1 or "num_items_in_batch" in kwargs
        if model.training or is_counted or not self.mesh_axes.data or "labels" not in inputs:
            return compute_loss(model, inputs, *args, **kwargs)
        count = self._get_num_items_in_batch([inputs], self.args.device)
        with libraries.replaced(self, create=True, current_gradient_accumulation_steps=1):  # TRL divides by it
            return compute_loss(model, inputs, *args, **kwargs, num_items_in_batch=count)


class _Parallel(transformers.Trainer):
    """What stands between an adapted class and transformers' own."""

    model: Any
    target: Any = None
    _weights_only = True

    @functools.cached_property
    def mesh_axes(self) -> Axes:
        return axes_of(self.target.mesh)

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_options(self)
        plan, mesh = None if self.model is None else plan_among(self.model.parameters()), self.target.mesh
        _check(self.args, self.mesh_axes, device_of(mesh))
        rollouts.count_peers_once(self.args, self.mesh_axes)
        #: The parameters that may differ from those that the model started with, also if they are frozen now.
        self._changed: set[Tensor] = (
            set() if self.model is None else {p for p in self.model.parameters() if p.requires_grad}
        )
        super().create_accelerator_and_postprocess()
        accelerator: Any = self.accelerator
        accelerator.__class__ = Accelerator
        accumulation = self.args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
        options = {**(plan.options if plan else {}), **self.target.options}
        accelerator.take_over(models.Target(mesh, options), not accumulation.get("sync_each_batch", True))

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Leave that to `parallelize`, which moves one weight at a time."""

    def _ensure_parallelized(self) -> None:
        self.accelerator.prepare_model(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self.accelerator.prepare_model(super().call_model_init(trial))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Parallelize what is new, and have the subclass's own collectives run over the data ranks."""
        self._ensure_parallelized()
        with rollouts.over_data_ranks(type(self), self.mesh_axes), embeddings.over_data_ranks(self, self.mesh_axes):
            yield

    def train(self, resume_from_checkpoint: Any = None, *args: Any, weights_only: bool = True, **kwargs: Any) -> Any:
        """Take the stock arguments, and `weights_only` as `tpcompile.load` does, for the checkpoint to resume from."""
        self._weights_only = weights_only
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self.last_checkpoint() or True  # the stock error says that there is none
        with self._running():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def last_checkpoint(self) -> str | None:
        """Return the newest checkpoint in `output_dir` that no crash has cut short, or `None`. A collective."""
        axes, folder = self.mesh_axes, Path(self.args.output_dir or "")
        found = together(axes, "Resuming", lambda: None if axes.rank else resuming.last_finished(folder))
        return Hosts(axes).first(found)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Count each row once. `Seq2SeqTrainer` would keep the rows that pad the last batch."""
        objects = self.args.eval_use_gather_object
        self.gather_function = functools.partial(self.accelerator.gather_for_metrics, use_gather_object=objects)
        return super().evaluation_loop(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if rollouts.generates(self.args):  # TRL seeds each process apart, and shuffles its completions
            rng.share_host(self.mesh_axes.peers)
        return super().training_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs | stats.for_log(self.model) if "loss" in logs else logs, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.mesh_axes.peers.size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self.mesh_axes.peers.size

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # If only the model's own loss is used, nobody reads what else it returns for padding, such as a KV cache.
        is_own_loss = not (return_outputs or self.compute_loss_func or self.label_smoother)
        with skip_padding() if is_own_loss else contextlib.nullcontext():
            return self._weighted_loss(model, inputs, return_outputs, num_items_in_batch)

    def _weighted_loss(self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
        """Keep the weight of what the model adds to its tokens' losses, such as a mixture's balancing loss.

        The stock Trainer has the model divide by the whole step's tokens, and so counts that once for each data rank
        and micro-batch. Here the model divides by an even share of them.
        """
        if num_items_in_batch is None or self.compute_loss_func or not self.model_accepts_loss_kwargs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        shares = self.mesh_axes.data.size if self.args.average_tokens_across_devices else 1
        config = (
            model.config.get_text_config()
            if isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
            else None
        )
        if model.training and (inputs.get("output_router_logits") or getattr(config, "output_router_logits", False)):
            shares *= getattr(self, "current_gradient_accumulation_steps", 1)
        if shares == 1:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch / shares)
        return (loss / shares, outputs) if return_outputs else loss / shares

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *others: Any, **options: Any) -> Any:
        with split_logits() if prediction_loss_only else contextlib.nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *others, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._export(folder := Path(output_dir or self.args.output_dir or ""))
        if _internal_call and self.args.save_only_model:
            save(folder / STATE, self._changed_part())
        if self.args.should_save:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _export(self, folder: Path) -> None:
        export_for("save_model", folder, self.model)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *others: Any, **options: Any) -> Any:
        if isinstance(dataset, IterableDataset) and self.mesh_axes.data and not options.get("is_training"):
            dataset = streams.CountedStream(dataset, batch_size * self.mesh_axes.data.size)
        return super()._get_dataloader(dataset, description, batch_size, *others, **options)

    def _changed_part(self) -> nn.Module:
        self._changed.update(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self._changed.update(each for group in getattr(self.optimizer, "param_groups", ()) for each in group["params"])
        return resuming.part_of(self.model, self._changed)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer, scheduler = self._stepping
        save(Path(output_dir, STATE), self._changed_part(), optimizer, scheduler.state_dict())

    def _init_training_state(self, max_steps: int, steps_in_epoch: int, epochs: int, *others: Any) -> tuple[int, int]:
        """Return the epochs and batches to pass over. The stock loop would go on for one step after the last."""
        done = super()._init_training_state(max_steps, steps_in_epoch, epochs, *others)
        return (epochs, 0) if self.state.global_step >= max_steps else done

    def _save_rng_state(self, output_dir: str) -> None:
        """The first rank must not mark the checkpoint as finished before every rank has written its file."""
        together(self.mesh_axes, "Saving", functools.partial(super()._save_rng_state, output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str | os.PathLike[str], model: Any = None) -> None:
        self._resume_weights(Path(resume_from_checkpoint))

    def _resume_weights(self, checkpoint: Path, with_schedule: bool = True) -> None:
        reader = opened(checkpoint / STATE, self.model, self._weights_only)
        if with_schedule and Hosts(self.mesh_axes).any(not resuming.is_finished(checkpoint)):
            raise ValueError(
                f"{checkpoint} is not finished: it has no whole trainer_state.json. Resume from "
                "trainer.last_checkpoint(), which passes over such folders."
            )
        self._stored = resuming.stored_parameters(reader, self.model)
        self._schedule = resuming.load_model(reader, self.model, self._stored, with_schedule)
        self._reader = None if self._schedule is None else reader  # the optimizer is still to be read
        self._changed |= self._stored

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and (reader := self._reader):
            optimizer, scheduler = self._stepping
            if not all(self._stored.issuperset(group["params"]) for group in optimizer.param_groups):
                raise ValueError(
                    f"This run trains parameters that the one in {checkpoint} did not, so its optimizer cannot be "
                    "resumed. Load the checkpoint's weights, and train without resume_from_checkpoint."
                )
            self._reader = None
            Checkpoint(reader, resuming.part_of(self.model, self._stored), optimizer).restore()
            scheduler.load_state_dict(self._schedule)

    def _load_best_model(self) -> None:
        self._resume_weights(Path(self.state.best_model_checkpoint or ""), with_schedule=False)

    @property
    def _stepping(self) -> tuple[Any, Any]:
        return getattr(self.optimizer, "optimizer", self.optimizer), self.lr_scheduler


class Trainer(_Parallel):
    """Takes the stock arguments. `per_device_train_batch_size` counts for each data rank, whose tp peers share it.

    Every rank must call `train`, `evaluate`, `predict` and `save_model`.
    """

    def __init__(self, model: nn.Module, args: Any = None, *others: Any, **options: Any) -> None:
        self.target = self.target or models.Target(plan_of(model, "tpcompile.hf.Trainer").mesh, {})
        args = args or transformers.TrainingArguments(use_cpu=next(model.parameters()).is_cpu)
        super().__init__(model, args, *others, **options)


def _refuse_options(trainer: Any) -> None:
    for name in _REFUSED:
        if getattr(trainer.args, name, None):
            raise ValueError(f"{name} cannot be used with a parallelized model. Leave it out of the arguments.")
    if getattr(trainer.args, "use_vllm", False) and not isinstance(trainer, engines.WithEngine):
        raise ValueError(
            f"With a parallelized model, use_vllm works in TRL's GRPOTrainer and RLOOTrainer, but not in "
            f"{type(trainer).__name__}. Leave it out of the arguments."
        )


def _check(args: Any, axes: Axes, device: torch.device) -> None:
    if axes.peers and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError("train_sampling_strategy='batch_rebalance' would give tp, cp or pp peers different batches.")
    if (args.world_size, args.device.type) != (axes.size, device.type) or args.n_gpu > 1:
        raise ValueError(
            f"The arguments are for {args.world_size} processes on {args.device.type}, but the mesh has {axes.size} "
            f"on {device.type}. Start one process per device with torchrun, make the mesh of all of them, and on the "
            "CPU pass use_cpu=True."
        )
