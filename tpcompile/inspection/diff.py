"""Two graphs as aligned rows, by block, with repeated blocks folded."""

import difflib
import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.distributed import Placement
from tpcompile.inspection.labels import endings, op_of, short_path, word_for
from tpcompile.inspection.traffic import Collective
from tpcompile.ops import flat, pairs
from tpcompile.ops.quantized import dequantize
from tpcompile.ops.wide import wide_gradient
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.facts import facts, input_of, is_tensor, origin, tensor_val, val
from tpcompile.passes.ir.graph import args_of, is_cast, is_view, local_of, operands
from tpcompile.passes.memory.costs import sizes
from tpcompile.passes.rules.table import is_product
from tpcompile.passes.schedule.float8_products import codes_of, scales_of
from tpcompile.tensors import deferred

_DTYPES = {
    "float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "f8", "int64": "i64",
    "int32": "i32",
}  # fmt: skip
_KEEPING = (local_of, codes_of, pairs.copy, pairs.leave, dequantize, wide_gradient)
_LOSSES = ("head_loss", "cross_entropy_rows")


@dataclass(frozen=True)
class Op:
    """One node, as it is shown."""

    id: str
    op: str
    #: "partial" or "split" if it is that over any axis, and else "replicated"; empty before the rewrite.
    kind: str
    shape: str
    module: str
    source: str
    inputs: tuple[str, ...]
    collectives: tuple[Collective, ...]
    #: The op in the field's words, with its layer if it reads a weight.
    label: str
    #: The parameters that it reads, each with the shape in which it gets it.
    weights: tuple[str, ...]
    #: `kind` with its axes, as in "partial tp, split cp". Empty for a value that all ranks hold whole.
    placement: str
    #: Whether backward runs it again.
    is_repeated: bool
    #: For a product with a weight: its module, or the weight if that module has several such.
    layer: str = ""


@dataclass(frozen=True)
class Known:
    """What is known of the nodes of both graphs."""

    collectives: Mapping[Node, list[Collective]]
    placements: Mapping[Node, Mapping[str, Placement]]
    repeated: Set[Node]


@dataclass(frozen=True)
class Row:
    #: "kept", "changed", "inserted", "removed" or "fused".
    status: str
    before: Op | None
    after: Op | None
    #: For a fused op, the row that does its work.
    into: int | None = None


@dataclass
class Section:
    title: str
    rows: list[Row]
    #: The titles of all the blocks that look like this one.
    repeats: list[str] = field(default_factory=list)

    @property
    def collectives(self) -> list[Collective]:
        return [each for row in self.rows if row.after for each in row.after.collectives]


def _is_shown(node: Node) -> bool:
    hidden = (operator.getitem, flat.Block, flat.Block.prefetch, local_of, wide_gradient, codes_of, scales_of)
    return node.op == "call_function" and node.target not in hidden


def _shown_inputs(node: Node) -> list[Node]:
    found = []
    for source in node.all_input_nodes:
        found += (
            [source]
            if _is_shown(source)
            else _shown_inputs(source)
            if source.target in (operator.getitem, wide_gradient)
            else []
        )
    return found


def weight_in(node: Node) -> str | None:
    """Return the name of the parameter that a value is a view, cast or copy of."""
    if node.op == "placeholder":
        return input_of(node).name if input_of(node).kind == "weight" else None
    if node.target is operator.getitem and (maker := operands(node)[0]).target in (flat.flat_gather, pairs.copy_bucket):
        given = operands(maker)[args_of(node)[1] + (maker.target is flat.flat_gather) :]
        return weight_in(given[0]) if given else None  # a receiver is no weight
    keeps = is_view(node) or is_cast(node) or node.target in _KEEPING
    return weight_in(operands(node)[0]) if keeps else None


def spelled_shape(value: Tensor) -> str:
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{_DTYPES.get(dtype, dtype)}{sizes(value)}".replace(" ", "")


def _module(node: Node) -> str:
    return short_path(origin(node).modules[-1].path) if origin(node).modules else ""


def _weights(node: Node) -> dict[str, Node]:
    return {name: each for each in node.all_input_nodes if is_tensor(each) and (name := weight_in(each))}


def _layers(nodes: list[Node]) -> dict[Node, str]:
    """Return the module of each product with a weight, or that weight where its module has several."""
    products = (node for node in nodes if is_product(node) or word_for(node) == "embedding")
    read = ((node, [(val(each).ndim > 1, name) for name, each in _weights(node).items()]) for node in products)
    weights = {node: max(found, key=operator.itemgetter(0))[1] for node, found in read if found}  # and not its bias
    counts = Counter(module for module, _ in {(_module(node), name) for node, name in weights.items()})
    return {node: (counts[_module(node)] == 1 and _module(node)) or name for node, name in weights.items()}


def _op(node: Node, known: Known) -> Op:
    has_value = val(node) is not None and node.target not in (flat.flat_gather, pairs.copy_bucket, deferred.defer)
    value = tensor_val(node) if has_value else None
    placements, sent = known.placements.get(node, {}), tuple(known.collectives.get(node, ()))
    unsplit = Placement.REPLICATED if has_value and facts(node).placements else ""
    return Op(
        node.name,
        op_of(node),
        str(max(placements.values(), key=list(Placement).index, default=unsplit)),
        spelled_shape(value) if isinstance(value, Tensor) else "",
        _module(node),
        origin(node).source,
        tuple(dict.fromkeys(source.name for source in _shown_inputs(node))),
        sent,
        word_for(node),
        tuple(f"{weight} {sizes(val(each))}" for weight, each in _weights(node).items()),
        ", ".join(f"{kind} {axis}" for axis, kind in placements.items()),
        node in known.repeated or any(each.repeated for each in sent),
    )


def diff(before: Graph, after: Graph, known: Known) -> list[Section]:
    """Align two graphs block by block."""
    shown = [[node for node in graph.nodes if _is_shown(node)] for graph in (before, after)]
    blocks = find_blocks([*shown[0], *shown[1]])

    def runs(nodes: list[Node]) -> dict[tuple[str, str], list[Node]]:
        """Group nodes by block. What lies between blocks is named by the block before it."""
        found: dict[tuple[str, str], list[Node]] = {}
        last = ""
        for block, members in itertools.groupby(nodes, lambda node: block_of(node, blocks)):
            last = block[-1].key if block else last
            found.setdefault((last, short_path(block[-1].path) if block else ""), []).extend(members)
        return found

    left, right = map(runs, shown)
    sections: dict[str, Section] = {}
    keys = list({**left, **right})
    paths = {last: path for last, path in keys if path}
    for key in keys:
        rows = _with_fused(_aligned(left.get(key, []), right.get(key, []), known))
        first = "before the blocks" if len(keys) > 1 else "the model"
        follows = "the blocks" if key[0] == next(reversed(paths), None) else paths.get(key[0])
        title = key[1] or (f"after {follows}" if key[0] else first)
        ops = [op for row in rows for op in (row.before, row.after)]
        looks = repr([op and (op.op, op.placement, op.shape, op.collectives, op.is_repeated) for op in ops])
        sections.setdefault(looks, Section(title, rows)).repeats.append(title)
    return list(sections.values())


def _aligned(before: list[Node], after: list[Node], known: Known) -> list[Row]:
    layers = _layers([*before, *after])
    ends = endings(layers.values())

    def shown(node: Node) -> Op:
        op = _op(node, known)
        return replace(op, label=f"{op.label} · {ends[layers[node]]}", layer=layers[node]) if node in layers else op

    ops = [list(map(shown, nodes)) for nodes in (before, after)]
    keys = [
        [(origin(n).serial, op.op) for n, op in zip(*pair, strict=True)]
        for pair in zip((before, after), ops, strict=True)
    ]
    rows = []
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        if tag == "equal":
            for old, new in zip(ops[0][a:a_end], ops[1][b:b_end], strict=True):
                same = (old.shape, old.placement) == (new.shape, new.placement)
                same &= old.weights == new.weights or old.op in ("flat_gather", "copy_bucket")
                rows.append(Row("kept" if same else "changed", old, new))
            continue
        # A node that became other ops pairs with the loss or product among them, or else the last that sends nothing.
        heirs = {}
        for at in range(a, a_end):
            made = [i for i in range(b, b_end) if keys[1][i][0] == keys[0][at][0]]
            main = [i for i in made if ops[1][i].op in _LOSSES or (ops[1][i].weights and is_product(after[i]))]
            heirs[at] = max(main or [i for i in made if not ops[1][i].collectives], default=None)
        paired = {heir: at for at, heir in heirs.items() if heir is not None}
        rows += [Row("removed", ops[0][at], None) for at in heirs if at not in paired.values()]
        rows += [
            Row("changed", ops[0][paired[i]], ops[1][i]) if i in paired else Row("inserted", None, ops[1][i])
            for i in range(b, b_end)
        ]
    return rows


def _with_fused(rows: list[Row]) -> list[Row]:
    """Mark the removed ops that led to a fused loss."""
    for into, loss in enumerate(rows):
        if loss.before and loss.after and loss.after.op == "head_loss":
            read = set(loss.before.inputs)
            for at, row in reversed(list(enumerate(rows))):
                if row.before and row.before.id in read and row.status == "removed":
                    rows[at] = replace(row, status="fused", into=into)
                    read.update(row.before.inputs)
    return rows
