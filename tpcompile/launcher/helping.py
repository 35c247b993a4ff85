"""Scripts save on their main process alone. The other ranks send it their shards while they wait for it."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn

from tpcompile.checkpoint.export import export
from tpcompile.compat.libraries import replaced
from tpcompile.distributed import context
from tpcompile.distributed.collectives import CollectiveError
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.mesh import axes_of
from tpcompile.launcher.choosing import Launch
from tpcompile.runtime.call.model import runtime_of, runtimes

#: At its end a rank waits for the main process, which may be uploading a model.
_FOR_GOOD = timedelta(days=7)


@contextlib.contextmanager
def helping_to_export(launch: Launch) -> Iterator[None]:
    """Have each barrier, and the script's end, first ask whether another rank wants to export."""
    barrier, destroy = dist.barrier, dist.destroy_process_group

    def meet(own: Any, patience: timedelta | None = None) -> None:
        """`own` is the model's name and the folder, if this rank is about to export."""
        while launch.has_mesh and dist.is_initialized():
            hosts = Hosts(axes_of(launch.mesh).storage, "exports", patience=patience)
            wanted = list(filter(None, hosts.distinct(own, "saves" if own else "waits for the others").values()))
            if len({name for name, _ in wanted}) > 1:
                raise ValueError("Ranks are saving different models at once. Save them one after the other.")
            if own or not wanted:
                return
            export(wanted[0][1], _named(wanted[0][0]))

    def leave() -> None:
        with contextlib.suppress(CollectiveError):  # a rank that is gone has said why
            meet(None, _FOR_GOOD)

    def after(first: Callable[[], None], stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(group: Any = None, *args: Any, **kwargs: Any) -> Any:
            if group in (None, dist.group.WORLD):
                first()
            return stock(group, *args, **kwargs)

        return call

    with (
        context.changed("invite_to_export", lambda model, folder: meet((_name_of(model), folder))),
        replaced(dist, barrier=after(lambda: meet(None), barrier), destroy_process_group=after(leave, destroy)),
    ):
        yield
        leave()


def _name_of(module: nn.Module) -> tuple[str, str]:
    """Return what all ranks know a module by: the key of a weight of its model, and its path there."""
    runtime = runtime_of(module)
    assert runtime is not None
    paths = (path for path, each in runtime.model.named_modules() if each is module)
    return _key_of(runtime.model), next(paths, "a module around the parallelized one")


def _named(name: tuple[str, str]) -> nn.Module:
    return next(each.model for each in runtimes if _key_of(each.model) == name[0]).get_submodule(name[1])


def _key_of(model: nn.Module) -> str:
    return next((each.shard.key for each in model.parameters() if hasattr(each, "shard")), "")
