"""What TRL's trainers need to take the step of one process, and the refusal of those that are not known to."""

from typing import Any

import torch

from tpcompile.compat import trl_head
from tpcompile.compat.libraries import replaced
from tpcompile.integrations.engines import WithEngine
from tpcompile.runtime.call.calls import call_any_models
from tpcompile.runtime.call.model import runtime_of
from tpcompile.tensors import ShardedTensor


class _SumOverAllTokens:
    """The loss is a rank's sum over all ranks' count, so the mean of the gradients would be too small."""

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if num_items_in_batch is not None and self.args.average_tokens_across_devices:
            num_items_in_batch = num_items_in_batch / self.mesh_axes.data.size
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]


class _PairsWithinBatches:
    """KTO pairs each prompt with another completion of its batch, which must be the global one."""

    def _prepare_dataset(self: Any, dataset: Any, processor: Any, args: Any, *others: Any, **options: Any) -> Any:
        with replaced(args, per_device_train_batch_size=args.per_device_train_batch_size * self.mesh_axes.data.size):
            return super()._prepare_dataset(dataset, processor, args, *others, **options)  # type: ignore[misc]


class _GroupsOverRanks:
    """A rank's part of a group of completions has a loss that means nothing by itself.

    accelerate would drop some ranks' losses of the last batch, since it counts the dataset's rows without repeats.
    """

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *others = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        return self.accelerator.reduce(loss, "mean"), *others


class _TeachersByRow:
    """Each data rank calls the teachers that its own rows name."""

    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        def gathered(weight: Any) -> Any:
            """TRL reads a head tile by tile, and each read of a sharded one would gather all of it."""
            if not isinstance(weight, ShardedTensor):
                return weight
            return weight.clone() if weight.requires_grad and torch.is_grad_enabled() else weight.full_tensor()

        runtime, loss_of = runtime_of(self.model), super().compute_loss  # type: ignore[misc]
        assert runtime is not None
        with trl_head.divergence_of(gathered):
            return call_any_models(runtime, lambda: loss_of(*args, **kwargs))


#: The trainers that are tested against one process, each with what stands before its methods.
_KNOWN: dict[str, tuple[type, ...]] = {
    "CPOTrainer": (),
    "DistillationTrainer": (_TeachersByRow,),
    "DPOTrainer": (),
    "GKDTrainer": (_SumOverAllTokens,),
    "GMPOTrainer": (_GroupsOverRanks,),
    "GRPOTrainer": (WithEngine, _GroupsOverRanks),
    "KTOTrainer": (_PairsWithinBatches,),
    "ORPOTrainer": (),
    "RewardTrainer": (),
    "RLOOTrainer": (WithEngine, _GroupsOverRanks),
    "SDFTTrainer": (),
    "SDPOTrainer": (),
    "SFTTrainer": (),
}


def corrections(trainer: type) -> tuple[type, ...]:
    """Return the classes to put before a trainer. Raise for one of TRL's that could take another step in silence."""
    name = next((each.__name__ for each in trainer.__mro__ if each.__module__.startswith("trl.")), None)
    if name is None or name == "_BaseTrainer":
        return ()
    if name not in _KNOWN:
        raise NotImplementedError(
            f"TRL's {name} cannot be adapted: it is not known to take the step of one process on a mesh. These are: "
            f"{', '.join(_KNOWN)}."
        )
    return _KNOWN[name]
