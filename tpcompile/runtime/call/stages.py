"""Running a graph's chunks on the micro-batches, as one node of autograd's graph.

A stage gathers its weights over dp before that node, so autograd reduces their gradients once, after it. Inside, each
chunk has an autograd graph of its own, and the timetable says when it runs and when its values travel.

If the node's only differentiable result is a sum over the micro-batches, forward already runs the whole timetable, and
backward only scales the gradients. Otherwise all activations wait for backward.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import Node

from tpcompile.compat.autograd import retains_graph
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.distributed import collectives, rng
from tpcompile.distributed.messages import Form, Mail
from tpcompile.ops import flat
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import input_of, needs_grad, val
from tpcompile.passes.ir.graph import args_of
from tpcompile.passes.stages.chunks import stage_of
from tpcompile.passes.stages.timetable import Task, timetable
from tpcompile.runtime.call import recomputed
from tpcompile.runtime.call.staged import Gather, Staged
from tpcompile.tensors import ShardedTensor, pieces, require_first_order, split


@dataclass(eq=False)
class _Source:
    """A weight's slice or an input, which micro-batches may share."""

    #: `None` on a stage that does not store the weight.
    value: Any
    #: For a weight: its stage, its parameter and its form.
    stage: int | None = None
    parameter: Any = None
    form: Any = None
    #: Whether its gradient goes to another source, a `wide.receiver`.
    has_receiver: bool = False
    readers: set[int] = field(default_factory=set)
    trains: bool = False
    #: What the chunks read in its place. Their gradients add up in its `grad`.
    leaf: Any = None


@dataclass
class _Batch:
    program: Staged
    values: Sequence[Any]
    sources: dict[Node, _Source] = field(default_factory=dict)
    #: For each chunk that has run forward, the values from other chunks that it has read, and its outputs.
    tape: dict[int, tuple[dict[Node, Tensor], dict[Node, Tensor]]] = field(default_factory=dict)
    #: The shared values that this stage has made, and the gradients from which backward starts.
    made: dict[Node, Tensor] = field(default_factory=dict)
    seeds: dict[Node, Tensor] = field(default_factory=dict)
    #: A bit for each shared value that has such a gradient.
    mask: int = 0

    def is_reached(self, chunk: int, node: Node) -> bool:
        return bool(self.program.reached.get((chunk, node), 0) & self.mask)


def run_in_stages(
    batches: Sequence[tuple[Staged, Sequence[Any]]], setting: Setting, is_random: bool, may_scale: bool
) -> list[Any]:
    """Return each micro-batch's results, on every stage.

    `may_scale` promises that their scalars will be added, and that backward is linear in the gradient of that sum.
    """
    collectives.announce("stages", setting.axes.pp, "runs the model's stages", follows=True)
    step = _Step([_Batch(*each) for each in batches], setting, rng.next_seed() if is_random else None, may_scale)
    own = [each.parameter if each.value is None else each.value for each in step.trained]
    with step.mail.in_step():
        shared, results = iter(_Stages.apply(step, *own)), []
    for batch in step.batches:
        plan = batch.program.plan
        known = {node: next(shared) for node in plan.shared} | {x: each.value for x, each in batch.sources.items()}
        results.append(batch.program.tail(*map(known.__getitem__, plan.tail.inputs)))
        if batch.program.read_again and step.trains and not step.is_early:
            read = {input_of(plan.inputs[at]).name: batch.values[at] for at in batch.program.read_again}
            recomputed.require_unchanged_until_backward(read, results[-1])
    step.let_go()
    return results


class _Step:
    def __init__(self, batches: list[_Batch], setting: Setting, seed: int | None, may_scale: bool) -> None:
        self.batches, self.setting, self.seed, self.axis = batches, setting, seed, setting.axes.pp
        self.sources = self._gather()
        self.trains = torch.is_grad_enabled() and any(batch.program.differentiable for batch in batches)
        self.trained = [each for each in self.sources if each.trains and self.trains and not each.has_receiver]
        results = [batch.program.differentiable for batch in batches]
        is_one_sum = may_scale and all(len(each) == 1 for each in results)
        # In fp16 the gradients need the scale that only backward brings.
        is_scaled = any(each.form and each.form.dtype == torch.float16 for each in self.sources) or any(
            batch.program.form(node, batch.values).dtype == torch.float16
            for batch in batches
            for passed in batch.program.passed
            for node, _ in passed
        )
        self.is_early = self.trains and is_one_sum and not (is_scaled or in_checkpoint())
        self.mail = Mail(self.axis, setting.device)
        #: What waits for each value or gradient on its way here, by micro-batch, reading chunk and node.
        self.inbox: dict[tuple[int, int, Node], collectives.Pending] = {}

    def _gather(self) -> list[_Source]:
        """Find what the chunks read, and gather this stage's weights over dp."""
        inputs: dict[Hashable, _Source] = {}
        gathered: dict[Gather, dict[int, _Source]] = {}
        weights: dict[Staged, dict[Node, _Source]] = {}
        last: dict[Any, flat.Block] = {}
        for batch in self.batches:
            program, values = batch.program, batch.values
            for node, gather in program.gathers.items() if program not in weights else ():
                if gather not in gathered:
                    gathered[gather] = self._weights_of(node, batch, last)
                weights.setdefault(program, {}).update({x: gathered[gather][args_of(x)[1]] for x in node.users})
            batch.sources |= weights[program]
            for node, place in program.places.items():
                batch.sources[node] = inputs.setdefault((place, id(values[place])), _Source(values[place]))
            for node in program.plan.unwraps:
                whole = batch.sources[args_of(node)[0]].value
                batch.sources[node] = inputs.setdefault((node, id(whole)), _Source(split.unwrap(whole)))
            for chunk in program.plan.chunks:
                for node in filter(batch.sources.__contains__, chunk.inputs):
                    batch.sources[node].readers.add(chunk.stage)
                    batch.sources[node].trains |= needs_grad(node)
        found = [*(each for own in gathered.values() for each in own.values()), *inputs.values()]
        return [each for each in found if each.readers]

    def _weights_of(self, gather: Node, batch: _Batch, last: dict[Any, flat.Block]) -> dict[int, _Source]:
        """Return a gather's results, by place. `last` has the stage's last block for each set of axes."""
        (spec, places), stage = batch.program.gathers[gather], stage_of(gather)
        parameters = [batch.values[at] for at in places]
        values: Sequence[Any] = [None] * len(val(gather))
        if stage == self.axis.rank:
            block = last[spec.axes] = flat.Block(spec, last.get(spec.axes), *parameters)
            block.prefetch()
            values = flat.flat_gather(block, *parameters)
        forms = (batch.program.form((gather, at), batch.values) for at in range(len(values)))
        given = zip(values, spec.owners, forms, strict=True)
        return {
            at: _Source(value, stage, parameters[owner], form, has_receiver=at in spec.received)
            for at, (value, owner, form) in enumerate(given)
        }

    def _lent(self) -> Iterator[tuple[_Source, int, int]]:
        """Give each weight that another stage reads, with its own stage and that one."""
        for each in self.sources:
            if each.stage is not None:
                yield from ((each, each.stage, reader) for reader in sorted(each.readers - {each.stage}))

    def forward(self) -> list[Tensor]:
        """Return the shared values of all micro-batches."""
        arriving: dict[_Source, collectives.Pending] = {}
        for source, owner, reader in self._lent():
            if owner == self.axis.rank:
                self.mail.send(source.value, source.form, reader)
            elif reader == self.axis.rank:
                arriving[source] = self.mail.receive(source.form, owner)
        for source in (source for source in self.sources if self.axis.rank in source.readers):
            source.leaf = arriving[source]() if source in arriving else source.value
            if source.trains and self.trains:
                source.leaf = source.leaf.detach().requires_grad_()
                if len(self.batches) > 1 and source.leaf.itemsize < 4:
                    source.leaf.grad_dtype = pieces.summed_in(source.leaf.dtype, self.setting.reduce_dtype)
        for batch in self.batches if self.is_early else ():
            [total] = batch.program.differentiable
            self._start_from(batch, {total: batch.program.form(total, batch.values).blank().fill_(1).view(())})
        # A checkpoint around the call would repeat it at another point of backward on each stage.
        keeping = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with keeping if in_checkpoint() else contextlib.nullcontext():
            self._run(forward=True, backward=self.is_early)
        self._share_writes()
        return self._shared()

    def _start_from(self, batch: _Batch, seeds: dict[Node, Tensor]) -> None:
        batch.seeds = seeds
        batch.mask = sum(1 << at for at, node in enumerate(batch.program.plan.shared) if node in seeds)

    def backward(self, grads: Sequence[Tensor | None], retains: bool) -> None:
        given = iter(grads)
        for batch in self.batches:
            own = {node: next(given) for node in batch.program.plan.shared}
            self._start_from(batch, {node: grad for node, grad in own.items() if grad is not None})
        self._run(forward=False, backward=True, retains=retains)

    def _run(self, forward: bool, backward: bool, retains: bool = False) -> None:
        """Go through all stages' tasks. This rank runs its own, and starts receiving what the others' will send."""
        for source in self._reached() if backward and len(self.batches) > 1 else ():
            if source.leaf is not None:  # autograd would add to its first gradient, which may be a view of another's
                source.leaf.grad = torch.zeros(
                    source.leaf.shape, dtype=source.leaf.grad_dtype, device=source.leaf.device
                )
        routes = tuple(batch.program.route for batch in self.batches)
        for task in timetable(routes, self.axis.size, forward, backward):
            batch, made = self.batches[task.batch], {}
            if task.stage == self.axis.rank:
                made = self._backward(task, batch, retains) if task.is_backward else self._forward(task, batch)
                self.mail.flush()  # the last task's messages have had this one to travel beside
            for node, reader, to in self._messages(task, batch):
                if self.axis.rank not in (task.stage, to):
                    continue
                key, form = (task.batch, reader, node), batch.program.form(node, batch.values)
                form = form.contiguous() if task.is_backward else form
                if task.stage != self.axis.rank:
                    self.inbox[key] = self.mail.receive(form, task.stage)
                elif to != self.axis.rank:
                    self.mail.send(made[node], form, to)
                else:
                    self.inbox[key] = made[node].detach
        self.mail.flush()

    def _messages(self, task: Task, batch: _Batch) -> Iterator[tuple[Node, int, int]]:
        """Give each value or gradient that a task sends, with the chunk that reads the value and the receiver."""
        program = batch.program
        if not task.is_backward:
            yield from ((node, reader, program.route[reader]) for node, reader in program.passed[task.chunk])
            return
        for node in filter(program.plan.makers.__contains__, program.plan.chunks[task.chunk].inputs):
            if batch.is_reached(task.chunk, node):
                yield node, task.chunk, program.route[program.plan.makers[node]]

    def _forward(self, task: Task, batch: _Batch) -> dict[Node, Tensor]:
        plan, chunk = batch.program.plan, batch.program.plan.chunks[task.chunk]
        arrived = {
            node: self.inbox.pop((task.batch, task.chunk, node))()
            .detach()
            .requires_grad_(self.trains and needs_grad(node))
            for node in filter(plan.makers.__contains__, chunk.inputs)
        }
        inputs = [arrived[node] if node in arrived else batch.sources[node].leaf for node in chunk.inputs]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.trains))
            if self.seed is not None:
                stack.enter_context(rng.seeded(self.seed, task.batch * 2**10 + task.chunk, self.setting.device))
            outputs = dict(zip(chunk.outputs, batch.program.runs[task.chunk](*inputs), strict=True))
        batch.made |= {node: outputs[node].detach() for node in plan.shared if node in outputs}
        if self.trains:
            batch.tape[task.chunk] = arrived, {node: each for node, each in outputs.items() if each.requires_grad}
        return outputs

    def _backward(self, task: Task, batch: _Batch, retains: bool) -> dict[Node, Tensor]:
        arrived, outputs = batch.tape[task.chunk] if retains else batch.tape.pop(task.chunk)
        terms = [(node, grad) for node, grad in batch.seeds.items() if node in outputs]
        for node, reader in batch.program.passed[task.chunk]:
            if batch.is_reached(reader, node):
                terms.append((node, self.inbox.pop((task.batch, reader, node))()))
        if terms := [(node, grad) for node, grad in terms if node in outputs]:
            torch.autograd.backward([outputs[node] for node, _ in terms], [grad for _, grad in terms], retains)
        return {node: _taken_gradient(each) for node, each in arrived.items() if batch.is_reached(task.chunk, node)}

    def _share_writes(self) -> None:
        """Give all stages what one has written into a buffer or a cache."""
        for batch in self.batches:
            for node, stage in batch.program.plan.written.items():
                own = batch.sources[node].value.data
                form = Form(own.shape, own.stride(), own.dtype, own.device)
                [written] = self.mail.shared([own], [form], stage)
                if stage != self.axis.rank:
                    own.copy_(written)

    def _shared(self) -> list[Tensor]:
        nodes = [(batch, node) for batch in self.batches for node in batch.program.plan.shared]
        by_stage: dict[int, list[int]] = defaultdict(list)
        for at, (batch, node) in enumerate(nodes):
            by_stage[batch.program.route[batch.program.plan.makers[node]]].append(at)
        found: dict[int, Tensor] = {}
        for stage, places in by_stage.items():
            own = [nodes[at] for at in places]
            tensors = [batch.made.pop(node, None) for batch, node in own]
            forms = [batch.program.form(node, batch.values) for batch, node in own]
            found |= zip(places, self.mail.shared(tensors, forms, stage), strict=True)
        return [found[at] for at in range(len(nodes))]

    def _reached(self) -> set[_Source]:
        """Return the sources that get a gradient. All stages must agree on that, so the graph decides it."""
        return {
            batch.sources[node]
            for batch in self.batches
            for chunk, node in batch.program.reached
            if node in batch.sources and batch.is_reached(chunk, node)
        }.intersection(self.trained)

    def gradients(self) -> list[Tensor | None]:
        """Return each trained source's gradient, summed over its readers. Another stage's weight gets an empty one."""
        reached = self._reached()
        grads = {each: _taken_gradient(each.leaf) for each in self.trained if each in reached and each.leaf is not None}
        arriving: list[tuple[_Source, collectives.Pending]] = []
        for source, owner, reader in (each for each in self._lent() if each[0] in reached):
            form = replace(source.form.contiguous(), dtype=pieces.summed_in(source.form.dtype, torch.float32))
            if reader == self.axis.rank:
                self.mail.send(grads.pop(source), form, owner)
            elif owner == self.axis.rank:
                arriving.append((source, self.mail.receive(form, reader)))
        for source, arrived in arriving:
            grads[source] = arrived().add_(grads.get(source, 0))
        self.mail.flush()
        for source in self.trained:
            if source.leaf is not None:
                source.leaf.grad = None
            if source in reached and source.stage is None:
                own = grads[source] if source in grads else torch.zeros_like(source.value)
                grads[source] = collectives.all_reduce(own.to(source.value.dtype), self.axis)
            elif source in reached and source.stage != self.axis.rank:
                shard = source.parameter.shard
                grads[source] = ShardedTensor(shard.beside(source.parameter.new_zeros(0)))
        return list(map(grads.get, self.trained))

    def let_go(self) -> None:
        """Drop the gathered weights and the batch, if backward has only gradients to scale."""
        if self.is_early or not self.trains:
            self.batches, self.sources, self.trained = [], [], []


def _taken_gradient(leaf: Tensor) -> Tensor:
    grad, leaf.grad = leaf.grad, None
    return torch.zeros_like(leaf) if grad is None else grad


class _Stages(Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.step, ctx.is_early, shared = step, step.is_early, step.forward()
        nodes = [node for batch in step.batches for node in batch.program.plan.shared]
        ctx.mark_non_differentiable(*(each for each, node in zip(shared, nodes, strict=True) if not needs_grad(node)))
        if step.is_early:
            ctx.gradients = step.gradients()
            ctx.is_empty = (
                torch.stack([x for x, node in zip(shared, nodes, strict=True) if needs_grad(node)]).eq(0).all()
            )
        return tuple(shared)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_order()
        if (step := ctx.step) is None:
            raise RuntimeError(
                "Trying to backward through the pipeline a second time. Pass retain_graph=True the first time."
            )
        retains = retains_graph()
        ctx.step = step if retains else None
        if not ctx.is_early:
            with step.mail.in_step():
                step.backward(grads, retains)
                return None, *step.gradients()
        gradients, ctx.gradients = ctx.gradients, ctx.gradients if retains else None
        if (scale := next((each for each in grads if each is not None), None)) is None:
            return (None,) * (1 + len(gradients))
        # A sum that is divided by a count of zero has an infinite or NaN slope, which no ignored row may pass on.
        scale = scale.masked_fill(ctx.is_empty & ~scale.isfinite(), 0)
        multiply: Callable[..., Tensor] = Tensor.mul if retains else Tensor.mul_
        return None, *(multiply(each, scale) if type(each) is Tensor else each for each in gradients)
