"""Trainers that generate their own batches, as TRL's GRPO does. They count and gather over all processes."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from accelerate import utils

from tpcompile.compat.libraries import replaced
from tpcompile.distributed import Axes, collectives
from tpcompile.integrations import data_ranks


def generates(args: Any) -> bool:
    return hasattr(args, "steps_per_generation")


def count_peers_once(args: Any, axes: Axes) -> None:
    """Make a generation batch `steps_per_generation` batches of the data ranks. The config counts every process."""
    if not generates(args):
        return
    size = args.per_device_train_batch_size * axes.data.size * args.steps_per_generation
    sizes = {"per_device_train_batch_size or steps_per_generation": (size, args.num_generations)}
    if args.eval_strategy != "no":
        group = getattr(args, "num_generations_eval", None) or args.num_generations
        sizes["per_device_eval_batch_size"] = args.per_device_eval_batch_size * axes.data.size, group
    for name, (count, group) in sizes.items():
        if count % group:
            raise ValueError(
                f"tp, cp and pp peers share their completions, so a batch has {count}, which is no multiple of "
                f"num_generations={group}. Raise {name}."
            )
    args.generation_batch_size = size


@contextlib.contextmanager
def over_data_ranks(trainer: type, axes: Axes) -> Iterator[None]:
    """Replace accelerate's `gather` and `gather_object` in the modules that define a trainer."""

    def first_peers(tensor: Any) -> Any:  # a reward may come from a judge, or depend on a time-out
        return collectives.broadcast(data_ranks.joined(tensor, axes), *axes.peers)

    ours = {
        "gather": lambda tensors: utils.recursively_apply(first_peers, tensors, error_on_other_type=True),
        "gather_object": lambda items: data_ranks.joined_lists(items, axes),
    }
    with contextlib.ExitStack() as stack:
        for module in filter(None, (sys.modules.get(each.__module__) for each in trainer.__mro__)):
            if stock := {name: own for name, own in ours.items() if vars(module).get(name) is getattr(utils, name)}:
                stack.enter_context(replaced(module, **stock))
        yield
