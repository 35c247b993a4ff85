"""A recorder for plain Python, which goes on where the model reads data.

It computes beside the fake tensors what follows from the batch's integers alone, such as the sizes of images. Anything
else is guessed.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tpcompile.capture.recorder import CannotCapture, Recorder, stand_in
from tpcompile.compat import dispatch
from tpcompile.compat.dispatch import FakeTensor, HigherOrderOperator, OpOverload, tree_leaves, tree_map_only
from tpcompile.passes.ir.facts import Input, facts, val, with_value
from tpcompile.passes.ir.graph import CROSS_ENTROPIES, aten, op_name, operands

_MOST_KNOWN_ELEMENTS = 2**20
_ANSWERS = (aten.is_nonzero.default, aten.equal.default, aten.allclose.default)


class Guessing(Recorder):
    """With `contrary`, it takes the other side of each branch."""

    supports_higher_order_operators = True

    def __init__(self, contrary: bool, device: torch.device) -> None:
        super().__init__()
        self.contrary, self.device = contrary, device
        #: How often the model has read data, and whether it has chosen by that.
        self.reads, self.branched = 0, False
        self._known: dict[int, tuple[Tensor, Tensor]] = {}
        #: The nodes that are `x[mask]`.
        self._picks: set[Node] = set()
        self._last_read: Any = ()
        #: The values that the model has turned into Python's numbers.
        self.steering: list[Node] = []

    def know(self, fake: Tensor, real: Tensor) -> None:
        if type(real) is Tensor and not real.is_meta and real.numel() <= _MOST_KNOWN_ELEMENTS:
            with dispatch.without_modes():
                self._known[id(fake)] = fake, real.detach().to("cpu", copy=True)

    def _value(self, fake: Tensor) -> Tensor | None:
        real = self._known.get(id(fake), (None, None))[1]
        return real if real is not None and real.shape == fake.shape else None

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:  # a tensor attribute, or a global
            self.add_input(stand_in(tensor, self.device), Input("constant", "buffer"), tensor)
        return super().node_of(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, HigherOrderOperator):
            result = super().__torch_dispatch__(op, types, args, kwargs)
            if op is aten.lift_fresh.default:
                self.know(result, args[0])
            return result
        if op.name() != "flex_attention":
            raise CannotCapture(f"it calls {op.name()}")
        with self.recording():  # it has the same heads and the same products
            result = aten.scaled_dot_product_attention.default(*args[:3], enable_gqa=True)
            return result, result[..., 0].float(), result[..., 0].float()

    def run_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if dispatch.is_mutable(op) and type(args[0]) in (Tensor, torch.nn.Parameter):
            return args[0]  # a tensor attribute or a global, which torch would really write to
        is_known = all(self._value(each) is not None for each in _tensors((args, kwargs)))
        try:
            result = op(*args, **kwargs)
        except dispatch.NEEDS_DATA:
            if op is aten.item.default and op_name(self.node_of(args[0])) == "_is_all_true":
                return True  # `torch._check_tensor_all`, which a real run leaves to the device
            self.reads += 1
            self._last_read = self._read(op, args, kwargs, is_known)
            if not _tensors(self._last_read):  # such a read leaves no node
                self.steering += [self._node(aten.clone.default, (self.node_of(each),), {}) for each in _tensors(args)]
            return self._last_read
        counts = (each.numel() for each in _tensors(result))  # computing a value would fix a symbolic size
        is_small = all(isinstance(count, int) and count <= _MOST_KNOWN_ELEMENTS for count in counts)
        if is_known and is_small and op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags:
            with contextlib.suppress(RuntimeError, IndexError):  # the real call will raise it
                self._remember(result, self._on_values(op, args, kwargs))
        elif dispatch.is_mutable(op):
            self._known.pop(id(args[0]), None)
        return result

    def _remember(self, fakes: Any, reals: Any) -> None:
        self._known |= {id(pair[0]): pair for pair in zip(_tensors(fakes), _tensors(reals), strict=True)}

    def _on_values(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        def value(fake: Tensor) -> Tensor:
            return torch.ones(fake.shape, dtype=fake.dtype) if (real := self._value(fake)) is None else real

        with dispatch.without_modes():
            args, kwargs = tree_map_only(FakeTensor, value, (args, kwargs))
            args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
            return op(*args, **kwargs)

    def _read(self, op: OpOverload, args: Any, kwargs: Any, is_known: bool) -> Any:
        is_number = op in (aten._local_scalar_dense.default, aten.item.default)
        if op in _ANSWERS or (is_number and args[0].dtype == torch.bool):
            self.branched = True
            return bool(is_known and self._on_values(op, args, kwargs)) != self.contrary
        if is_number and not is_known:
            self.branched = True
            return float(self.contrary) if args[0].is_floating_point() else int(not self.contrary)  # often a size
        reals = self._on_values(op, args, kwargs)
        result = tree_map_only(Tensor, lambda tensor: stand_in(tensor, self.device), reals)
        if is_known:
            self._remember(result, reals)
        return result

    def add_call(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = super().add_call(target, args, kwargs, result)
        if result is self._last_read and isinstance(target, OpOverload):
            facts(with_value(node, result)).eager = True  # no pass can work out its shape again
        if target is aten.index.Tensor and [getattr(each, "dtype", None) for each in args[1]] == [torch.bool]:
            self._picks.add(node)
        if op_name(node) in CROSS_ENTROPIES and self._picks.issuperset(picks := [*map(_original, operands(node)[:2])]):
            self._on_all_rows(node, picks)
        return node

    def _on_all_rows(self, loss: Node, picks: list[Node]) -> None:
        """Give the loss the rows that `masked_losses` gives it under Dynamo."""
        self.reads -= 2
        for at, pick in enumerate(picks):
            with self.graph.inserting_before(loss):
                sizes = [-1, *val(pick).shape[1:]]
                loss.update_arg(at, self._node(aten.reshape.default, (operands(pick)[0], sizes), {}))


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _original(node: Node) -> Node:
    """Return the node that this one only copies."""
    while op_name(node) in ("reshape", "clone", "_to_copy"):
        node = operands(node)[0]
    return node
