"""What the tests of float8 share: small models that count as large, and torchao as the oracle."""

import copy
import functools
from collections import Counter
from unittest import mock

import torch
from torch import nn

from tpcompile.passes.planner import float8
from tpcompile.tensors.coded import CodedTensor


def at_any_size(test):
    """Decorates a function for the ranks. Every linear of a block then gains from float8."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with mock.patch.object(float8, "_BREAK_EVEN", 1):
            return test(*args, **kwargs)

    return run


def names_in_8_bits(model):
    return {name for name, each in model.named_parameters() if each.shard.layout.scale_block}


def stored_in_8_bits(model):
    pieces = ((name, each.piece) for name, each in model.named_parameters())
    return {name for name, piece in pieces if isinstance(piece, CodedTensor) and piece.stored.itemsize == 1}


def with_torchao(dense, names):
    """A copy in which torchao's default recipe multiplies by these weights."""
    from torchao.float8 import convert_to_float8_training

    def chosen(module, path):
        return isinstance(module, nn.Linear) and f"{path}.weight" in names

    return convert_to_float8_training(copy.deepcopy(dense), module_filter_fn=chosen)


def step(model, batch):
    """The loss, and all gradients as one dense vector."""
    model.zero_grad()
    output = model(**batch)
    (loss := output if torch.is_tensor(output) else output.loss).backward()
    grads = [each.grad for each in model.parameters() if each.requires_grad]
    return loss.detach(), torch.cat([getattr(each, "full_tensor", each.clone)().flatten().float() for each in grads])


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def kernels(function):
    """How often each op ran, from the profiler. A cast counts as "to" and its dtype."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        function()
    return Counter(event.name().removeprefix("aten::") for event in profile.profiler.kineto_results.events())
