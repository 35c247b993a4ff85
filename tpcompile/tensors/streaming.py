"""How ops run on offloaded pieces.

The device computes, so the numbers are those without offloading. Elementwise ops, as an optimizer's, pass through it in
chunks: one arrives, one is computed and one leaves. Their results are offloaded too. Any other op gets its operands
whole, and its results stay on the device.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.dispatch import (
    OpOverload,
    is_fake,
    run_composite,
    schema,
    tree_leaves,
    tree_map_only,
    written_names,
)
from tpcompile.tensors import hosted
from tpcompile.tensors.hosted import HostTensor
from tpcompile.tensors.transfers import Copy
from tpcompile.tensors.wrapper import Args, Kwargs

#: The elements of each operand that are computed at once.
_CHUNK = 2**23
#: The most that AdamW's step has on the device: three chunks of weights, gradients and two moments.
MOST_BYTES = 3 * 4 * _CHUNK * torch.float32.itemsize
#: A gradient of up to so many bytes is fetched whole and early, to be added to. A larger one passes in chunks.
FETCHED_EARLY = 2**28
_REDUCING_FOREACH_OPS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
#: Elementwise ops that do not read the values of their first operand.
_FILLS = (
    "copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_", "empty_like", "zeros_like", "ones_like", "full_like",
)  # fmt: skip


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags


def is_pointwise_on_lists(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return name in _FUSED_OPTIMIZERS or (name.startswith("_foreach_") and name not in _REDUCING_FOREACH_OPS)


@dataclass(frozen=True)
class _Kind:
    """What streaming needs to know of an op."""

    arguments: list[str]
    is_elementwise: bool
    takes_lists: bool
    #: The argument whose values are not read, if there is one.
    unread: str | None


@functools.cache
def _kind_of(op: OpOverload) -> _Kind:
    name, on_lists = op.overloadpacket.__name__, is_pointwise_on_lists(op)
    keeps_places = is_pointwise(op) or name in (*_FILLS, "_to_copy")
    return _Kind(
        [each.name for each in schema(op).arguments],
        on_lists or (keeps_places and len(schema(op).returns) == 1),
        on_lists or "_foreach_" in name,
        "self" if name in _FILLS else None,
    )


@dataclass
class _Part:
    """The operands at one place of an op's lists, or a chunk of them. An op without lists has one place."""

    place: int
    operands: Kwargs
    #: Which elements they are of how many, if the result is offloaded.
    span: slice | None
    length: int


def _parts(columns: Kwargs, is_elementwise: bool, written: list[str]) -> Iterator[_Part]:
    for place, row in enumerate(zip(*columns.values(), strict=True)):
        operands, away = dict(zip(columns, row, strict=True)), [each for each in row if isinstance(each, HostTensor)]
        length = max((each.numel() for each in away), default=0)
        vectors = {name for name, x in operands.items() if isinstance(x, HostTensor) or (torch.is_tensor(x) and x.ndim)}
        if not (is_elementwise and away and all(operands[name].shape == (length,) for name in vectors)):
            yield _Part(place, operands, None, length)
            continue
        there = {name: copy for name in vectors if (copy := hosted.copy_of(operands[name]))}
        if length <= _CHUNK or any(name in written and not copy.to_host for name, copy in there.items()):
            yield _Part(place, operands, slice(0, length), length)
        else:
            operands |= {name: copy.values() for name, copy in there.items() if name not in written}
            for start in range(0, length, _CHUNK):
                span = slice(start, min(start + _CHUNK, length))
                yield _Part(place, operands | {name: _sliced(operands[name], span) for name in vectors}, span, length)


def _sliced(vector: Tensor, span: slice) -> Tensor:
    return vector.viewing(vector.memory[span]) if isinstance(vector, HostTensor) else vector[span]


def _chunks(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    chunk, size = list[_Part](), 0
    for part in parts:
        own = part.span.stop - part.span.start if part.span else part.length
        if chunk and size + own > _CHUNK:
            yield chunk
            chunk, size = [], 0
        chunk.append(part)
        size += own
    yield chunk


class _Streamed:
    """One call of an elementwise op, or of one that takes lists."""

    def __init__(self, op: OpOverload, named: Kwargs, written: list[str]) -> None:
        self.op, self.kind, self.named, self.written = op, _kind_of(op), named, written
        self.results: dict[int, Any] = {}
        #: Whether it takes norms, which follow from those of the chunks.
        self._adds_up = op.name() == "aten::_foreach_norm.Scalar" and named.get("ord", 2) > 0

    def run(self) -> Any:
        if self.kind.takes_lists:  # `scalars` may be a tensor, with an element for each place
            given = {
                name: each for name, each in self.named.items() if isinstance(each, list | tuple) or name == "scalars"
            }
            columns = {name: list(each) for name, each in given.items() if len(each)}
        else:
            columns = {name: [each] for name, each in self.named.items() if isinstance(each, Tensor)}
        chunks = list(_chunks(_parts(columns, self.kind.is_elementwise or self._adds_up, self.written)))
        # What was there already, such as a gradient that is added up in backward, is released by its holder.
        was_there = any(hosted.copy_of(each) for part in chunks[0] for each in part.operands.values())
        arriving = self._fetch(chunks[0])
        for chunk, following in itertools.pairwise([*chunks, []]):
            arrived, arriving = arriving, self._fetch(following)
            self._compute(chunk, releases=len(chunks) > 1 or not was_there)
            del arrived
        if not schema(self.op).returns:
            return None
        return list(self.results.values()) if self.kind.takes_lists else self.results[0]

    def _fetch(self, chunk: list[_Part]) -> list[Copy]:
        read = [(name, each) for part in chunk for name, each in part.operands.items() if name != self.kind.unread]
        return [copy for name, each in read for copy in hosted.fetch([each], name in self.written)]

    def _values(self, name: str, operand: Any) -> Any:
        if name == self.kind.unread and isinstance(operand, HostTensor):
            return torch.empty(operand.shape, dtype=operand.dtype, device=operand.device)
        return hosted.on_device(operand, name in self.written)

    def _compute(self, chunk: list[_Part], releases: bool) -> None:
        columns = {name: [self._values(name, part.operands[name]) for part in chunk] for name in chunk[0].operands}
        others = tree_map_only(HostTensor, hosted.on_device, {k: v for k, v in self.named.items() if k not in columns})
        if not self.kind.takes_lists:
            results = [self.op(**others, **{name: each[0] for name, each in columns.items()})]
        elif isinstance(self.named.get("scalars"), Tensor):
            results = self.op(**others | columns | {"scalars": torch.stack(columns["scalars"])})
        else:
            results = self.op(**others, **columns)
        written = [name for name in self.written if name in columns]
        stores = [(part.operands[name], columns[name][at]) for name in written for at, part in enumerate(chunk)]
        for part, result in zip(chunk, results or (), strict=False):
            if same := [name for name in written if result is columns[name][0]]:
                self.results[part.place] = self.named[same[0]]
            elif self._adds_up and part.place in self.results:
                both = torch.stack([self.results[part.place], result])
                self.results[part.place] = torch.linalg.vector_norm(both, self.named.get("ord", 2))
            elif part.span is None or self._adds_up:
                self.results[part.place] = result
            else:
                if part.place not in self.results:
                    self.results[part.place] = hosted.empty(part.length, result.dtype, result.device)
                whole = self.results[part.place]
                stores.append((whole if len(result) == part.length else _sliced(whole, part.span), result))
        stores = [(target, values) for target, values in stores if isinstance(target, HostTensor)]
        if stores and releases:
            hosted.release()
        for target, values in stores:
            hosted.store(target, values)


def _on_whole(op: OpOverload, named: Kwargs, written: list[str], is_traced: bool) -> Any:
    """Run an op on whole operands. A compiler that traces it must see the copies as ops."""

    def values_of(name: str, tensor: HostTensor) -> Tensor:
        if op.overloadpacket.__name__.startswith("new_"):
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return tensor.memory.to(tensor.device, copy=True) if is_traced else hosted.on_device(tensor, name in written)

    plain = {name: tree_map_only(HostTensor, functools.partial(values_of, name), named[name]) for name in named}
    result = op(**plain)
    if written and not is_traced:
        hosted.release()
    for name in written:
        for target, values in zip(tree_leaves(named[name]), tree_leaves(plain[name]), strict=True):
            if isinstance(target, HostTensor):
                target.memory.copy_(values) if is_traced else hosted.store(target, values)
    return next((named[name] for name in written if plain[name] is result), result)


def through_device(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    if (result := run_composite(op, args, kwargs)) is not NotImplemented:
        return result
    if op.is_view and isinstance(args[0], HostTensor):
        return tree_map_only(Tensor, args[0].viewing, op(args[0].memory, *args[1:], **kwargs))
    kind = _kind_of(op)
    named = dict(zip(kind.arguments, args, strict=False)) | kwargs
    written = [name for name in written_names(op) if named.get(name) is not None]
    first = next(each for each in tree_leaves(named) if isinstance(each, HostTensor))
    is_traced, leaves_device = is_fake(first.memory), named.get("device") not in (None, first.device)
    if op is torch.ops.aten.copy_.default and isinstance(args[0], HostTensor):
        if is_traced:  # AOTAutograd writes an input's new values back so, where it allows no other op
            args[0].memory.copy_(args[1].memory if isinstance(args[1], HostTensor) else args[1])
            return args[0]
        if type(args[1]) is Tensor and args[1].is_cpu:  # as from a file
            hosted.memory_of(args[0]).copy_(args[1])
            return args[0]
    if is_traced or leaves_device or not (kind.is_elementwise or kind.takes_lists):
        return _on_whole(op, named, written, is_traced)
    return _Streamed(op, named, written).run()


HostTensor.run = through_device
