"""Lightning's strategies. They are its DDP ones, for their launchers, with the data ranks for the processes."""

import contextlib
import functools
import os
from collections.abc import Sized
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning.fabric.strategies as fabric
import lightning.pytorch.strategies as pytorch
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from tpcompile import api
from tpcompile.checkpoint.loading import Checkpoint, opened
from tpcompile.checkpoint.saving import save
from tpcompile.compat.distributed import starting_groups
from tpcompile.distributed import Axes, collectives, rng
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.job import BACKENDS
from tpcompile.distributed.mesh import axes_of, init_mesh
from tpcompile.inspection import stats
from tpcompile.integrations import data_ranks, models
from tpcompile.tensors import ShardedTensor, hosted


class _OnMesh:
    """What the Trainer's strategy and Fabric's have in common."""

    #: It exists once Lightning has started the processes.
    mesh: DeviceMesh

    def __init__(
        self,
        dp: int | None = None,
        tp: int | None = None,
        *,
        cp: int = 1,
        dp_replicate: int = 1,
        pp: int = 1,
        timeout: timedelta | None = None,
        **options: Any,
    ) -> None:
        models.require_known(options, "Strategy")
        super().__init__(**{"timeout": timeout} if timeout else {})
        self.sizes = {"dp": dp, "tp": tp, "cp": cp, "dp_replicate": dp_replicate, "pp": pp, "timeout": timeout}
        self.options = options

    @property
    def axes(self) -> Axes:
        return axes_of(self.mesh)

    def _get_process_group_backend(self: Any) -> str:
        return BACKENDS[self.root_device.type]

    def setup_environment(self: Any) -> None:
        with starting_groups():
            super().setup_environment()  # type: ignore[misc]
        if not hasattr(self, "mesh"):
            self.mesh = init_mesh(**self.sizes)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.axes.data.size, "rank": self.axes.data.rank}

    def _parallelize(self: Any, module: nn.Module) -> None:
        models.ensure_parallelized(module, self.mesh, self.options)
        for metric in module.modules():  # torchmetrics would count each tp peer
            if getattr(metric, "dist_sync_fn", False) is None:
                metric.dist_sync_fn = functools.partial(_states_of_metric, self.axes)  # type: ignore[assignment]

    def process_dataloader(self: Any, dataloader: Any) -> Any:
        axes, sampler = self.axes, getattr(dataloader, "sampler", None)
        data_ranks.seed_workers(dataloader, axes)
        rng.share_host(axes.peers)
        if isinstance(sampler, DistributedSampler) and axes.peers and sampler.num_replicas == axes.size:
            raise ValueError("This sampler gives peers different batches. Leave it out, and Lightning adds its own.")
        count = len(dataloader) if isinstance(sampler, Sized) else None
        if len(counts := list(Hosts(axes).distinct(count).values())) > 1:
            raise ValueError(
                f"The ranks' loaders have {counts} batches, but all must call the model equally often. Make the rows "
                f"a multiple of {axes.data.size} batches."
            )
        return dataloader

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not _is_world(group):
            return super().all_gather(tensor, group, sync_grads)  # type: ignore[misc]
        return data_ranks.stacked(tensor if sync_grads else tensor.detach(), self.axes)

    def _reduced(self, stock: Any, tensor: Any, group: Any, reduce_op: Any) -> Any:
        if not _is_world(group):
            return stock(tensor, group, reduce_op)
        if isinstance(tensor, Tensor) and self.axes.data and str(reduce_op).lower() in ("mean", "avg"):
            total = self._reduced(stock, tensor, group, "sum")  # gloo takes no mean of integers
            return total.copy_(total / self.axes.data.size)
        for each in map(collectives.process_group, self.axes.data):
            tensor = stock(tensor, each, reduce_op)
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = Hosts(self.axes).distinct(bool(decision)).values()
        return min(votes) if all else max(votes)


def _is_world(group: Any) -> bool:
    return group is None or group is torch.distributed.group.WORLD


def _states_of_metric(axes: Axes, state: Tensor, group: Any = None) -> list[Tensor]:
    return [each.to(state.device) for each in Hosts(axes.data).gather(state.cpu())]


@fabric.Strategy.register
class Strategy(_OnMesh, pytorch.DDPStrategy):
    """Parallelizes the `LightningModule`, or the modules given to `fabric.setup`.

    It takes the sizes of `init_mesh` and the options of `parallelize`. A checkpoint is a folder of `tpcompile.save`.
    """

    _precision = None
    _logged_step = 0

    @property
    def precision(self) -> None:
        """Only Fabric has this, and sets it as it connects. The strategy then turns into Fabric's kind."""

    @precision.setter
    def precision(self: Any, precision: Any) -> None:
        fabrics, accelerator = _FabricStrategy(**self.sizes, **self.options), self.accelerator
        mesh = {"mesh": self.mesh} if hasattr(self, "mesh") else {}
        self.__class__, self.__dict__ = _FabricStrategy, vars(fabrics) | mesh
        self.accelerator, self.precision = accelerator, precision

    def setup(self: Any, trainer: Any) -> None:
        if self._layer_sync is not None:
            raise ValueError("sync_batchnorm cannot be used with a parallelized model. Leave it out.")
        pytorch.Strategy.setup(self, trainer)

    def model_to_device(self: Any) -> None:
        self._parallelize(self.model)
        self.model.to(self.root_device)  # so that the module knows its device

    def on_train_batch_start(self: Any, batch: Any, batch_idx: int) -> None:
        """Log the `stats` of the steps so far, as often as Lightning logs."""
        module = self.lightning_module
        step, every = module.trainer.global_step, module.trainer.log_every_n_steps
        if every and step % every == 0 and step != self._logged_step:
            numbers, self._logged_step = stats.for_log(module), step
            for logger in module.loggers:
                logger.log_metrics(numbers, step - 1)

    def _setup_model(self, model: nn.Module) -> Any:
        return model

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(super().reduce, tensor, group, reduce_op)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def save_checkpoint(self: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        stepping = self.optimizers if "optimizer_states" in checkpoint else None
        added = _not_among(checkpoint.get("state_dict", {}), self.lightning_module.state_dict())
        rest: dict[str, Any] = checkpoint | {"state_dict": added} | ({"optimizer_states": []} if stepping else {})
        save(self.broadcast(filepath), self.lightning_module, stepping, rest)

    def load_checkpoint(self: Any, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not os.path.isdir(path := self.broadcast(checkpoint_path)):  # a dense model's file
            return super().load_checkpoint(path, weights_only)
        module = self.lightning_module
        rest = _load(
            path, module, self.optimizers if module.trainer.state.fn == TrainerFn.FITTING else None, weights_only
        )
        return rest | {"state_dict": module.state_dict() | rest["state_dict"]}

    def teardown(self: Any) -> None:
        """Leave the shards on their device."""
        for each in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            each.teardown()


class _FabricStrategy(_OnMesh, fabric.DDPStrategy):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._backward_sync_control: Any = SimpleNamespace(no_backward_sync=_no_sync)

    def module_to_device(self, module: nn.Module) -> None:
        """Leave that to `parallelize`, which moves one weight at a time."""

    def setup_module(self, module: nn.Module) -> Any:
        self._parallelize(module)
        return module

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._reduced(super().all_reduce, tensor, group, reduce_op)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if filter:
            raise ValueError("A sharded checkpoint takes no filter. To write only adapters, use tpcompile.export.")
        modules, stepping, rest = _sorted_out(state)
        rest = {key: each.state_dict() if hasattr(each, "state_dict") else each for key, each in rest.items()}
        save(self.broadcast(path), modules, stepping, rest)

    def load_checkpoint(self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None) -> Any:
        if not os.path.isdir(path := self.broadcast(path)):  # a dense model's file
            return super().load_checkpoint(path, state, strict, weights_only)
        if not isinstance(state, dict):
            raise ValueError(f"{path} is sharded. Load it with fabric.load(path, state), with the model in the state.")
        modules, stepping, wanted = _sorted_out(state)
        rest = _load(path, modules, stepping, weights_only)
        for key in [key for key in wanted if strict or key in rest]:
            if hasattr(state[key], "load_state_dict"):
                state[key].load_state_dict(rest.pop(key))
            else:
                state[key] = rest.pop(key)
        return rest


def _load(path: Any, model: nn.Module, stepping: Any, weights_only: bool | None) -> dict[str, Any]:
    """Do as `tpcompile.load`. As under DDP, every rank also gets the entries that rank 0 alone has saved."""
    checkpoint = Checkpoint(opened(Path(path), model, weights_only is not False), model, stepping)
    rest = checkpoint.extra(of_first=True) | checkpoint.extra()
    checkpoint.restore()
    return rest


def _no_sync(module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
    return api.no_sync(module) if enabled else contextlib.nullcontext()


def _sorted_out(state: dict[str, Any]) -> tuple[nn.Module, list[Optimizer], dict[str, Any]]:
    """Return a state's modules as one, its optimizers in the order of their keys, and the rest."""
    modules = nn.ModuleDict({key: each for key, each in state.items() if isinstance(each, nn.Module)})
    stepping = [state[key] for key in sorted(state) if isinstance(state[key], Optimizer)]
    return modules, stepping, {key: each for key, each in state.items() if not isinstance(each, nn.Module | Optimizer)}


def _not_among(state: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that a hook has added to the module's state or replaced, such as averaged weights."""

    def place(value: Any) -> Any:
        stored = hosted.memory_of(value.piece) if isinstance(value, ShardedTensor) else value
        return StorageWeakRef(stored.untyped_storage()).cdata if torch.is_tensor(stored) else object()

    return {key: value for key, value in state.items() if place(value) != place(own.get(key))}
