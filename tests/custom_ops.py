"""A user's own ops, one with a rule and one without, and a model around them."""

import plain_models as plain
import torch
from torch import nn

import tpcompile


def _define_op(name):
    op = torch.library.custom_op(
        f"tests::{name}", lambda x, scale: x.sin() * scale, mutates_args=(), schema="(Tensor x, Tensor scale) -> Tensor"
    )
    op.register_fake(lambda x, scale: torch.empty_like(x))
    op.register_autograd(
        lambda ctx, grad: (
            grad * ctx.saved_tensors[0].cos() * ctx.saved_tensors[1],
            (grad * ctx.saved_tensors[0].sin()).sum((0, 1)),
        ),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


unknown, known = _define_op("unknown"), _define_op("known")
tpcompile.register_rule(known, "...f,f->...f")


def around(function):
    return lambda: plain.WithLoss(
        nn.Sequential(plain.gated(), plain.mlp(plain.Function(function, scale=plain.weight(plain.HIDDEN))))
    )
