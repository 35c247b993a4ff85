"""accelerate's `Accelerator`, with the data ranks for its processes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import accelerate
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DistributedSampler

from tpcompile import api
from tpcompile.checkpoint.export import export_for
from tpcompile.checkpoint.loading import load
from tpcompile.checkpoint.saving import save
from tpcompile.compat.dispatch import tree_leaves
from tpcompile.compat.libraries import replaced
from tpcompile.distributed import Axes, context, rng
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.mesh import axes_of
from tpcompile.inspection import stats
from tpcompile.integrations import data_ranks, models, streams
from tpcompile.integrations.installed import schedules
from tpcompile.integrations.resuming import STATE
from tpcompile.runtime.setup.planning import plan_among
from tpcompile.tensors import ShardedTensor
from tpcompile.tensors.deferred import DeferredTensor

#: The hooks that give each model its mixed precision.
_hooks: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()


class Accelerator(accelerate.Accelerator):
    """One whose `prepare` parallelizes models over `mesh`. Its processes are the data ranks, so tp peers count once.

    It takes the keywords of accelerate's own, and the options of `parallelize`.
    """

    #: While a stream's padded batch is evaluated: how many rows of the global batch are real.
    real_rows: int | None = None
    flag_tensor: Tensor | None

    def __init__(self, mesh: DeviceMesh, **keywords: Any) -> None:
        options = {name: keywords.pop(name) for name in models.OPTIONS if name in keywords}
        self.target = models.Target(mesh, options)
        super().__init__(**{"cpu": mesh.device_type == "cpu"} | keywords)
        self.take_over(self.target, defers_gradients=False)
        if self.state.num_processes != self.mesh_axes.size:
            raise ValueError(
                f"accelerate has {self.state.num_processes} processes, but the mesh {self.mesh_axes.size}."
            )

    def take_over(self, target: models.Target, defers_gradients: bool) -> None:
        """Finish one that accelerate's `__init__` has made."""
        others = ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")
        if used := [name for name in others if getattr(self.state, name, None)] + ["fp8"] * self.fp8_enabled:
            raise ValueError(
                f"{used[0]} cannot be used with a parallelized model. Leave it out of accelerate's config."
            )
        self.target, self.defers_gradients = target, defers_gradients
        self.dataloader_config.dispatch_batches = False  # it would spread batches to all processes
        schedules.correct()

    @functools.cached_property
    def mesh_axes(self) -> Axes:
        return axes_of(self.target.mesh)

    @property
    def num_processes(self) -> int:
        return self.mesh_axes.data.size

    @property
    def process_index(self) -> int:
        return self.mesh_axes.data.rank

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        if next(model.parameters(), None) is None:  # a loss
            return model.to(self.device)
        options = models.for_others(self.target.options) if evaluation_mode else self.target.options
        is_ready = evaluation_mode and plan_among(model.parameters()) is not None  # it may have options of its own
        models.ensure_parallelized(model, self.target.mesh, {} if is_ready else options)
        for hook in _hooks.pop(model, ()):
            hook.remove()
        if self.native_amp:
            _hooks[model] = _in_mixed_precision(model, self.autocast)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_data_loader(self, loader: Any, *others: Any, **options: Any) -> Any:
        if isinstance(loader.sampler, DistributedSampler) and self.mesh_axes.data:
            raise ValueError(
                "prepare deals a loader's batches to the data ranks. Give it none with a distributed sampler."
            )
        data_ranks.seed_workers(loader, self.mesh_axes)
        if self.mesh_axes.data and hasattr(loader.dataset, "n_shards"):
            loader = copy.copy(loader)
            vars(loader)["dataset"] = streams.UnshardedStream(loader.dataset)
        if is_counted := isinstance(loader.dataset, streams.CountedStream):
            loader.collate_fn = streams.CollateCounted(loader.collate_fn)
        prepared = super().prepare_data_loader(loader, *others, **options)
        if prepared is not loader:
            prepared.begin = functools.partial(_begin_epoch, prepared.begin, self.target.mesh)
            schedules.watch_loader(prepared, self._schedulers)
        return streams.CountedLoader(prepared, self) if is_counted else prepared

    def no_sync(self, model: nn.Module) -> Any:
        """Average each micro-batch, unless `defers_gradients` is set: deferred gradients are not sharded over dp."""
        return api.no_sync(model) if self.defers_gradients else contextlib.nullcontext()

    def gather(self, tensors: Any) -> Any:
        return recursively_apply(data_ranks.joined, tensors, self.mesh_axes, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        state = self.gradient_state
        rows = self.real_rows or (state.remainder if state.end_of_dataloader and state.remainder > 0 else None)
        if use_gather_object or (
            isinstance(input_data, list) and not all(map(torch.is_tensor, tree_leaves(input_data)))
        ):
            return data_ranks.joined_lists(input_data, self.mesh_axes)[:rows]
        return recursively_apply(lambda tensor: tensor[:rows], self.gather(input_data))

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            every = data_ranks.stacked(own.detach(), self.mesh_axes)
            total = every.amax(0) if reduction == "max" else every.sum(0)
            return total / len(every) if reduction == "mean" else total

        return recursively_apply(reduced, tensor, error_on_other_type=True)

    def check_trigger(self) -> bool:
        """Ask the peers too, since one process alone may have set it."""
        is_set, self.flag_tensor = self.flag_tensor is not None and bool(self.flag_tensor), None
        return Hosts(self.mesh_axes).any(is_set)

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with replaced(
                accelerate.PartialState(), num_processes=self.num_processes, process_index=self.process_index
            ):
                own = stack.enter_context(super().split_between_processes(inputs, apply_padding))
            yield own

    def log(self, values: dict[str, Any], *others: Any, **options: Any) -> None:
        """Add the first model's `stats` wherever a loss is logged."""
        has_loss = self._models and any("loss" in str(name) for name in values)
        super().log(values | (stats.for_log(self._models[0]) if has_loss else {}), *others, **options)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return api.full_state_dict(model)

    def save_model(self, model: nn.Module, save_directory: Any, *others: Any, **options: Any) -> None:
        export_for("save_model", save_directory, model)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        def save_sharded(folder: Path, model: nn.Module, stepping: list[Any]) -> dict[int, Any]:
            states = dict(enumerate(each.state_dict() for each in self._custom_objects))
            sharded = {at: state for at, state in states.items() if ShardedTensor in map(type, tree_leaves(state))}
            save(folder, model, stepping, sharded)
            return sharded

        with self._sharded_state_by(save_sharded, self.register_save_state_pre_hook):
            return super().save_state(*args, **kwargs)

    def load_state(self, input_dir: Any = None, load_kwargs: dict[str, Any] | None = None, **options: Any) -> Any:
        def load_sharded(folder: Path, model: nn.Module, stepping: list[Any]) -> dict[int, Any]:
            sharded = load(folder, model, stepping, weights_only=(load_kwargs or {}).get("weights_only", True)) or {}
            if max(sharded, default=-1) >= len(self._custom_objects):
                raise RuntimeError(f"{folder} holds the state of more objects than are registered for checkpointing.")
            for at, state in sharded.items():
                self._custom_objects[at].load_state_dict(state)
            return sharded

        with self._sharded_state_by(load_sharded, self.register_load_state_pre_hook):
            return super().load_state(input_dir, load_kwargs, **options)

    @contextlib.contextmanager
    def _sharded_state_by(self, function: Callable[..., Any], register: Callable[..., Any]) -> Iterator[None]:
        """Keep all sharded state from accelerate, and have a hook save or load it in a folder within its own.

        `function` returns the numbers of the registered objects that it has dealt with, such as a moving average.
        """
        if self._save_model_state_pre_hook or self._load_model_state_pre_hook:
            message = f"Hooks on save_state and load_state are given no models. The sharded ones are in {STATE}/."
            context.warn_user(message, UserWarning)
        model = self._models[0] if len(self._models) == 1 else nn.ModuleList(self._models)
        stepping = [each.optimizer for each in self._optimizers]
        left = list(self._custom_objects)

        def hook(*given: Any) -> None:
            done = function(Path(given[-1], STATE), model, stepping)
            left[:] = [each for at, each in enumerate(left) if at not in done]

        with register(hook), replaced(self, _models=[], _optimizers=[], _custom_objects=left):
            yield


def _begin_epoch(begin: Callable[[], None], mesh: DeviceMesh) -> None:
    """tp peers must shuffle and augment alike, however they were seeded."""
    rng.share_host(axes_of(mesh).peers)
    begin()


def _in_mixed_precision(model: nn.Module, autocast: Callable[[], Any]) -> list[Any]:
    """Run the model under autocast, and widen its results, as accelerate does. Deferred logits stay deferred."""
    calls: list[contextlib.ExitStack] = []

    def is_narrow(value: Any) -> bool:
        is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return is_half and not isinstance(value, DeferredTensor)

    def before(*call: Any) -> None:
        calls.append(contextlib.ExitStack())
        calls[-1].enter_context(autocast())

    def after(module: nn.Module, args: Any, results: Any) -> Any:
        calls.pop().close()
        return recursively_apply(lambda tensor: tensor.float(), results, test_type=is_narrow)

    return [model.register_forward_pre_hook(before, prepend=True), model.register_forward_hook(after, always_call=True)]
