"""Record ATen ops as they run on fake tensors.

The recorder sits below autocast, with autograd switched off. So it sees `linear`, attention and cross-entropy whole,
and autocast's casts as ops. An op under `no_grad` gets detached operands, and attention under `sdpa_kernel` carries its
kernels. The graph thus has no modes, and passes may move its nodes and cut it anywhere.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tpcompile.capture.decompositions import decompose
from tpcompile.compat import attention, dispatch
from tpcompile.compat.dispatch import FakeTensor, OpOverload, TorchDispatchMode, tree_leaves, tree_map_only
from tpcompile.ops.attention import chosen_attention
from tpcompile.passes.ir.emitter import new_call
from tpcompile.passes.ir.facts import Input, NodeFacts, Origin, facts, origin, with_value
from tpcompile.passes.ir.graph import CROSS_ENTROPIES, aten, op_name
from tpcompile.tensors import provenance

#: The planning trace replaces it in `torch`.
_TENSOR = torch.tensor


class CannotCapture(Exception):
    """The graph does something that a recording would lose. The message says what."""


def stand_in(like: Tensor, device: torch.device | None = None) -> Tensor:
    """Return a dense tensor in the fake mode in force."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device or like.device)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.origin = Graph(), Origin()
        self.grad_at_start, self.backends_at_start = torch.is_grad_enabled(), attention.backends()
        # By `id`. Holding the tensors keeps their ids from being used again.
        self._nodes: dict[int, tuple[Tensor, Node]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with dispatch.below_autograd(), self:
            yield

    def add_input(self, value: Any, given: Input, traced: Any = None) -> Node:
        """Add a placeholder with the fake `value`. Ops will be run on `traced`, which they may change."""
        first_call = next((node for node in self.graph.nodes if node.op != "placeholder"), None)
        with self.graph.inserting_before(first_call) if first_call else contextlib.nullcontext():
            node = self.graph.placeholder(f"input_{len(self._nodes)}")
        with_value(node, value, NodeFacts(input=given))
        self._nodes[id(traced) if isinstance(traced, Tensor) else id(node)] = traced, node
        return node

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise CannotCapture("it uses a tensor that is not one of its inputs")
        return self._nodes[id(tensor)][1]

    def add_call(self, target: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> Node:
        def operand(tensor: Tensor) -> Node:
            node = self.node_of(tensor)
            detached = self.grad_at_start and not torch.is_grad_enabled() and target is not aten.detach.default
            return self._node(aten.detach.default, (node,), {}) if detached and tensor.is_floating_point() else node

        if torch.is_grad_enabled() and not self.grad_at_start:
            raise CannotCapture("it turns gradients on")
        node = self._node(target, *tree_map_only(Tensor, operand, (tuple(args), dict(kwargs))))
        if op_name(node) in CROSS_ENTROPIES and provenance.is_picked(args[1]):
            facts(node).origin = replace(origin(node), own_mean=True)
        in_place = dispatch.is_mutable(target)
        if isinstance(result, Tensor) and not (in_place and self.grad_at_start and not torch.is_grad_enabled()):
            self._nodes[id(result)] = result, node
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._nodes[id(item)] = item, self._node(operator.getitem, (node, index), {})
        return node

    def _node(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        node = new_call(self.graph, target, args, kwargs)
        facts(node).origin = replace(self.origin, serial=len(self.graph.nodes))
        return node

    def finish(self, results: Any) -> Graph:
        self.graph.output(None).args = (tree_map_only(Tensor, self.node_of, results),)
        return self.graph

    def run_op(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        symbolic = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        if has_free_unbacked_symbols([leaf for leaf in tree_leaves(result) if isinstance(leaf, symbolic)]):
            raise CannotCapture(f"the result of {op} has a size that depends on data")
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(args[0], FakeTensor):
            with dispatch.without_modes():
                data = args[0].tolist()
            result = op(*args, **kwargs)
            self.add_call(_TENSOR, (data,), {"dtype": result.dtype, "device": result.device}, result)
            return result
        if op is aten.scaled_dot_product_attention.default and attention.backends() != self.backends_at_start:
            result = self.run_op(op, args, kwargs)
            self.add_call(chosen_attention, args, kwargs | {"backends": attention.backends()}, result)
            return result
        with self:
            if (result := decompose(op, args, kwargs)) is not NotImplemented:
                return result
        if torch.Tag.inplace_view in op.tags:  # it changes this tensor's shape, and no memory
            twin = dispatch.out_of_place(op)
            if twin is None or not twin.is_view or self.node_of(args[0]).op == "placeholder":
                raise CannotCapture(f"it calls {op}")
            with self:
                view = twin(*args, **kwargs)
            self._nodes[id(args[0])] = args[0], self.node_of(view)
            return op(*args, **kwargs)
        result = self.run_op(op, args, kwargs)
        unchanged = bool(args) and result is args[0] and not dispatch.is_mutable(op)
        if not unchanged and (result is None or any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))):
            self.add_call(op, args, kwargs, result)
        return result
