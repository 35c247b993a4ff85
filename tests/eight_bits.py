"""What the tests of float8 share: small models that count as large, and torchao as the oracle."""

import contextlib
import copy
import functools
import sys
from collections import Counter
from unittest import mock

import torch
from torch import nn

from tpcompile.ops import float8 as ops
from tpcompile.ops import scaling
from tpcompile.passes.planner import float8
from tpcompile.tensors.coded import CODE, CodedTensor


def at_any_size(test):
    """Decorates a function for the ranks. Every linear of a block then gains from float8."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with mock.patch.object(float8, "_BREAK_EVEN", 1):
            return test(*args, **kwargs)

    return run


def _power_of_two(largest, dtype=CODE):
    return (448 / largest.double().clamp(min=1e-12)).log2().floor().exp2().float()


def on_the_grid(model):
    """Round the matrices to values that `without_rounding` casts exactly."""
    for weight in (each for each in model.parameters() if each.ndim > 1 and each.is_floating_point() and each.numel()):
        factor = _power_of_two(weight.detach().abs().max())
        weight.data.copy_((weight.detach() * factor).to(CODE).to(weight.dtype) / factor)


@contextlib.contextmanager
def without_rounding():
    """Scales are powers of two, and activations keep their dtype. All else is float8's, and gives the dense numbers."""

    def product(left, right, scales, dtype, is_fast):
        return (left.to(dtype) @ right.to(dtype).T * scales[0].reshape(()) * scales[1].reshape(())).to(dtype)

    with (
        mock.patch.multiple(float8, _BREAK_EVEN=0.1, GRAIN=1),
        mock.patch.object(scaling, "factor_for", _power_of_two),
        mock.patch.multiple(
            ops, factor_for=_power_of_two, _codes=lambda x, factor, dtype: x * factor, _product=product
        ),
    ):
        yield


def names_in_8_bits(model):
    return {name for name, each in model.named_parameters() if each.shard.layout.scale_block}


def stored_in_8_bits(model):
    pieces = ((name, each.piece) for name, each in model.named_parameters())
    return {name for name, piece in pieces if isinstance(piece, CodedTensor) and piece.stored.itemsize == 1}


def with_torchao(dense, names):
    """A copy in which torchao's default recipe multiplies by these weights."""
    sys.path.append(f"{sys.prefix}/oracles")  # where the Makefile puts it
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
