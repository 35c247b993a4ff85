"""Making a script's models lazy and its training loop ours, and refusing a loop that cannot be.

A library is patched when the script imports it, so variables that the script sets before that still count.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import wrapt
from torch import nn
from torch.distributed import fsdp
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from tpcompile.checkpoint import lazy_models
from tpcompile.compat.libraries import replaced
from tpcompile.distributed import context
from tpcompile.distributed.job import ranks_of_node
from tpcompile.launcher.choosing import Launch
from tpcompile.tensors import ShardedTensor

_LOOPS = "transformers' or TRL's trainers, accelerate's Accelerator, or Lightning's Trainer or Fabric"


class RefusedError(RuntimeError):
    """The script does something that the launcher cannot take over."""


@contextlib.contextmanager
def taken_over(launch: Launch) -> Iterator[None]:
    libraries: dict[str, Callable[[Launch, Any], Any]] = {
        "transformers.modeling_utils": lambda launch, _: lazy_models.loading(launch.note_model),
        "transformers.trainer": _trainers,
        "accelerate.accelerator": _accelerators,
        "lightning.pytorch.trainer.trainer": lambda launch, module: _lightning(launch, module.Trainer),
        "lightning.fabric.fabric": lambda launch, module: _lightning(launch, module.Fabric),
        "pytorch_lightning.trainer.trainer": lambda _, module: replaced(module.Trainer, __init__=_old_lightning),
        "accelerate.commands.launch": lambda _, module: replaced(module, launch_command=_second_launcher),
        "torch.distributed.run": lambda _, module: replaced(module, run=_second_launcher),
    }
    with contextlib.ExitStack() as stack:

        def patch(make: Callable[[Launch, Any], Any], module: Any) -> None:
            stack.enter_context(make(launch, module))

        stack.enter_context(_no_loop_of_its_own(launch))
        for name, make in libraries.items():
            wrapt.register_post_import_hook(functools.partial(patch, make), name)
        yield


def _trainers(launch: Launch, module: Any) -> Any:
    """Have any subclass of `Trainer` make an instance of its adapted class. Python then calls that one's `__init__`."""

    @functools.cache
    def adapted(cls: type) -> type:
        from tpcompile.integrations import trainer

        if trainer.is_ours(cls):
            return cls

        class Launched(trainer.adapted(cls, launch)):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                for each in (*args, *kwargs.values()):
                    launch.note_model(each)
                    if isinstance(each, module.TrainingArguments):
                        launch.note_arguments(each)
                super().__init__(*args, **kwargs)
                launch.tell_batch(self.args.per_device_train_batch_size, self.args.gradient_accumulation_steps)

        return functools.update_wrapper(Launched, cls, ("__name__", "__qualname__"), ())  # type: ignore[return-value]

    @functools.wraps(module.Trainer.__init__)
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        launch.has_loop = True
        return object.__new__(adapted(cls))

    return replaced(module.Trainer, __new__=staticmethod(new))


def _accelerators(launch: Launch, module: Any) -> Any:
    stock = module.Accelerator.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        from tpcompile.integrations.accelerator import Accelerator

        stock(self, *args, **kwargs)
        if isinstance(self, Accelerator):
            return

        class Launched(*[type(self)] * (type(self) is not module.Accelerator), Accelerator):  # type: ignore[misc]
            # These need no mesh yet, whose making is a collective.
            num_processes = property(lambda _: dist.get_world_size() // launch.choice.peers)
            process_index = property(lambda _: launch.choice.data_rank)

            def prepare(self, *objects: Any, **options: Any) -> Any:
                loader: Any = next((each for each in objects if isinstance(each, torch.utils.data.DataLoader)), None)
                is_first = loader is not None and not self._dataloaders
                rows = is_first and (loader.batch_size or getattr(loader.batch_sampler, "batch_size", None))
                launch.rows = rows or launch.rows
                for each in objects:
                    launch.note_model(each)
                prepared = super().prepare(*objects, **options)
                if is_first:
                    shares = self.num_processes if self.split_batches else 1
                    launch.tell_batch(rows // shares if rows else None, self.gradient_accumulation_steps)
                return prepared

        self.__class__, launch.has_loop = Launched, True
        launch.note_precision(self.mixed_precision)
        self.take_over(launch, defers_gradients=False)

    return replaced(module.Accelerator, __init__=init)


def _lightning(launch: Launch, cls: Any) -> Any:
    stock = cls.__init__

    @functools.wraps(stock)
    def init(self: Any, **kwargs: Any) -> None:
        from lightning.fabric.strategies import DDPStrategy as FabricDDP
        from lightning.pytorch.strategies import DDPStrategy

        from tpcompile.integrations.strategy import Strategy

        launch.has_loop, given = True, kwargs.get("strategy", "auto")
        if not isinstance(given, Strategy):
            is_plain = isinstance(given, str) and given.startswith(("auto", "ddp"))
            if not is_plain and type(given) not in (DDPStrategy, FabricDDP):
                raise RefusedError(f"tpcompile run cannot take over Lightning's strategy {given!r}. Leave it out.")
            launch.note_precision(kwargs.get("precision"))
            kwargs["strategy"] = strategy = Strategy(**launch.options)
            strategy.mesh = launch.mesh
            kwargs["accelerator"], kwargs["devices"] = launch.mesh.device_type, ranks_of_node()
            kwargs["num_nodes"] = dist.get_world_size() // ranks_of_node()
            launch.tell_batch(None, kwargs.get("accumulate_grad_batches", 1))
        stock(self, **kwargs)

    return replaced(cls, __init__=init)


@contextlib.contextmanager
def _no_loop_of_its_own(launch: Launch) -> Iterator[None]:
    """Refuse a script that trains by itself: its ranks would each train a whole model, on the same batches."""
    stock = Optimizer.__init__

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RefusedError(
            f"This script trains in a loop of its own, and tpcompile run takes over only {_LOOPS}. Use one of those, "
            "or call tpcompile.parallelize and tpcompile.sampler in the script. If it only tries its model before it "
            "makes a trainer, do that under torch.no_grad()."
        )

    def before_reading_whole() -> None:
        if launch.has_optimizer and not launch.has_loop and torch.is_grad_enabled():
            refuse()

    def before_step(optimizer: Optimizer, *others: Any) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if not launch.has_loop and not any(isinstance(each, ShardedTensor) for each in parameters):
            refuse()

    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        launch.has_optimizer = True
        stock(*args, **kwargs)

    with (
        context.changed("before_reading_whole", before_reading_whole),
        register_optimizer_step_pre_hook(before_step),
        replaced(Optimizer, __init__=init),
        replaced(nn.parallel.DistributedDataParallel, __init__=refuse),
        replaced(fsdp.FullyShardedDataParallel, __init__=refuse),
        replaced(fsdp, fully_shard=refuse),
        replaced(dist, init_process_group=lambda *args, **kwargs: None),  # the launcher has
    ):
        yield


def _old_lightning(*args: Any, **kwargs: Any) -> NoReturn:
    raise RefusedError(
        "tpcompile run needs the package lightning. Import lightning.pytorch, and not pytorch_lightning."
    )


def _second_launcher(*args: Any, **kwargs: Any) -> NoReturn:
    raise RefusedError("This program starts ranks of its own. Give tpcompile run the script that it would start.")
