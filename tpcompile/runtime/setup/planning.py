"""A parallelized model's plan: when it is made, how ranks agree on it, and resharding the parameters to follow it."""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.fx import Graph

from tpcompile.capture.trace import Arguments, Trace, trace
from tpcompile.distributed import Cut, Layout, Pattern, context, turns
from tpcompile.distributed.agreement import require_agreement, together
from tpcompile.distributed.hosts import Hosts
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import input_of, layout_of, shape
from tpcompile.passes.ir.graph import (
    aten,
    concrete,
    heads_of,
    is_random,
    op_name,
    operands,
    steering_numbers,
    weight_only,
)
from tpcompile.passes.planner import float8, stages
from tpcompile.passes.planner.plan import Decision, Override, deal_experts, plan
from tpcompile.tensors import Shard, ShardedTensor

#: The fields of a plan that decide which collectives a call starts with.
_NEEDS = (
    "random_in_training", "random_always", "has_random_scalars", "uses_python_rng", "untried_modes", "changed_buffers",
)  # fmt: skip


@dataclass(eq=False)
class Plan:
    """Weights are decided as graphs first read them, and a decision is never changed."""

    setting: Setting
    overrides: Mapping[str, Override]
    #: The mesh and the options that `parallelize` was given, for models that work beside this one.
    mesh: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)
    traced: bool = False
    #: Whether the model has random ops: in training mode, in any mode, and single numbers that may steer it.
    random_in_training: bool = True
    random_always: bool = True
    has_random_scalars: bool = False
    #: Whether it uses the generators of `random` or NumPy.
    uses_python_rng: bool = True
    #: The values of `training` in which a block that the trace has skipped may yet turn out to use them.
    untried_modes: set[bool] = field(default_factory=set)
    #: The buffers that forward changes and that results depend on; `None` until a trace has shown which.
    changed_buffers: set[str] | None = None
    #: The sizes of the model's vocabularies. What a weight of such a width gives is logits.
    vocabularies: set[int] = field(default_factory=set)
    #: For each graph, by its inputs, what its last batches have had to skip.
    habits: dict[Any, Any] = field(default_factory=dict)
    #: For a dtype of autocast, the weights that the model then reads in no other. `gathered` finds them.
    narrowed: dict[Any, set[str]] = field(default_factory=dict)
    #: Each weight's stage. It follows the order of the model's modules, until a trace has shown the order of use.
    stages: dict[str, int] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Plan:
        return self

    def traces_of(self, model: nn.Module, call: Arguments) -> list[Trace]:
        tells_blocks_apart = bool(self.overrides) or self.setting.axes.pp.size > 1
        return trace(model, call, self.setting, skips=not tells_blocks_apart)

    def adopt(self, traces: list[Trace]) -> None:
        """Plan on traces of the whole model."""
        self.traced, graphs = True, [each.graph for each in traces]
        if graphs and (ranks := self.setting.axes.pp.size) > 1:
            self.stages |= stages.by_use(graphs[0], ranks, {name: at.stage for name, at in self.decisions.items()})
        for graph in graphs:
            self.extend(graph)
        like = {name: other for each in traces for name, other in each.like.items() if other in self.decisions}
        self.decisions |= {name: self.decisions[other] for name, other in like.items() if name not in self.decisions}
        self.changed_buffers = set().union(*(each.changed_buffers for each in traces))
        random_ops = [node for graph in graphs for node in graph.nodes if is_random(node)]
        self.random_in_training = bool(random_ops)
        self.uses_python_rng = any(each.uses_python_rng for each in traces)
        self.untried_modes = {False, True} if any(each.like for each in traces) else set()
        self.has_random_scalars = any(map(steering_numbers, graphs))
        self.random_always = any(
            op_name(node) not in ("dropout", "scaled_dot_product_attention") and not heads_of(node)
            for node in random_ops
        )

    def adopt_together(self, traces: list[Trace] | None) -> None:
        """`adopt`, if every rank has traces. What any rank's forward needs before a call, all then do. A collective."""
        hosts = Hosts(self.setting.axes, "plans")
        if hosts.any(traces is None):
            return
        together(hosts, "Planning", lambda: self.adopt(traces or []))
        if len(hosts.distinct(hashlib.sha256(repr(list(self.decisions)).encode()).digest())) > 1:
            for theirs in hosts.distinct(self.decisions).values():  # their batches reach other modules
                self.decisions = theirs | self.decisions
        every = hosts.distinct({name: getattr(self, name) for name in _NEEDS}).values()
        vars(self).update({name: functools.reduce(operator.or_, (each[name] for each in every)) for name in _NEEDS})
        if self.setting.deals_experts and not any(each.by_experts for each in self.decisions.values()):
            context.warn_user("expert_parallel=True does nothing here, because no experts are one stacked weight.")
        if self.setting.float8 and not any(each.in_8_bits for each in self.decisions.values()):
            context.warn_user(
                "float8=True does nothing here. It takes dense weights of blocks that only products read, and that are "
                "large enough to gain."
            )

    def note_python_rng(self, training: bool, was_used: bool) -> None:
        self.untried_modes.discard(training)
        self.uses_python_rng |= was_used

    def needs_shared_rng(self, training: bool) -> bool:
        return self.random_always or (self.random_in_training and training)

    def extend(self, graph: Graph) -> None:
        read = {input_of(node).name for node in graph.find_nodes(op="placeholder") if node.users}
        found = plan(graph, self.setting.axes.tp.size, self.overrides, self.decisions)
        if self.setting.deals_experts:
            found |= deal_experts(graph, found, self.setting.axes.storage.dp.size)
        self.vocabularies.update(vocabularies_of(graph))
        if self.setting.float8:
            found |= float8.choose(graph, found, self.vocabularies, self.setting.device)
        for name in (name for name in found if name in read):
            self.decide(name, found[name])
        self.vocabularies.update(d.cut.size for d in found.values() if d.cut and d.pattern is Pattern.VOCABULARY)

    def decide(self, name: str, decision: Decision) -> None:
        self.decisions.setdefault(name, replace(decision, stage=self.stages.get(name, 0)))

    def layout(self, name: str, shape: Sequence[int]) -> Layout:
        axes, stage = self.setting.axes.storage, self.stages.get(name, 0)
        if name in self.decisions:
            return self.decisions[name].layout(shape, axes)
        if axes.tp.size == 1:
            is_open = (self.setting.deals_experts and len(shape) > 2) or (self.setting.float8 and len(shape) > 1)
            return Layout(tuple(shape), axes, provisional=is_open or axes.pp.size > 1, stage=stage)
        cut = Cut.even(0, shape[0], axes.tp.size) if len(shape) > 1 and shape[0] >= axes.tp.size else None
        return Layout(tuple(shape), axes, cut, provisional=True, stage=stage)

    def require_same(self, names: Iterable[str]) -> None:
        """Raise unless all ranks have decided alike on these weights. A collective."""
        chosen = {name: self.decisions[name] for name in names}
        shardings = {
            f"the sharding of {name}": (each.cut, each.by_experts, each.in_8_bits, each.stage)
            for name, each in chosen.items()
        }
        require_agreement(shardings, self.setting.axes)

    def apply(self, shards: Sequence[Shard]) -> None:
        """Reshard the provisional shards that are now decided. A collective."""
        moving = [shard for shard in shards if shard.layout.provisional and shard.name in self.decisions]
        moving.sort(key=lambda shard: shard.name)
        self.require_same(shard.name for shard in moving)
        for shard in moving:
            shard.reshard(self.layout(shard.name, shard.layout.shape))


def vocabularies_of(graph: Graph) -> set[int]:
    """The lengths of the tables that the batch indexes, but for far shorter ones, such as those of token types."""
    weights, lookups = weight_only(graph), graph.find_nodes(op="call_function", target=aten.embedding.default)
    lengths = {concrete(shape(table)[0]) or 0 for table, ids in map(operands, lookups) if ids not in weights}
    return {length for length in lengths if 10 * length > max(lengths)}


def plan_among(values: Iterable[Any]) -> Plan | None:
    """Return the plan of the first sharded tensor. One that belongs to no model, like a gradient, gets an empty one."""
    first = next((value for value in values if isinstance(value, ShardedTensor)), None)
    return None if first is None else first.shard.plan or Plan(Setting(first.shard.layout.axes, first.device), {})


def plan_of(model: nn.Module, caller: str) -> Plan:
    if (found := plan_among(model.parameters())) is None:
        raise ValueError(f"{caller} needs a parallelized model. Call tpcompile.parallelize(model, mesh) first.")
    return found


def decided(graph: Graph) -> dict[str, Decision]:
    """Return the layouts that the graph's sharded weights have."""
    layouts = {
        input_of(node).name: layout_of(node) for node in graph.find_nodes(op="placeholder") if input_of(node).sharded
    }
    return {name: Decision("", at.cut, at.pattern, padded=at.padded) for name, at in layouts.items()}


def settle(graph: Graph, values: Sequence[Any]) -> bool:
    """Plan the weights that no trace has seen, on this graph. Returns whether there were any."""
    waiting: dict[Plan, list[Shard]] = {}
    for value in values:
        if isinstance(value, ShardedTensor) and value.shard.layout.provisional and value.shard.plan is not None:
            waiting.setdefault(value.shard.plan, []).append(value.shard)
    for owner, shards in waiting.items():
        owner.extend(graph)
        for shard in shards:
            owner.decide(shard.name, Decision("no op reads it"))
        _reshard_in_turn(owner, shards)
    return bool(waiting)


def _reshard_in_turn(owner: Plan, shards: list[Shard]) -> None:
    """Other data ranks may not be running this graph, or may have decided on some of its weights meanwhile."""
    taking = turns.current()
    while taking and (shards := sorted({each.name: each for each in shards}.values(), key=lambda each: each.name)):
        keys, decisions = tuple(shard.key for shard in shards), [owner.decisions[shard.name] for shard in shards]
        if taking.offer(turns.Wish(f"plans {shards[0].name}", "reshard", (keys, *decisions))):
            with taking.holding():
                return owner.apply(shards)
        shards = [shard for shard in shards if shard.layout.provisional]
    if not taking:
        owner.apply(shards)
