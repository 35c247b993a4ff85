"""What each segment of a graph costs one rank: matrix work, and the memory that it saves, gathers and passes through.

Inductor is modelled, and not run. Products, attention, collectives and random ops write their results. Other ops fuse,
and backward makes their results again wherever their operands are less to save.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.compat.dispatch import FakeTensorMode, without_autocast
from tpcompile.distributed import rng
from tpcompile.ops import chunks, flat, loss, pairs, scaling
from tpcompile.ops.float8 import float8_grouped, float8_linear
from tpcompile.ops.float8_blocks import float8_block_linear
from tpcompile.ops.gathered import slice_of
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.head_loss import head_loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.ops.quantized import quantized_product
from tpcompile.ops.staging import BlockSpec
from tpcompile.ops.wide import wide_gradient
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import facts, input_of, layout_of, needs_grad, origin, tensor_val, val
from tpcompile.passes.ir.graph import (
    Opaque,
    arg,
    args_of,
    describe,
    heads_of,
    is_cast,
    is_random,
    is_selective,
    op_name,
    operands,
    pair_of,
    runs_foreign_code,
)
from tpcompile.passes.memory.costs import Effect, effect_of, nbytes, sizes, tensors_in
from tpcompile.passes.rules.kinds import Dims
from tpcompile.passes.rules.table import rule_for
from tpcompile.passes.schedule.checkpoints import own_inputs
from tpcompile.passes.schedule.tiles import TILES
from tpcompile.passes.stages.chunks import Chunks
from tpcompile.tensors import pieces, streaming
from tpcompile.tensors.coded import CODE

_IN_8_BITS = (float8_linear, float8_block_linear, float8_grouped)
_GPU = torch.device("cuda")
#: The temporaries of a segment's backward, in units of its largest value: that value's gradient, those of its operands,
#: and the stream's. They are the most that the mock GPU's allocator has shown, which was for gated MLPs with adapters.
_WORKING, _WORKING_IN_FULL = 3.75, 5
#: Attention has up to this much more for its largest value, which shows once the MLP is in tiles.
_BESIDE_TILES = 1.25


@dataclass(frozen=True)
class Slice:
    """A weight's tp slice on a pipeline, which is gathered once for all micro-batches. Sizes are in bytes."""

    name: str
    #: Segments share a weight's slice if they gather alike, which this tells.
    gather: Hashable
    #: The stage that stores it, and whether that gathers or casts it into memory of its own.
    stage: int
    is_copy: bool
    nbytes: int
    #: Its gradient: as backward gives it, as micro-batches add up, and as it is sent over dp.
    gradient: int
    summed: int
    sent: int


@dataclass
class Account:
    """The figures of one segment. Work is in multiplications, and the rest in bytes."""

    #: The block that it is in, if any.
    block: str
    nodes: list[Node] = field(repr=False)
    #: Of forward. `attention` is the part of `work` in attention kernels, hidden tiles included.
    work: int = 0
    attention: int = 0
    #: Backward's products, and the work of forward that it repeats. Attention is left out of both.
    backward: int = 0
    repeated: int = 0
    #: The part of all those that is in float8.
    in_8_bits: int = 0
    #: What is kept for backward, and what a checkpoint makes again there.
    saved: int = 0
    recomputed: int = 0
    #: All results that are written, the largest of them, and what one op needs for itself, such as a loss's chunk.
    written: int = 0
    largest: int = 0
    scratch: int = 0
    #: The largest 4-bit weight's values, which its product makes in forward and again in backward. In float8, the
    #: transposed codes of all its weights.
    dequantized: int = 0
    #: How much less than `recomputed` and `working` its backward has been seen to need.
    spared: int = 0
    #: The weights that are gathered over dp in forward, those kept for backward, and those gathered again there.
    gathered: int = 0
    kept: int = 0
    regathered: int = 0
    #: Those that stay gathered from call to call, and are not among the three above.
    lasting: int = 0
    #: Their gradients: as backward gives them, as they are sent, and this rank's pieces.
    full_gradients: int = 0
    sent_gradients: int = 0
    gradients: int = 0
    #: With offloading: its pieces that come from the host in forward and in backward, and the gradients that go there.
    fetched: int = 0
    refetched: int = 0
    offloaded_gradients: int = 0
    #: What comes back of the gradients that those are added to: an earlier micro-batch's, or a tied weight's.
    added_to: int = 0
    #: The part of `saved` that could wait in the host's memory.
    sendable: int = 0
    #: The ops whose matrix work, if they have any, is not known.
    uncounted: list[str] = field(default_factory=list)
    #: Whether the largest value is several side by side, as a joined gate and up are. It then counts half.
    is_joined: bool = False
    #: On a pipeline: the stage that runs it, and the weights that it reads, which no figure above counts.
    stage: int = 0
    slices: tuple[Slice, ...] = ()
    #: There, what it passes to later chunks, and its results of the graph, which every stage gets.
    passed: int = 0
    shared: int = 0

    def sent(self) -> "Account":
        """Return the account with that part on the host. In backward the next block's comes back too."""
        return replace(self, saved=self.saved - self.sendable, recomputed=self.recomputed + 2 * self.sendable)

    @property
    def working(self) -> int:
        """The temporaries of its backward."""
        return int(self.largest * (_WORKING_IN_FULL if self.repeated else _WORKING) / (1 + self.is_joined))


@dataclass(eq=False)
class _Memory:
    nbytes: int
    maker: Account | None
    #: For the result of a fused op: its operands.
    sources: "list[_Memory] | None" = None
    #: For rows that backward gathers or picks again: what is saved in their place.
    instead: "list[_Memory] | None" = None
    is_tiled: bool = False


def accounts_of(graph: Graph, fuses: bool, effects: dict[Any, Effect]) -> list[Account]:
    """Without `fuses`, autograd saves as in uncompiled code. `effects` remembers calls, since blocks repeat."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    blocks, ledger = find_blocks(nodes), _Ledger(graph, fuses, effects)
    members: dict[Hashable, list[Node]] = {}
    for node in nodes:  # those of `flat_shard` have no segment, and go with the next node that has one
        members.setdefault(None, []).append(node)
        if facts(node).segment is not None:
            members.setdefault(facts(node).segment, []).extend(members.pop(None))
    found = []
    with FakeTensorMode(), torch.enable_grad(), without_autocast():
        runs = sorted(members.values(), key=operator.itemgetter(0))
        if list(members) == [None]:
            runs = [list(run) for _, run in itertools.groupby(nodes, lambda node: block_of(node, blocks))]
        for run in runs:
            inner = [node for node in run if facts(node).segment is not None] or run
            block = block_of(inner[len(inner) // 2], blocks)
            found.append(ledger.account(Account(block[-1].path if block else "", run)))
    if any(own.slices for own in found):
        _place_on_stages(found, Chunks(subgraph({}, graph.nodes)))
    return found


def _place_on_stages(accounts: list[Account], plan: Chunks) -> None:
    """A segment that needs no weight, and so is in no chunk, goes with the one before it."""
    stages = {facts(node).segment: plan.chunks[at].stage for node, at in plan.makers.items()}
    by_segment, stage = {facts(own.nodes[-1]).segment: own for own in accounts}, plan.chunks[0].stage
    for segment, own in by_segment.items():
        own.stage = stage = stages.get(segment, stage)
    for node in (node for chunk in plan.chunks for node in chunk.outputs):
        own, size = by_segment.get(facts(node).segment, accounts[-1]), sum(map(nbytes, tensors_in(val(node))))
        own.shared += size * (node in plan.shared)
        own.passed += size * (node not in plan.shared)


class _Ledger:
    def __init__(self, graph: Graph, fuses: bool, effects: dict[Any, Effect]) -> None:
        self.fuses, self.effects = fuses, effects
        self.memories: dict[Node, list[_Memory]] = {}
        self.saved: set[_Memory] = set()
        for node in graph.find_nodes(op="placeholder"):
            self._new(node, None, is_free=input_of(node).kind != "data")

    def _new(self, node: Node, maker: Account | None, is_free: bool = False) -> None:
        self.memories[node] = [_Memory(nbytes(each) * (not is_free), maker) for each in tensors_in(val(node))]

    def account(self, own: Account) -> Account:
        #: What a checkpoint makes again, and what a selective one does unless that is saved after all.
        self.remade, self.cheap, self.own = set[_Memory](), set[_Memory](), own
        #: What fused ops save, with whether they are in a checkpoint. That is settled once products have saved theirs.
        self.wanted: list[tuple[_Memory, bool]] = []
        #: The largest value of the nodes that run in tiles, and the bytes that the segment both makes and saves.
        self.largest_tiled = self.made = 0
        #: The bytes of the values that are taken apart by their features. Heads' halves do not count.
        self.sliced: set[int] = set()
        for node in own.nodes:
            self._visit(node)
        for memory, in_checkpoint in self.wanted:
            roots = self._roots(memory)
            is_less = sum(root.nbytes for root in roots) <= memory.nbytes
            self._keep(roots if is_less else [memory], in_checkpoint)
        again = (self.remade | self.cheap) - self.saved
        own.recomputed = sum(memory.nbytes for memory in again if not memory.is_tiled)
        inner = [node for node in own.nodes if facts(node).segment is not None]
        inputs = [nbytes(val(each)) for each in own_inputs(inner)]
        if self.largest_tiled:  # the largest of the rest may be the stream, which no product writes if it is in fp32
            own.largest = max([own.largest, *inputs])
        own.is_joined |= own.largest in self.sliced
        if self.largest_tiled:  # a tile's backward and that of the rest take turns
            remade, is_joined = sum(each.nbytes for each in again if each.is_tiled), self.largest_tiled in self.sliced
            tile = replace(own, recomputed=remade // TILES, largest=self.largest_tiled // TILES, is_joined=is_joined)
            rest = replace(own, largest=int(_BESIDE_TILES * own.largest))
            own = max(rest, tile, key=lambda part: part.recomputed + part.working)
        own.sendable = min(own.saved, self.made + sum(inputs))
        return own.sent() if any(origin(node).is_on_host for node in inner) else own

    def _roots(self, memory: _Memory) -> set[_Memory]:
        """Return what else must be kept, for backward to make this value again."""
        roots, seen, frontier = set(), self.saved | self.remade, [memory]
        while frontier:
            if (each := frontier.pop()) not in seen:
                seen.add(each)
                if each.sources is not None and each.maker is self.own:
                    frontier += each.sources
                else:
                    roots.add(each)
        return roots

    def _keep(self, memories: Iterable[_Memory], in_checkpoint: bool = False) -> None:
        for memory in set(memories) - self.saved:
            if in_checkpoint:
                self.remade.add(memory)
            else:
                self.saved.add(memory)
                self.own.saved += memory.nbytes
                self.made += memory.nbytes * (memory.maker is self.own)

    def _visit(self, node: Node) -> None:
        own, given = self.own, [memory for source in node.all_input_nodes for memory in self.memories[source]]
        if node.target is operator.getitem and len(given) == len(val(operands(node)[0])):
            self.memories[node] = [given[args_of(node)[1]]]
        elif facts(node).eager and node.target is not rng.with_rank_rng and not isinstance(node.target, Opaque):
            self._new(node, own, is_free=node.target in (flat.flat_gather, slice_of, scaling.scales_of))
            if node.target is flat.flat_gather:
                self._gather(node)
            elif node.target is slice_of:
                own.lasting += _held_bytes(node)
            elif node.target in (head_loss, head_scores):
                self._head(node, given)
        elif node.target is wide_gradient:
            self.memories[node] = given[:1]
        elif (pair := pair_of(node)) and pair.aliases:  # on fake tensors it would copy
            self.memories[node] = [memory for source in operands(node) for memory in self.memories[source]]
        else:
            self._call(node, given)

    def _call(self, node: Node, given: list[_Memory]) -> None:
        own, effect, rule = self.own, effect_of(node, self.effects), rule_for(node)
        is_product = bool(effect.multiplications) or (isinstance(rule, Dims) and rule.product)
        is_foreign = runs_foreign_code(node) or heads_of(node) is not None
        is_written = is_product or is_foreign or bool(pair_of(node)) or is_random(node) or facts(node).eager
        is_tiled = origin(node).tiled is not None
        made = [_Memory(size, own, is_tiled=is_tiled) for size in effect.nbytes[len(given) :]]
        for memory in made if self.fuses else ():
            is_of_weights = not any(each.nbytes for each in given)  # a weight's cast is saved, and not made again
            memory.sources = None if is_written or (is_of_weights and is_cast(node)) else given
            if node.target is pairs.gather_tokens or op_name(node) == "index":
                memory.instead = given
            elif is_cast(node) or op_name(node) == "masked_fill":
                memory.instead = given[0].instead
        every = given + made
        self.memories[node] = results = [every[at] for at in effect.results]
        if is_written:
            passed = [memory.nbytes for memory in (*given, *results) if memory.maker is not None]
            own.written += sum(passed)
            if is_tiled:
                self.largest_tiled = max(self.largest_tiled, *passed, 0)
            else:
                own.largest = max(own.largest, *passed, 0)
        self._count(node, effect.multiplications, isinstance(rule, Dims) and rule.attention)
        if is_foreign and not effect.multiplications and (not isinstance(rule, Dims) or rule.product):
            own.uncounted.append(describe(node))
        own.is_joined |= node.target is grouped_product
        if (
            op_name(node) == "slice"
            and val(node).ndim < 4
            and 2 * sizes(val(node))[-1] <= sizes(val(operands(node)[0]))[-1]
        ):
            self.sliced.add(nbytes(val(operands(node)[0])))
        if node.target is quantized_product:
            rows, offsets = val(arg(node, "rows")), arg(node, "offsets")
            matrices = 1 if offsets is None else len(val(offsets))
            size = matrices * sizes(rows)[-1] * sizes(val(node))[-1] * val(node).itemsize
            own.dequantized = max(own.dequantized, size)
            own.is_joined |= offsets is not None
        elif node.target in _IN_8_BITS:
            own.dequantized += nbytes(val(operands(node)[3 if node.target is float8_linear else 1]))
            own.is_joined |= node.target is float8_grouped
        self._save(node, [every[at] for at in effect.saved], is_product, is_written)

    def _save(self, node: Node, saved: list[_Memory], is_product: bool, is_written: bool) -> None:
        checkpoint = origin(node).checkpoint
        if self.fuses and is_selective(node):  # even products' operands are made again
            self.cheap.update(saved if is_written else ())
            self.wanted += [(each, False) for memory in saved for each in memory.instead or [memory]]
            return
        if checkpoint is not None:
            outside = (source for source in node.all_input_nodes if origin(source).checkpoint != checkpoint)
            self._keep(memory for source in outside for memory in self.memories[source])
            self._keep(self.memories[node] if is_selective(node) and (is_product or pair_of(node)) else ())
        for memory in saved:
            if not self.fuses or is_written:
                again = node.target in (grouped_product, float8_grouped) or (checkpoint is None and is_product)
                self._keep((again and memory.instead) or [memory], checkpoint is not None)
            else:
                self.wanted.append((memory, checkpoint is not None))

    def _count(self, node: Node, work: int, attends: bool) -> None:
        own, is_repeated = self.own, origin(node).checkpoint is not None and not is_selective(node)
        own.work, own.attention = own.work + work, own.attention + work * attends
        if not attends:
            factors = [each for each in node.all_input_nodes if tensor_val(each).ndim > 1] if work else []
            own.backward += work * min(2, sum(map(needs_grad, factors)))
            own.repeated += work * is_repeated
            if node.target in _IN_8_BITS:  # but for the gradient of a stack
                gradients = factors[:1] if node.target is float8_grouped else factors
                own.in_8_bits += work * (1 + is_repeated + sum(map(needs_grad, gradients)))

    def _head(self, node: Node, given: list[_Memory]) -> None:
        own, parts = self.own, list(map(val, arg(node, "operands")))
        for x, head in zip(parts[::2], parts[1::2], strict=False):
            work = sizes(x)[0] * math.prod(sizes(head))
            own.work += work
            own.backward += work * (x.requires_grad + head.requires_grad + (node.target is head_scores))
        own.scratch = min(sizes(parts[0])[0], chunks.chunk_rows(_GPU)) * sizes(parts[1])[0] * parts[0].itemsize
        if node.target is head_scores:
            self._keep(given)
        else:  # it forms its gradients in forward
            own.saved += sum(math.prod(sizes(t)) * loss.work_dtype(t).itemsize for t in parts if t.requires_grad)

    def _gather(self, node: Node) -> None:
        own, (block, *parameters) = self.own, operands(node)
        spec = args_of(block)[0]
        ranks = spec.axes.dp.size
        if spec.axes.pp.size > 1:
            own.slices += tuple(_slices(spec, parameters, val(node)))
            return
        for at, (parameter, weight, layout) in enumerate(zip(parameters, val(node), spec.layouts, strict=False)):
            size, stored = nbytes(weight) * spec.gathers, layout.piece_numel * val(parameter).itemsize
            fetched = (layout.piece_numel if at in spec.coded else stored) * (spec.is_offloaded and not spec.lasts)
            own.fetched, own.refetched = own.fetched + fetched, own.refetched + fetched * spec.regathered[at]
            own.lasting, size = own.lasting + size * spec.lasts, size * (not spec.lasts)
            own.gathered, own.regathered = own.gathered + size, own.regathered + size * spec.regathered[at]
            own.kept += size * (at in spec.kept)
            if needs_grad(parameter):
                sent = pieces.summed_in(val(parameter).dtype, spec.reduce_dtype)
                is_sent_as_made = at in spec.received or (at in spec.alone and weight.dtype == sent)
                is_sent_as_made |= spec.is_offloaded and ranks == 1 and weight.dtype == val(parameter).dtype
                own.full_gradients += nbytes(weight) * (not is_sent_as_made)
                own.sent_gradients += layout.piece_numel * sent.itemsize * ranks * (ranks > 1)
                own.gradients += stored
                own.offloaded_gradients += stored * spec.is_offloaded
                own.added_to += min(stored, streaming.FETCHED_EARLY) * spec.is_offloaded


def _slices(spec: BlockSpec, parameters: list[Node], weights: list[Tensor]) -> Iterator[Slice]:
    for at, (parameter, weight, layout) in enumerate(zip(parameters, weights, spec.layouts, strict=False)):
        stored, elements = val(parameter).dtype, weight.numel() * needs_grad(parameter)
        made = spec.receiver_dtype(stored) if at in spec.received else weight.dtype
        summed, sent = (elements * pieces.summed_in(each, spec.reduce_dtype).itemsize for each in (made, stored))
        key = input_of(parameter).name, (spec.kept, spec.is_last, len(parameters))
        sent *= spec.axes.dp.size > 1
        is_copy = spec.gathers or weight.dtype not in (stored, CODE)
        yield Slice(*key, layout.stage, is_copy, nbytes(weight), elements * made.itemsize, summed, sent)


def _held_bytes(read: Node) -> int:
    """Return what `gathered` holds for this read of a weight, unless that is the piece or an earlier read has it."""
    weight, dtype = args_of(read)
    is_first = read is min(user for user in weight.users if user.target is slice_of and user.args[1] == dtype)
    is_copy = layout_of(weight).axes.dp.size > 1 or dtype not in (val(weight).dtype, CODE)
    return nbytes(val(read)) * (is_first and is_copy)
