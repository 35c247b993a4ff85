"""transformers' `Trainer`, for a parallelized model."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from tpcompile import api
from tpcompile.checkpoint.export import export
from tpcompile.checkpoint.state import load, save
from tpcompile.distributed import Axes, collectives
from tpcompile.integrations import resuming, streams
from tpcompile.integrations.resuming import STATE
from tpcompile.runtime.logits import split_logits
from tpcompile.runtime.planning import plan_of


class Trainer(transformers.Trainer):
    """Takes the stock arguments. `per_device_train_batch_size` counts for each data rank, whose tp peers share it.

    Every rank must call `train`, `evaluate`, `predict` and `save_model`.
    """

    model: Any

    def __init__(self, model: nn.Module, args: Any = None, *others: Any, **options: Any) -> None:
        setting = plan_of(model, "tpcompile.hf.Trainer").setting
        self.mesh_axes = setting.axes
        #: The parameters that may differ from those that the model started with, also if they are frozen now.
        self._changed: set[Tensor] = {parameter for parameter in model.parameters() if parameter.requires_grad}
        args = args or transformers.TrainingArguments(use_cpu=setting.device.type == "cpu")
        _check(args, setting.axes, setting.device)
        super().__init__(model, args, *others, **options)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        accelerator: Any = self.accelerator
        accelerator.__class__, accelerator.mesh_axes = _Accelerator, self.mesh_axes
        objects = self.args.eval_use_gather_object  # it was bound to the stock class's method
        self.gather_function = functools.partial(accelerator.gather_for_metrics, use_gather_object=objects)
        accelerator.dataloader_config.dispatch_batches = False  # it would spread batches to all processes
        accumulation = self.args.accelerator_config.gradient_accumulation_kwargs or {}  # type: ignore[union-attr]
        accelerator.syncs_each_batch = accumulation.get("sync_each_batch", True)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.mesh_axes.peers.size

    def floating_point_ops(self, inputs: Any) -> int:
        return super().floating_point_ops(inputs) // self.mesh_axes.peers.size

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        return self.accelerator.autocast()

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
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
        folder, model = Path(output_dir or self.args.output_dir or ""), self.model
        export(folder, model)
        if _internal_call and self.args.save_only_model:
            save(folder / STATE, self._changed_part())
        if self.args.should_save:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, folder / transformers.trainer.TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *others: Any, **options: Any) -> Any:
        if isinstance(dataset, IterableDataset) and self.mesh_axes.data and not options.get("is_training"):
            dataset = streams.CountedStream(dataset, batch_size * self.mesh_axes.data.size)
        elif isinstance(dataset, IterableDataset) and self.mesh_axes.data and hasattr(dataset, "n_shards"):
            dataset = streams.UnshardedStream(dataset)
        return super()._get_dataloader(dataset, description, batch_size, *others, **options)

    def _changed_part(self) -> nn.Module:
        self._changed.update(parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self._changed.update(each for group in getattr(self.optimizer, "param_groups", ()) for each in group["params"])
        return resuming.part_of(self.model, self._changed)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer, scheduler = self._stepping
        save(Path(output_dir, STATE), self._changed_part(), optimizer, scheduler.state_dict())

    def _load_from_checkpoint(self, resume_from_checkpoint: str | os.PathLike[str], model: Any = None) -> None:
        self._stored = resuming.stored_parameters(Path(resume_from_checkpoint), self.model)
        self._schedule = resuming.load_model(Path(resume_from_checkpoint), self.model, self._stored)
        self._changed |= self._stored

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and self._schedule is not None:
            optimizer, scheduler = self._stepping
            if not all(self._stored.issuperset(group["params"]) for group in optimizer.param_groups):
                raise ValueError(
                    f"This run trains parameters that the one in {checkpoint} did not, so its optimizer cannot be "
                    "resumed. Load the checkpoint's weights, and train without resume_from_checkpoint."
                )
            load(Path(checkpoint, STATE), resuming.part_of(self.model, self._stored), optimizer)
            scheduler.load_state_dict(self._schedule)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint or "")

    @property
    def _stepping(self) -> tuple[Any, Any]:
        return getattr(self.optimizer, "optimizer", self.optimizer), self.lr_scheduler


def _check(args: Any, axes: Axes, device: torch.device) -> None:
    for name in ("fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size", "use_liger_kernel"):
        if getattr(args, name, None):
            raise ValueError(f"{name} cannot be used with a parallelized model. Leave it out of the arguments.")
    if axes.peers and getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        raise ValueError("train_sampling_strategy='batch_rebalance' would give tp peers different batches.")
    if (args.world_size, args.device.type) != (axes.size, device.type) or args.n_gpu > 1:
        raise ValueError(
            f"The arguments are for {args.world_size} processes on {args.device.type}, but the mesh has {axes.size} "
            f"on {device.type}. Start one process per device with torchrun, make the mesh of all of them, and on the "
            "CPU pass use_cpu=True."
        )


class _Accelerator(accelerate.Accelerator):
    """One whose processes are the data ranks. The stock Trainer then distributes batches and counts tokens rightly."""

    mesh_axes: Axes
    syncs_each_batch: bool
    #: While a stream's padded batch is evaluated: how many rows of the global batch are real.
    real_rows: int | None = None

    @property
    def num_processes(self) -> int:
        return self.mesh_axes.data.size

    @property
    def process_index(self) -> int:
        return self.mesh_axes.data.rank

    def prepare_model(self, model: nn.Module, *others: Any, **options: Any) -> nn.Module:
        return model

    def prepare_data_loader(self, loader: Any, *others: Any, **options: Any) -> Any:
        if isinstance(seed := loader.worker_init_fn, functools.partial) and "rank" in seed.keywords:
            loader.worker_init_fn = functools.partial(seed, rank=self.process_index)
        if not isinstance(loader.dataset, streams.CountedStream):
            return super().prepare_data_loader(loader, *others, **options)
        loader.collate_fn = streams.CollateCounted(loader.collate_fn)
        return streams.CountedLoader(super().prepare_data_loader(loader, *others, **options), self)

    def no_sync(self, model: nn.Module) -> Any:
        return contextlib.nullcontext() if self.syncs_each_batch else api.no_sync(model)

    def gather(self, tensors: Any) -> Any:
        def joined(tensor: Tensor) -> Tensor:
            for axis in self.mesh_axes.data:
                tensor = collectives.all_gather(torch.atleast_1d(tensor), axis).flatten(0, 1)
            return torch.atleast_1d(tensor)

        return recursively_apply(joined, tensors, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        state = self.gradient_state
        rows = self.real_rows or (state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        if use_gather_object:
            parts = collectives.gather_objects(input_data, self.mesh_axes.data)
            return [item for part in parts for item in part][:rows]
        joined = super().gather_for_metrics(input_data)
        return recursively_apply(lambda tensor: tensor[:rows], joined) if self.real_rows else joined
