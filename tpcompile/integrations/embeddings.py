"""sentence-transformers' trainers: their negatives across devices, their evaluators, and their folders."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tpcompile.checkpoint.gathering import dense_on_first
from tpcompile.compat.libraries import replaced
from tpcompile.compat.modules import swapped
from tpcompile.distributed import Axes
from tpcompile.distributed.agreement import together
from tpcompile.integrations import data_ranks
from tpcompile.runtime.call.skipping import skip_padding
from tpcompile.tensors import ShardedTensor

_TRAINER = "sentence_transformers.base.trainer"
_POOLED_LOSSES = "sentence_transformers.sentence_transformer.losses"


def is_trainer(cls: type) -> bool:
    return any(each.__module__ == _TRAINER for each in cls.__mro__)


@contextlib.contextmanager
def over_data_ranks(trainer: Any, axes: Axes) -> Iterator[None]:
    """Have losses gather over the data ranks, and every rank run the evaluators, which would deal out their texts."""
    if not is_trainer(type(trainer)):
        yield
        return
    losses = nn.ModuleList(_losses(trainer))
    if plain := [name for name, p in losses.named_parameters() if p.requires_grad and type(p) is not ShardedTensor]:
        raise ValueError(
            f"The loss has a weight of its own, {plain[0].partition('.')[2]}, which ranks would not keep in step. "
            "Freeze it with requires_grad_(False), or make it a module of the model."
        )
    library, loop = map(importlib.import_module, ("sentence_transformers.util.distributed", _TRAINER))

    def all_gather(tensor: Tensor, with_grad: bool = False) -> Tensor:
        return data_ranks.stacked(tensor, axes).flatten(0, 1)

    ranks = {"get_rank": lambda: axes.data.rank, "get_world_size": lambda: axes.data.size}
    with (
        replaced(library, all_gather=all_gather, dist=SimpleNamespace(**vars(torch.distributed) | ranks)),
        replaced(loop, distributed_evaluation=lambda *args, **kwargs: contextlib.nullcontext(True)),
    ):
        yield


def _skipping_padding(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """The model returns each token's vector too. The library's losses for pooled vectors read none at padded places."""
    modules = (type(each).__module__ for each in _losses(trainer))
    return skip_padding() if all(each.startswith(_POOLED_LOSSES) for each in modules) else contextlib.nullcontext()


def _losses(trainer: Any) -> list[nn.Module]:
    return list(trainer.loss.values()) if isinstance(trainer.loss, dict) else [trainer.loss]


class Overrides:
    """It stands before the trainer's own methods, which write and read a dense model."""

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Cached losses call the model again in backward, so it is not enough to stand around `compute_loss`."""
        with _skipping_padding(self):
            return super().training_step(*args, **kwargs)  # type: ignore[misc]

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _skipping_padding(self):
            return super().prediction_step(*args, **kwargs)  # type: ignore[misc]

    def _export(self: Any, folder: Path) -> None:
        """Write the library's own folder, for which the first rank holds the whole model on the host."""
        self._changed.update(self.model.parameters())  # `load_weights` could not read them from there
        axes = self.mesh_axes.storage
        named = self.model.named_parameters()
        dense: dict[str, Tensor] = {name: nn.Parameter(dense_on_first(each, axes), False) for name, each in named}
        write = functools.partial(self.model.save, str(folder), create_model_card=False)  # a card would call the model
        with swapped(self.model, dense):
            together(axes, "Exporting", lambda: write() if axes.rank == 0 else None)

    def _load_from_checkpoint(self: Any, checkpoint: Any, model: Any = None) -> None:
        self._resume_weights(Path(checkpoint))
