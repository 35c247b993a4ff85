"""A rank's memory over one step, from the accounts of its segments and the steps of its schedule."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from tpcompile.distributed import Axis
from tpcompile.passes.ir.facts import is_tensor, needs_grad, shape, val
from tpcompile.passes.memory.accounts import Account, Slice
from tpcompile.passes.schedule import steps
from tpcompile.passes.schedule.steps import Action
from tpcompile.passes.stages.timetable import Task, timetable
from tpcompile.tensors.streaming import FETCHED_EARLY

KINDS = ("parameters and optimizer", "gradients", "activations", "gathered blocks", "temporaries")


@dataclass(frozen=True)
class Stage:
    """One stage of a pipeline, in a call."""

    number: int
    ranks: int
    micro_batches: int
    #: Whether forwards and backwards alternate. Otherwise all activations wait for the user's backward.
    alternates: bool

    @staticmethod
    def of(graph: Graph, axis: Axis, micro_batches: int) -> "Stage":
        """`graph` is one micro-batch's. Backward can start early from one sum, unless fp16 needs the loss's scale."""
        results = list(filter(needs_grad, graph.output_node().all_input_nodes))
        is_scaled = any(is_tensor(node) and val(node).dtype == torch.float16 for node in graph.nodes)
        is_one_sum = len(results) == 1 and not shape(results[0])
        return Stage(axis.rank, axis.size, micro_batches, is_one_sum and micro_batches > 1 and not is_scaled)

    def tasks(self, accounts: Sequence[Account]) -> list[Task]:
        """Return the timetable of all stages, for forward and backward."""
        routes = (tuple(chunk[0].stage for chunk in chunks_of(accounts)),) * self.micro_batches
        if self.alternates:
            return timetable(routes, self.ranks)
        first, second = timetable(routes, self.ranks, backward=False), timetable(routes, self.ranks, forward=False)
        middle = max(first).end
        return [*first, *(Task(middle + task.end, *task[1:]) for task in second)]


def chunks_of(accounts: Sequence[Account]) -> list[list[Account]]:
    return [list(run) for _, run in itertools.groupby(accounts, lambda own: own.stage)]


@dataclass(frozen=True)
class Held:
    """What a rank holds apart from a step's own values."""

    #: The bytes on the device of its parameters with their optimizer state, and of all its gradients.
    state: int
    gradients: int
    #: Whether an earlier micro-batch has left its gradients.
    accumulates: bool = False
    #: The bytes of all those that are offloaded.
    on_host: int = 0
    #: The rank's place on a pipeline. The accounts are then those of one micro-batch on all stages.
    stage: Stage | None = None


@dataclass(frozen=True)
class Moment:
    """The most that is in use while one segment runs."""

    #: "forward" or "backward".
    phase: str
    block: str
    #: For each of `KINDS`.
    bytes: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.bytes)


def timeline(accounts: Sequence[Account], held_before: Held) -> list[Moment]:
    """Return forward's moments and then backward's."""
    if held_before.stage is not None:
        return _on_stage(accounts, held_before, held_before.stage)
    state, gradients, accumulates = held_before.state, held_before.gradients, held_before.accumulates
    saved = list(itertools.accumulate(each.saved for each in accounts))
    moments, done, travelling = [], 0, [0, 0]
    for own, held, gathered, _ in _runs(steps.forward, accounts, saved, lambda each: (each.gathered, each.fetched)):
        gathered -= own.kept  # it is among both those that are gathered and those kept
        kinds = state, gradients * accumulates, held, gathered, own.scratch + own.dequantized + 3 * own.largest
        moments.append(Moment("forward", own.block, kinds))
    for own, held, gathered, sending in _runs(steps.backward, accounts, saved, _again):
        summed = max(min(done, gradients), gradients * accumulates)
        # Offloaded gradients stay for two more segments. So do those that they are added to.
        summed += sum(travelling)
        scratch = own.scratch * (not own.saved) + own.dequantized
        at_first = held + own.recomputed, own.full_gradients // 2 + scratch + own.working - own.spared
        at_last = held - own.saved, own.full_gradients + (own.sent_gradients or own.gradients)
        activations, temporaries = max(at_first, at_last, key=sum)
        moments.append(Moment("backward", own.block, (state, summed, activations, gathered, sending + temporaries)))
        done += own.gradients
        added_to = own.added_to if accumulates else min(own.added_to, FETCHED_EARLY)  # a tied weight's, in chunks
        travelling = [travelling[-1], own.offloaded_gradients + added_to] if own.offloaded_gradients else travelling
    return moments


def _on_stage(accounts: Sequence[Account], held: Held, stage: Stage) -> list[Moment]:
    """Return one micro-batch's moments on a stage, each with the most that others hold meanwhile, and the reduction."""
    accounts = [replace(own, saved=own.saved + own.passed) for own in accounts]
    chunks, is_summed = chunks_of(accounts), stage.micro_batches > 1
    ours = [(at, own) for at, chunk in enumerate(chunks) for own in chunk if own.stage == stage.number]
    read = {each for _, own in ours for each in own.slices}
    stored = {each for own in accounts for each in own.slices if each.stage == stage.number}
    weights = sum(x.nbytes for x in stored if x.is_copy) + sum(x.nbytes for x in read if x.stage != stage.number)

    def gradients(slices: Iterable[Slice]) -> int:
        return sum(each.summed if is_summed else each.gradient for each in slices)

    alone = [
        replace(own, full_gradients=sum(each.gradient for each in own.slices))
        if is_summed
        else replace(own, gradients=gradients(own.slices))
        for _, own in ours
    ]
    moments = timeline(alone, Held(held.state, gradients(read), accumulates=is_summed))
    others = _of_other_batches(chunks, stage.tasks(accounts), stage.number)
    earlier, results = held.gradients * held.accumulates, stage.micro_batches * sum(own.shared for own in accounts)
    for place, (moment, (at, _)) in enumerate(zip(moments, [*ours, *reversed(ours)], strict=True)):
        added = 0, earlier, others[at, moment.phase == "backward"] + results, weights, 0
        moments[place] = replace(moment, bytes=tuple(map(operator.add, moment.bytes, added)))
    # The sums are freed as their pieces arrive. Two segments' are on their way at a time.
    sending = 2 * max(sum(x.sent for x in own.slices if x.stage == stage.number) for own in accounts)
    sums = max(gradients(read | stored), held.gradients)
    return [*moments, Moment("backward", "", (held.state, earlier + sums, results, weights, sending))]


def _of_other_batches(chunks: list[list[Account]], tasks: list[Task], stage: int) -> Counter[tuple[int, bool]]:
    """Return for each chunk's forward and backward the most bytes that a stage holds for the other micro-batches."""
    saved, held, most = [sum(own.saved for own in chunk) for chunk in chunks], Counter[int](), Counter[Any]()
    for task in (task for task in tasks if task.stage == stage):
        key = task.chunk, task.is_backward
        most[key] = max(most[key], held.total() - held[task.batch])
        held[task.batch] += -saved[task.chunk] if task.is_backward else saved[task.chunk]
    return most


def _again(own: Account) -> tuple[int, int]:
    return own.regathered, own.refetched


def _runs(
    schedule: Callable[..., Iterator[steps.Step]], accounts: Sequence[Account], saved: list[int],
    weights: Callable[[Account], tuple[int, int]],
) -> Iterator[tuple[Account, int, int, int]]:  # fmt: skip
    """Give each segment as it runs, with the bytes that are saved, gathered, and on their way as gradients."""
    gathered, sending = sum(each.lasting for each in accounts), 0
    kept = list(itertools.accumulate(each.kept for each in accounts))
    for action, at in schedule(accounts, lambda each: each.gathered or each.gradients):
        buffers, fetched = weights(accounts[at])
        gathered += buffers * {Action.START_GATHER: 1, Action.FREE: -1}.get(action, 0)
        gathered += fetched * {Action.OPEN: 1, Action.START_FETCH: 1, Action.WAIT_FOR_GATHER: -1}.get(action, 0)
        sending += accounts[at].sent_gradients * {Action.START_REDUCE: 1, Action.WAIT_FOR_REDUCE: -1}.get(action, 0)
        if action is Action.RUN:
            yield accounts[at], saved[at], gathered + kept[at], sending
