"""A parallelized model's plan: when it is made, how ranks agree on it, and re-cutting the parameters to follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Graph

from tpcompile.distributed import collectives
from tpcompile.distributed.agreement import require_agreement
from tpcompile.distributed.layout import Cut, Layout, Pattern
from tpcompile.passes.ir.graph import (
    aten,
    concrete,
    heads_of,
    is_random,
    op_name,
    operands,
    shape,
    steering_draws,
    weight_only,
)
from tpcompile.passes.ir.setting import Setting
from tpcompile.passes.planner.plan import Decision, Override, plan
from tpcompile.runtime import buffers
from tpcompile.tensors.sharded import Shard, ShardedTensor


@dataclass(eq=False)
class Plan:
    """Weights are decided as graphs first read them, and a decision is never changed."""

    setting: Setting
    overrides: Mapping[str, Override]
    decisions: dict[str, Decision] = field(default_factory=dict)
    traced: bool = False
    #: Whether the model draws random numbers: in training mode, in any mode, and single ones that may steer it.
    draws_in_training: bool = True
    draws_always: bool = True
    draws_scalars: bool = False
    #: Whether it draws from `random` or NumPy.
    draws_in_python: bool = True
    #: The buffers that forward changes; `None` until a trace has shown which.
    changed_buffers: set[str] | None = None
    #: Whether `no_sync` is in force.
    defers_averaging: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Plan:
        return self

    def adopt(self, graphs: list[Graph]) -> None:
        """Plan on traces of the whole model."""
        self.traced = True
        for graph in graphs:
            self.extend(graph)
        self.changed_buffers = {node.meta["input"].name for graph in graphs for node in buffers.changed_in(graph)}
        draws = [node for graph in graphs for node in graph.nodes if is_random(node)]
        self.draws_in_training = bool(draws)
        self.draws_in_python = any(graph.output_node().meta["draws_in_python"] for graph in graphs)
        self.draws_scalars = any(map(steering_draws, graphs))
        self.draws_always = any(
            op_name(node) not in ("dropout", "scaled_dot_product_attention") and not heads_of(node) for node in draws
        )

    def agree_on_python_draws(self) -> None:
        """Another thread may have drawn during one rank's trace. A collective over tp."""
        self.draws_in_python = any(collectives.gather_objects(self.draws_in_python, self.setting.axes.peers))

    def needs_shared_stream(self, training: bool) -> bool:
        return self.draws_always or (self.draws_in_training and training)

    def extend(self, graph: Graph) -> None:
        read = {node.meta["input"].name for node in graph.find_nodes(op="placeholder") if node.users}
        found = plan(graph, self.setting.axes.tp.size, self.overrides, self.decisions)
        self.decisions |= {name: found[name] for name in found if name in read and name not in self.decisions}
        self.setting.vocabularies.update(vocabularies_of(graph))
        self.setting.vocabularies.update(
            d.cut.size for d in found.values() if d.cut and d.pattern is Pattern.VOCABULARY
        )

    def layout(self, name: str, shape: Sequence[int]) -> Layout:
        axes = self.setting.axes
        if name in self.decisions:
            return self.decisions[name].layout(shape, axes)
        if axes.tp.size == 1:
            return Layout(tuple(shape), axes)
        cut = Cut.even(0, shape[0], axes.tp.size) if len(shape) > 1 and shape[0] >= axes.tp.size else None
        return Layout(tuple(shape), axes, cut, provisional=True)

    def apply(self, shards: Sequence[Shard]) -> None:
        """Re-cut the provisional shards that are now decided. A collective."""
        moving = [shard for shard in shards if shard.layout.provisional and shard.name in self.decisions]
        moving.sort(key=lambda shard: shard.name)
        require_agreement({f"the cut of {s.name}": self.decisions[s.name].cut for s in moving}, self.setting.axes)
        for shard in moving:
            shard.recut(self.layout(shard.name, shard.layout.shape))


def vocabularies_of(graph: Graph) -> set[int]:
    """The lengths of the tables that the batch indexes, but for far shorter ones, such as those of token types."""
    weights, lookups = weight_only(graph), graph.find_nodes(op="call_function", target=aten.embedding.default)
    lengths = {concrete(shape(table)[0]) or 0 for table, ids in map(operands, lookups) if ids not in weights}
    return {length for length in lengths if 10 * length > max(lengths)}


def plan_of(model: nn.Module, caller: str) -> Plan:
    parameter = next((p for p in model.parameters() if isinstance(p, ShardedTensor)), None)
    if parameter is None:
        raise ValueError(f"{caller} needs a parallelized model. Call tpcompile.parallelize(model, mesh) first.")
    return owner_of(parameter)


def owner_of(parameter: ShardedTensor) -> Plan:
    return parameter.shard.plan or Plan(Setting(parameter.shard.layout.axes, parameter.device), {})


def decided(graph: Graph) -> dict[str, Decision]:
    """The layouts that the graph's sharded weights have."""
    inputs = [node.meta["input"] for node in graph.find_nodes(op="placeholder")]
    return {i.name: Decision("", i.layout.cut, i.layout.pattern, padded=i.layout.padded) for i in inputs if i.sharded}


def settle(graph: Graph, values: Sequence[Any]) -> bool:
    """Plan the weights that no trace has seen, on this graph. Returns whether there were any."""
    waiting: dict[Plan, list[Shard]] = {}
    for value in values:
        if isinstance(value, ShardedTensor) and value.shard.layout.provisional and value.shard.plan is not None:
            waiting.setdefault(value.shard.plan, []).append(value.shard)
    for owner, shards in waiting.items():
        owner.extend(graph)
        for shard in shards:
            owner.decisions.setdefault(shard.name, Decision("no op reads it"))
        owner.apply(shards)
    return bool(waiting)
