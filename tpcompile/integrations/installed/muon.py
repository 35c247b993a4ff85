"""`torch.optim.Muon`'s step for sharded matrices. Each is orthogonalized by one rank, and not by all."""

from typing import Any

import torch

from tpcompile.compat import muon
from tpcompile.tensors import ShardedTensor
from tpcompile.tensors.owners import on_owners


def step(params: list[Any], grads: list[Any], momenta: list[Any], **options: Any) -> None:
    axes = {each.shard.layout.axes if type(each) is ShardedTensor else None for each in (*params, *grads, *momenta)}
    # Without Nesterov's term, torch normalizes a bf16 momentum in place.
    rescales = not options["nesterov"] and any(each.dtype == torch.bfloat16 for each in momenta)
    if len(axes) != 1 or None in axes or rescales:
        return muon.stock_step(params, grads, momenta, **options)
    lr, rate, updates = float(options["lr"]), options["momentum"], []
    for grad, momentum in zip(grads, momenta, strict=True):
        momentum.lerp_(grad, 1 - rate)
        updates.append((grad.lerp(momentum, rate) if options["nesterov"] else momentum).bfloat16())
    iteration = options["ns_coefficients"], options["ns_steps"], options["eps"]
    for param, update in zip(
        params, on_owners(lambda each: muon.orthogonalized(each, *iteration), updates), strict=True
    ):
        param.mul_(1 - lr * options["weight_decay"])
        param.add_(update, alpha=-muon.adjusted_lr(lr, options["adjust_lr_fn"], param.shape))
