"""Inputs that `recompute` reads again in backward must not have changed by then.

Autograd's own check counts writes, and misses those through `.data` or NumPy. So the contents are compared too.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import assert_async, tree_leaves, without_torch_function
from tpcompile.distributed import collectives
from tpcompile.passes.ir.facts import input_of, is_tensor, needs_grad
from tpcompile.passes.ir.graph import is_view, readers_past
from tpcompile.passes.schedule.checkpoints import is_in_added_checkpoint
from tpcompile.runtime.in_step import fingerprints
from tpcompile.tensors.deferred import DeferredTensor

#: Bytes in a row of a checksum. It is odd, so that equal changes to all elements do not add up to zero.
_ROW = 1021


def read_again(graph: Graph) -> list[int]:
    """Return the places of the constant inputs that an added checkpoint reads in place, also through views."""

    def is_read(node: Node) -> bool:
        _, readers = readers_past(node.users, lambda user: is_view(user) or user.target is operator.getitem)
        return any(is_tensor(each) and is_in_added_checkpoint(each) for each in readers)

    return [
        at
        for at, node in enumerate(graph.find_nodes(op="placeholder"))
        if is_tensor(node) and input_of(node).kind != "weight" and not needs_grad(node) and is_read(node)
    ]


def require_unchanged_until_backward(inputs: Mapping[str, Tensor], results: Any) -> None:
    """Make a backward from `results` raise if an input has changed. On an accelerator that is a device assert."""
    plain = dict(pair for each in inputs.items() for pair in fingerprints.leaves(*each))
    sums = {name: _checksum(each) for name, each in plain.items()}

    @torch.compiler.disable
    def check(grad: Tensor) -> None:
        with without_torch_function():
            for name, tensor in plain.items():
                now, before = _checksum(tensor), sums[name]
                assert_async(
                    (now == before).all() if now.shape == before.shape else torch.tensor(False, device="cpu"),
                    f"{name} has changed since forward, and recompute reads it again in backward. Write to it after "
                    "backward, or assign a new tensor in its place.",
                )

    torch.autograd.graph.register_multi_grad_hook(list(starts(results)), check, mode="any")


def starts(results: Any) -> Iterator[Tensor]:
    """Give the tensors through which a backward can enter the graph."""
    for each in tree_leaves(results):
        if isinstance(each, DeferredTensor):
            yield from starts(each.recipe.inputs)
        elif isinstance(each, Tensor) and each.grad_fn is not None:
            yield each


def _checksum(tensor: Tensor) -> Tensor:
    """Return the sums of the rows and the columns of its bytes, which also notice elements that have moved."""
    unexpanded = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    data = collectives.bytes_of(unexpanded.resolve_conj().resolve_neg())
    whole = len(data) // _ROW * _ROW
    rows = data[:whole].view(-1, _ROW)
    return torch.cat([rows.sum(0, dtype=torch.uint8), rows.sum(1, dtype=torch.uint8), data[whole:]])
