"""The table of ops: what each does to dimensions, and its traits.

The planner, tensor and sequence parallelism, and split outputs all read it. A rule that does not apply returns `None`,
and the op then gets whole operands.
"""

import enum
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.fx import Node

from tpcompile.compat.dispatch import OpOverload, is_mutable
from tpcompile.ops import float8, head_loss, head_scores, loss
from tpcompile.ops.attention import chosen_attention
from tpcompile.ops.convolution import grouped_convolution
from tpcompile.ops.float8_blocks import float8_block_linear
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.quantized import dequantize, quantized_product
from tpcompile.ops.sparse_attention import sparse_attention
from tpcompile.passes.ir.facts import shape, tensor_val, val
from tpcompile.passes.ir.graph import Opaque, arg, args_of, aten, concrete, heads_of, op_name, operands
from tpcompile.passes.ir.kernels import Heads
from tpcompile.passes.rules.kinds import Dims, Loss, Reshape, Rule, Slice
from tpcompile.passes.rules.marks import Labels, same, same_shape

_Maker = TypeVar("_Maker", bound=Callable[[Node], Rule | None])


class Trait(enum.Flag):
    """What passes need to know of an op beside its dimensions."""

    #: Each element of its result is an element of its one operand, and none is repeated.
    MOVES = enum.auto()
    #: It gives the same elements under another dtype or device, or without their gradient.
    CONVERTS = enum.auto()
    #: It picks, joins or pads whole rows, as a cache does.
    PICKS = enum.auto()
    #: It is an elementwise product or quotient.
    SCALES = enum.auto()
    #: It is linear in each of its tensor operands.
    LINEAR = enum.auto()
    #: It writes or adds one operand's elements into another at given indices, and so is linear in the two together.
    PLACES = enum.auto()
    #: Given token ids, it gives token ids.
    KEEPS_IDS = enum.auto()
    #: Its backward needs nothing from forward.
    SAVES_NOTHING = enum.auto()
    #: Its rule comes from `register_rule`.
    USERS = enum.auto()


_Entry = tuple[Callable[[Node], Rule | None] | None, Trait]
_table: dict[Any, _Entry] = {}


def _entry(op: Any) -> _Entry:
    if not isinstance(op, OpOverload):
        return None, Trait(0)
    untabled = _pointwise if torch.Tag.pointwise in op.tags else None, Trait(0)
    return _table.get(op) or _table.get(op.overloadpacket) or untabled


def has_trait(op: Any, traits: Trait) -> bool:
    """Whether the op has any of `traits`."""
    return bool(_entry(op)[1] & traits)


def rule_for(node: Node) -> Rule | None:
    target = node.target
    if heads := heads_of(node):
        return _kernel(node, heads)
    if target is operator.getitem and heads_of(source := operands(node)[0]) and isinstance(rule_for(source), Dims):
        return Dims((_kernel_result(source, 0),), _kernel_result(source, args_of(node)[1]))
    if isinstance(target, Opaque):
        return _pointwise(node) if target.pointwise else None
    if target is operator.getitem:
        return Reshape() if hasattr(val(node), "shape") else None
    rule = None if is_mutable(target) else _entry(target)[0]
    return rule(node) if rule else None


def is_product(node: Node) -> bool:
    """Whether the node is a matrix product, a convolution or attention."""
    return isinstance(rule := rule_for(node), Dims) and rule.product


def is_pointwise(op: Any) -> bool:
    """Whether the op works element by element, and is not random."""
    return _entry(op)[0] is _pointwise and torch.Tag.nondeterministic_seeded not in op.tags


def enter(op: Any, rule: Callable[[Node], Rule | None], traits: Trait = Trait(0)) -> None:  # noqa: B008
    _table[op] = rule, traits


def _for(names: str, traits: Trait = Trait(0)) -> Callable[[_Maker], _Maker]:  # noqa: B008
    """Enter a rule for these ATen ops, or for single overloads of them."""

    def register(rule: _Maker) -> _Maker:
        _table.update({operator.attrgetter(name)(aten): (rule, traits) for name in names.split()})
        return rule

    return register


def _ndim(node: Node) -> int:
    return int(tensor_val(node).ndim)


def _right(count: int) -> tuple[int, ...]:
    """Return labels that count from the right, as broadcasting does."""
    return tuple(range(-count, 0))


def _except(labels: Labels, whole: Any) -> Labels:
    whole = {dim % len(labels) for dim in whole} if labels else ()
    return tuple(None if dim in whole else label for dim, label in enumerate(labels))


def _as_list(dims: Any, ndim: int) -> list[int]:
    if isinstance(dims, int):
        return [dims % max(ndim, 1)]
    return [dim % max(ndim, 1) for dim in dims or range(ndim)]


@_for("clone contiguous", Trait.MOVES)
@_for("_to_copy", Trait.CONVERTS | Trait.SAVES_NOTHING)
@_for("detach", Trait.CONVERTS)
@_for("add", Trait.SAVES_NOTHING)
@_for("mul", Trait.SCALES | Trait.LINEAR)
@_for("div", Trait.SCALES)
@_for("neg dropout zeros_like empty_like", Trait.LINEAR)
@_for("clamp masked_fill where remainder", Trait.KEEPS_IDS)
@_for(
    """native_dropout ones_like full_like rand_like randn_like bernoulli selu celu elu hardswish
    hardsigmoid hardtanh hardshrink softshrink threshold softplus leaky_relu relu6 mish silu gelu log_sigmoid square
    polar rsub pow floor_divide __and__ __or__ __xor__ isfinite isclose special_expit special_erf special_ndtr fill
    copy"""
)
def _pointwise(node: Node) -> Dims:
    return Dims(tuple(_right(_ndim(operand)) for operand in operands(node)), _right(_ndim(node)))


@_for("expand", Trait.KEEPS_IDS | Trait.SAVES_NOTHING)
def _expand(node: Node) -> Dims:
    return replace(_pointwise(node), sized=True)


@_for("prelu")
def _prelu(node: Node) -> Dims:
    labels = _right(_ndim(node))
    return Dims((labels, (labels[1:2] or (None,))[: _ndim(arg(node, "weight"))]), labels)


@_for("reshape squeeze unsqueeze view.default _unsafe_view alias", Trait.MOVES | Trait.SAVES_NOTHING)
def _reshape(node: Node) -> Reshape:
    return Reshape()


@_for("transpose permute", Trait.MOVES)
def _permute(node: Node) -> Dims:
    ndim = _ndim(node)
    order = list(range(ndim)) if op_name(node) == "transpose" else [dim % ndim for dim in arg(node, "dims")]
    if op_name(node) == "transpose" and ndim:
        first, second = arg(node, "dim0"), arg(node, "dim1")
        order[first], order[second] = order[second], order[first]
    return Dims((tuple(range(ndim)),), tuple(order))


@_for("slice", Trait.MOVES)
def _slice(node: Node) -> Slice | Dims:
    dim, bounds = arg(node, "dim") % _ndim(node), [arg(node, name) for name in ("start", "end", "step")]
    if any(bound is not None and concrete(bound) is None for bound in bounds):
        return _along(node, [dim])
    return Slice(dim, slice(*(bound if bound is None else concrete(bound) for bound in bounds)))


@_for("slice_backward", Trait.PICKS)
def _unslice(node: Node) -> Reshape | Dims:
    whole = same_shape(shape(node), shape(operands(node)[0]))
    return Reshape() if whole else replace(_along(node, [arg(node, "dim")]), sized=True)


@_for("cat", Trait.PICKS | Trait.KEEPS_IDS)
def _cat(node: Node) -> Dims | None:
    if any(_ndim(part) != _ndim(node) for part in operands(node)):
        return None
    return replace(_along(node, [arg(node, "dim")]), joins=arg(node, "dim") % _ndim(node))


def _along(node: Node, whole: Any) -> Dims:
    """Return the rule of an op that mixes elements along the dimensions `whole`, and keeps the rest."""
    labels = _except(_right(_ndim(node)), whole)
    return Dims(tuple(labels if _ndim(t) == len(labels) else (None,) * _ndim(t) for t in operands(node)), labels)


@_for("softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod logcumsumexp sort argsort topk")
def _along_dim(node: Node) -> Dims:
    return _along(node, [arg(node, "dim")])


@_for("flip roll")
def _along_dims(node: Node) -> Dims:
    return _along(node, _as_list(arg(node, "dims"), _ndim(node)))


@_for("tril triu")
def _triangle(node: Node) -> Dims:
    return _along(node, [-2, -1])


@_for("unfold")
def _windows(node: Node) -> Dims | None:
    labels = _except(_right(_ndim(node) - 1), [arg(node, "dimension")])
    return Dims((labels,), (*labels, None)) if _ndim(operands(node)[0]) else None


@_for("linalg_solve_triangular")
def _solve(node: Node) -> Dims:
    labels = [(*_right(_ndim(each) - 2), None, None) for each in (*operands(node), node)]
    return Dims(tuple(labels[:-1]), labels[-1])


@_for("upsample_nearest1d upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d")
@_for("avg_pool1d avg_pool2d max_pool1d max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
def _pool(node: Node) -> Dims:
    return replace(_along(node, _right(int(op_name(node)[-2]))), needs_shares=True)


@_for("pad constant_pad_nd")
def _pad(node: Node) -> Dims:
    sizes = arg(node, "pad")
    return _along(node, [-1 - index // 2 for index, size in enumerate(sizes) if concrete(size) != 0])


@_for("repeat")
def _repeat(node: Node) -> Dims:
    repeated = [dim for dim, count in enumerate(arg(node, "repeats")) if concrete(count) != 1]
    labels = _except(_right(_ndim(node)), repeated)
    return Dims((labels[len(labels) - _ndim(arg(node, "self")) :],), labels)


@_for("view_as_complex view_as_real")
def _complex(node: Node) -> Dims:
    source, result = _ndim(operands(node)[0]), _ndim(node)
    labels = (*range(min(source, result)), None)
    return Dims((labels[:source],), labels[:result])


@_for("select", Trait.MOVES)
def _select(node: Node) -> Dims:
    labels = _except(_right(_ndim(node) + 1), [arg(node, "dim")])
    return Dims((labels,), tuple(label for label in labels if label is not None))


@_for("select_backward", Trait.PICKS)
def _unselect(node: Node) -> Dims:
    labels = _except(_right(_ndim(node)), [arg(node, "dim")])
    return Dims((tuple(label for label in labels if label is not None),), labels, sized=True)


@_for("index_select", Trait.PICKS)
def _index_select(node: Node) -> Dims:
    labels = _except(_right(_ndim(node)), [arg(node, "dim")])
    return Dims((labels, (None,) * _ndim(arg(node, "index"))), labels)


@_for("gather")
def _gather(node: Node) -> Dims:
    sizes = zip(shape(arg(node, "self")), shape(node), strict=False)
    rule = _along(node, [arg(node, "dim"), *(dim for dim, (a, b) in enumerate(sizes) if concrete(a - b) != 0)])
    return replace(rule, indexed=arg(node, "dim"))


@_for("scatter")
def _scatter(node: Node) -> Dims:
    sizes = zip(*map(shape, operands(node)), strict=False)
    return _along(
        node, [arg(node, "dim"), *(dim for dim, each in enumerate(sizes) if not all(same(each[0], x) for x in each))]
    )


@_for("index.Tensor", Trait.PICKS)
def _index(node: Node) -> Dims | None:
    indices = arg(node, "indices")
    given = [dim for dim, index in enumerate(indices) if index is not None]
    if len(indices) == 1 and val(indices[0]).dtype == torch.bool:  # only the plan's trace holds a mask
        return _placed_anywhere(node)
    if given != list(range(given[0], given[-1] + 1)) or any(val(indices[d]).dtype == torch.bool for d in given):
        return None
    labels = _except(_right(_ndim(arg(node, "self"))), given)
    picked = (None,) * (_ndim(node) - len(labels) + len(given))
    result = (*labels[: given[0]], *picked, *labels[given[-1] + 1 :])
    return Dims((labels, *((None,) * _ndim(indices[dim]) for dim in given)), result)


@_for("index_copy index_add", Trait.PLACES)
def _placed_along(node: Node) -> Dims:
    return _along(node, [arg(node, "dim")])


@_for("masked_scatter")
@_for("scatter_add", Trait.PLACES)
def _placed_anywhere(node: Node) -> Dims:
    return _along(node, range(_ndim(node)))


@_for("index_put", Trait.PLACES)
def _placed_at(node: Node) -> Dims:
    """`x[:, :, places] = values`, as in a sliding cache, keeps the other dimensions."""
    *skipped, index = arg(node, "indices")
    is_along = skipped and not any(skipped) and index and _ndim(index) == 1 and val(index).dtype == torch.int64
    if is_along and _ndim(arg(node, "values")) == _ndim(node):
        return _along(node, [len(skipped)])
    return _placed_anywhere(node)


def reduced_dims(node: Node) -> list[int]:
    return _as_list(arg(node, "dim"), _ndim(operands(node)[0]))


def _reduced(node: Node) -> tuple[Labels, list[int], Labels]:
    labels, dims = _right(_ndim(operands(node)[0])), reduced_dims(node)
    kept = _except(labels, dims)
    return labels, dims, kept if _ndim(node) == len(labels) else tuple(label for label in kept if label is not None)


@_for("sum", Trait.LINEAR)
def _sum(node: Node) -> Dims:
    labels, _, result = _reduced(node)
    return Dims((labels,), result)


@_for("mean var std linalg_vector_norm linalg_norm norm")
def _statistic(node: Node) -> Dims | None:
    labels, dims, result = _reduced(node)
    order = arg(node, "ord") if op_name(node) != "norm" else arg(node, "p")
    if order not in (None, 2) or (op_name(node) == "linalg_norm" and order and len(dims) > 1) or not labels:
        return _reduce_whole(node)
    return Dims((labels,), result, normalized=frozenset(labels[dim] for dim in dims))


@_for("amax amin max min argmax argmin logsumexp any all prod var_mean std_mean")
def _reduce_whole(node: Node) -> Dims:
    if len(operands(node)) > 1:  # max(a, b)
        return _pointwise(node)
    labels, dims, result = _reduced(node)
    return Dims((_except(labels, dims),), result)


@_for("layer_norm rms_norm")
def _norm(node: Node) -> Dims:
    return replace(_pointwise(node), normalized=frozenset(_right(len(arg(node, "normalized_shape")))))


def _product(node: Node, left: Labels, right: Labels, result: Labels, addend: Labels = ()) -> Dims:
    if len(operands(node)) == 2:
        return Dims((left, right), result, product=True)
    return Dims((left, right, addend), result, product=True, addend=2)


@_for("linear")
def _linear(node: Node) -> Dims | None:
    batch, bias = _right(_ndim(node) - 1), arg(node, "bias")
    if _ndim(arg(node, "weight")) != 2 or (bias is not None and _ndim(bias) != 1):
        return None
    return _product(node, (*batch, "in"), ("out", "in"), (*batch, "out"), ("out",))


@_for("addmm")
def _addmm(node: Node) -> Dims:
    addend = ("row", "out")[2 - _ndim(arg(node, "self")) :]
    return Dims((addend, ("row", "in"), ("in", "out")), ("row", "out"), product=True, addend=0)


@_for("matmul mm bmm mv dot", Trait.LINEAR)
def _matmul(node: Node) -> Dims:
    left, right = (_ndim(operand) for operand in operands(node))
    row, out = ("row",)[: left - 1], ("out",)[: right - 1]
    batch = _right(max(left, right) - 2)
    return _product(node, (*_right(left - 2), *row, "in"), (*_right(right - 2), "in", *out), (*batch, *row, *out))


@_for("convolution")
def _convolution(node: Node) -> Dims | None:
    space, groups = (None,) * (_ndim(node) - 2), arg(node, "groups")
    if groups != 1 and all(same(shape(each)[1], groups) for each in (node, operands(node)[0])):  # depthwise
        labels = ("batch", "channel", *space), ("channel", None, *space), ("channel",)
        return Dims(labels[: len(operands(node))], labels[0], needs_shares=True, grouped=True)
    if groups != 1 or arg(node, "transposed"):
        return None
    rule = _product(node, ("batch", "in", *space), ("out", "in", *space), ("batch", "out", *space), ("out",))
    return replace(rule, needs_shares=True)


def _grouped_convolution(node: Node) -> Dims:
    space = (None,) * (_ndim(node) - 3)
    source, result = (("batch", "group", channels, *space) for channels in ("in", "out"))
    return replace(_product(node, source, ("group", "out", "in", *space), result), needs_shares=True, groups="group")


@_for("batch_norm")
def _batch_norm(node: Node) -> Dims | None:
    if arg(node, "training"):  # capture spells that out
        return None
    labels = (None, "channel", *(None,) * (_ndim(node) - 2))
    return Dims((labels, *[("channel",)] * (len(operands(node)) - 1)), labels, needs_shares=True)


def from_equation(node: Node, equation: str, product: bool) -> Dims | None:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms, tensors = [*left.split(","), right], [*operands(node), node]
    if len(terms) != len(tensors):
        return None
    labels = []
    for term, tensor in zip(terms, tensors, strict=True):
        before, dots, after = term.partition("...")
        middle = _right(_ndim(tensor) - len(before) - len(after)) if dots else ()
        labels.append(tuple(None if label == "_" else label for label in (*before, *middle, *after)))
        named = [label for label in labels[-1] if label is not None]
        if len(labels[-1]) != _ndim(tensor) or len(set(named)) != len(named):
            return None
    return Dims(tuple(labels[:-1]), labels[-1], product=product)


@_for("einsum")
def _einsum(node: Node) -> Dims | None:
    return from_equation(node, arg(node, "equation"), product=len(operands(node)) > 1)


@_for("scaled_dot_product_attention")
def _attention(node: Node) -> Dims:
    def labels(tensor: Node) -> Labels:
        return (*_right(_ndim(tensor) - 2), None, None)[-_ndim(tensor) :] if _ndim(tensor) else ()

    return Dims(tuple(map(labels, operands(node))), labels(node), product=True, attention=True)


def _sparse_attention(node: Node) -> Dims:
    whole = [(None,) * _ndim(operand) for operand in operands(node)[3:]]
    return Dims((*[_heads_at(1, 4)] * 3, *whole), _heads_at(1, 4), product=True, attention=True)


def _heads_at(dim: int | None, ndim: int) -> Labels:
    return tuple("heads" if dim is not None and at == dim % ndim else None for at in range(ndim))


def _kernel_result(node: Node, index: int) -> Labels:
    """Label a kernel's result. It is shaped like the query, has a number for each head and token, or has no heads."""
    heads, query = heads_of(node), shape(operands(node)[0])
    assert heads is not None and heads.dims[0] is not None
    sizes = (val(node)[index] if isinstance(val(node), tuple | list) else val(node)).shape
    dim = {len(query): heads.dims[0], len(query) - 1: -2}.get(len(sizes))
    return _heads_at(dim if dim is not None and same(sizes[dim], query[heads.dims[0]]) else None, len(sizes))


def _kernel(node: Node, heads: Heads) -> Dims | None:
    used = [args_of(user)[1] for user in node.users if user.target is operator.getitem]
    if any("heads" not in _kernel_result(node, index) for index in (0, *used)):
        return None
    labels = tuple(_heads_at(dim, _ndim(operand)) for dim, operand in zip(heads.dims, operands(node), strict=True))
    attends = heads.attends
    return Dims(labels, _kernel_result(node, 0), product=attends, attention=attends, needs_shares=not attends)


@_for("embedding")
def _embedding(node: Node) -> Dims:
    ids = (None,) * _ndim(arg(node, "indices"))
    return Dims(((None, "feature"), ids), (*ids, "feature"), looks_up=not arg(node, "scale_grad_by_freq"))


def _grouped(node: Node) -> Dims:
    return Dims(((None, "in"), (None, "in", "out"), (None,)), (None, "out"), product=True)


def _quantized_product(node: Node) -> Dims:
    batch = (
        _right(_ndim(node) - 1) if arg(node, "offsets") is None else (None,)
    )  # a row's expert follows from its place
    return Dims(((*batch, None), *((None,) * _ndim(t) for t in operands(node)[1:])), (*batch, None), product=True)


def _by_rows(count: int, is_product: bool = False) -> Callable[[Node], Dims]:
    """Return the rule of a float8 op whose first `count` operands have its rows. Tiles may have scales of their own."""

    def rule(node: Node) -> Dims:
        rows, whole = (*_right(_ndim(node) - 1), None), ((None,) * _ndim(each) for each in operands(node)[count:])
        return Dims((*(rows,) * count, *whole), rows, product=is_product)

    return rule


def _float8_grouped(node: Node) -> Dims:
    return Dims(tuple((None,) * _ndim(each) for each in operands(node)), (None, None), product=True)


def _dequantize(node: Node) -> Dims:
    *outer, strips = range(_ndim(arg(node, "stored")) - 1)
    rows_of_a_brick = (None,) * bool(arg(node, "row_blocks"))
    return Dims(((*outer, strips, None),), (*outer, *rows_of_a_brick, strips, None))


def _rows_loss(node: Node) -> Loss:
    logits, target = _ndim(arg(node, "logits")), _ndim(arg(node, "target"))
    weight = () if arg(node, "weight") is None else (0,)
    return Loss((logits - 1, logits - 1 if target == logits else None, *weight, None))


def _head_loss(node: Node) -> Loss:
    count, weight = len(arg(node, "operands")), () if arg(node, "weight") is None else (0,)
    return Loss((*(None, 0) * (count // 2), *(0,) * (count % 2), None, *weight, None))


enter(loss.cross_entropy_rows, _rows_loss)
enter(head_loss.head_loss, _head_loss)
enter(head_scores.head_scores, _head_loss)
enter(chosen_attention, _attention)
enter(sparse_attention, _sparse_attention)
enter(grouped_product, _grouped)
enter(grouped_convolution, _grouped_convolution)
enter(dequantize, _dequantize)
enter(quantized_product, _quantized_product)
enter(float8.float8_factor, _by_rows(1))
enter(float8.to_float8, _by_rows(2))
enter(float8.float8_linear, _by_rows(3, is_product=True))
enter(float8.float8_grouped, _float8_grouped)
enter(float8_block_linear, _by_rows(1, is_product=True))
