"""Keeping a call within `memory_budget`: before a graph runs, choose what its blocks recompute and keep.

A block's variants are compiled when they are first chosen, and equal blocks share them. So another choice compiles
nothing, once each variant exists.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.compat.autograd import in_backward
from tpcompile.compat.checkpoints import in_checkpoint
from tpcompile.distributed import Axes, context, turns
from tpcompile.distributed.hosts import Hosts
from tpcompile.ops.hosting import Sender
from tpcompile.ops.keeping import Kept, key_of
from tpcompile.ops.staging import BlockSpec
from tpcompile.passes.ir import Setting
from tpcompile.passes.ir.facts import input_of, is_tensor, needs_grad, shape, val
from tpcompile.passes.ir.graph import args_of
from tpcompile.passes.ir.resizing import given_symbols, symbols_of
from tpcompile.passes.memory import choosing
from tpcompile.passes.memory.choosing import Choice
from tpcompile.passes.pipeline import History
from tpcompile.passes.schedule.checkpoints import Mode
from tpcompile.passes.schedule.regions import Variants
from tpcompile.runtime.call import recomputed
from tpcompile.runtime.call.ladders import Ladders, summed
from tpcompile.runtime.call.room import Room
from tpcompile.runtime.call.versions import Versions
from tpcompile.tensors import Shard

#: A loss outside the model holds about so many bytes for each element of the results: copies in fp32, and gradients.
LOSS_BYTES = 14


class Budget:
    """The choices of one program."""

    def __init__(self, graph: Graph, history: History, setting: Setting) -> None:
        """`graph` is the whole model's, as it runs."""
        self.history, self.setting = history, setting
        self.blocks = [node.target for node in graph.nodes if isinstance(node.target, Variants)]
        self.symbols = given_symbols(graph)
        self.versions: dict[tuple[Variants, Mode], Versions[Callable[..., Any]]] = {}

    def chosen(
        self, run: Callable[..., Any], values: Sequence[Any], peers: Axes, is_last: bool
    ) -> tuple[Callable[..., Any], bool]:
        """Return the graph's function `run` with this call's choice, and whether that recomputes anything.

        `peers` run the graph together. `is_last` says that no other graph of the call follows.
        """
        hints, room = {symbol: values[at] for symbol, at in self.symbols.items()}, Room(values, self.setting)
        modes: list[Mode] = [each.as_written for each in self.blocks]
        decides = self._results and not (in_backward() or in_checkpoint())  # a checkpoint's two runs must save the same
        if decides:
            blocks = [(spec, [values[at].shard for at in places]) for spec, places in self._gathers]
            choice = self._agreed(hints, room, blocks, peers, is_last)
            modes = choice.modes(len(self.blocks))
        else:  # what it needs, as for a KV cache, is not planned
            room.keep({})
            choice = Choice(sum(map(choosing.MODES.index, modes)))
        self.history.choice = choice
        sender, compiled = Sender(self.setting.device), functools.cache(functools.partial(self._variant, hints=hints))
        ladders, variants = self._ladders if decides else None, list[Callable[..., Any]]()
        for at, (block, mode) in enumerate(zip(self.blocks, modes, strict=True)):
            own = compiled(block, mode)
            own = functools.partial(sender.run, own, block.sendable) if at < choice.sends else own
            variants.append(ladders.watched(own, block, mode) if ladders else own)

        def run_as_chosen(*values: Any) -> Any:
            with context.changed("variants", iter(variants)), context.changed("kept", room.kept):
                results = run(*values)
            sender.finish()
            if ladders:
                ladders.learn()
                room.note_forward(recomputed.starts(results), ladders.saved(choice))
            return results

        return run_as_chosen, any(modes) or not modes

    def _variant(self, block: Variants, mode: Mode, hints: dict[Any, int]) -> Callable[..., Any]:
        if (block, mode) not in self.versions:
            doing = f"rewriting a block for the memory budget, with recompute={mode}"
            self.versions[block, mode] = Versions(doing, lambda graph, _: block.compiled(graph, mode))
        return self.versions[block, mode].fitting(block.graph, hints)

    def _agreed(
        self, hints: dict[Any, int], room: Room, blocks: list[tuple[BlockSpec, list[Shard]]], peers: Axes, is_last: bool
    ) -> Choice:
        """Choose with the other ranks, because recomputing and keeping both change collectives. One refuses for all."""
        full = Choice(2 * len(self.blocks))
        choice, refusal = self._own(self._ladders, hints, room, is_last) if self._ladders else (full, "")
        if turns.current():  # ranks that run different modules cannot meet here, but the host is each one's own
            room.keep({})
            return Choice(full.rung, 0, choice.sends)
        keys = [key_of(*block) for block in blocks]
        kept = [room.kept.get(key) or Kept() for key in keys]
        ready = [
            [group.indices for group in own.current(shards)] for own, (_, shards) in zip(kept, blocks, strict=True)
        ]
        hosts = Hosts(Axes(*{*peers, *self._axes_of_weights}), "memory")
        found = hosts.distinct((*choice, refusal, ready), "fits a memory budget")
        rungs, counts, sends, refusals, readies = zip(*found.values(), strict=True)
        for rank, text in zip(found, refusals, strict=True):
            if text:
                room.keep({})
                raise torch.OutOfMemoryError(text if text == refusal else f"On rank {rank}: {text}")
        for own, *groups in zip(kept, *readies, strict=True):
            if any(each != groups[0] for each in groups):  # as when one rank alone has written to its piece
                own.buffers.clear()
        choice = Choice(max(rungs), min(counts), max(sends))
        room.keep(dict(itertools.compress(zip(keys, kept, strict=True), choice.kept(len(keys)))))
        return choice

    def _own(self, ladders: Ladders, hints: dict[Any, int], room: Room, is_last: bool) -> tuple[Choice, str]:
        """Return what this rank would choose, and why it refuses, if it does."""
        held, (budget, limit) = room.held(), room.limits()
        is_loss_outside = is_last and all(map(shape, self._results))
        left = budget - (LOSS_BYTES * self._elements(hints) if is_loss_outside else 0)
        choice, needs = ladders.choose(hints, left, room.share(is_last), held)
        return choice, choosing.refusal(needs, budget, held) if needs > limit else ""

    @functools.cached_property
    def _ladders(self) -> Ladders | None:
        """`None` if the graph's sizes depend on its data, or if it computes nothing."""
        is_known = symbols_of(self.history.last) is not None and choosing.segments_of(self.history.last)
        return Ladders(self.history, self.setting, self.blocks) if is_known else None

    @functools.cached_property
    def _gathers(self) -> list[tuple[BlockSpec, list[int]]]:
        """The blocks that gather over dp, each with the places of its weights among the graph's inputs."""
        graph = self.history.rewritten
        places = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
        return [
            (args_of(node)[0], [places[each] for each in args_of(node)[2:]])
            for node in choosing.gathering_blocks(graph)
        ]

    @functools.cached_property
    def _results(self) -> list[Any]:
        """Those from which a backward can start."""
        return list(filter(needs_grad, self.history.last.output_node().all_input_nodes))

    @functools.cached_property
    def _axes_of_weights(self) -> Axes:
        """Those over which this graph's weights are gathered, and the replicas' too if one of them trains."""
        weights = [node for node in self.history.last.find_nodes(op="placeholder") if input_of(node).sharded]
        axes = self.setting.axes
        replicas = [axes.dp_replicate] * any(map(needs_grad, weights))
        return Axes(axes.dp, axes.cp, *replicas) if weights else Axes()

    @functools.cached_property
    def _elements(self) -> Callable[[dict[Any, int]], int]:
        return summed([val(node).numel() for node in self._results if is_tensor(node)])
