"""Two graphs as aligned rows, by block, with repeated blocks folded."""

import difflib
import itertools
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.distributed import Placement
from tpcompile.inspection.costs import sizes
from tpcompile.inspection.traffic import Collective
from tpcompile.ops import flat
from tpcompile.passes.ir.blocks import block_of, find_blocks
from tpcompile.passes.ir.facts import facts, origin, tensor_val, val
from tpcompile.passes.ir.graph import local_of, op_name

_DTYPES = {"float32": "f32", "float64": "f64", "float16": "f16", "bfloat16": "bf16", "int64": "i64", "int32": "i32"}


@dataclass(frozen=True)
class Op:
    """One node, as it is shown."""

    id: str
    op: str
    #: "replicated", "split" or "partial"; empty before the rewrite.
    kind: str
    shape: str
    module: str
    source: str
    inputs: tuple[str, ...]
    collectives: tuple[Collective, ...]


@dataclass(frozen=True)
class Row:
    #: "kept", "changed", "inserted" or "removed".
    status: str
    before: Op | None
    after: Op | None


@dataclass
class Section:
    title: str
    rows: list[Row]
    #: The titles of all the blocks that look like this one.
    repeats: list[str] = field(default_factory=list)


def short_path(path: str) -> str:
    """Spell Dynamo's `L['self'].layers[0]` or `._modules['0']` as `named_modules` does."""
    path = re.sub(r"^L\['\w+'\](\.__self__|\[0\])?|\._modules(?=\[)|\.inner\.__self__", "", path)
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).lstrip(".")


def _is_shown(node: Node) -> bool:
    hidden = (operator.getitem, flat.Block, flat.Block.prefetch, local_of)
    return node.op == "call_function" and node.target not in hidden


def _shown_inputs(node: Node) -> list[Node]:
    found = []
    for source in node.all_input_nodes:
        found += [source] if _is_shown(source) else _shown_inputs(source) if source.target is operator.getitem else []
    return found


def _op(node: Node, collectives: Mapping[Node, list[Collective]]) -> Op:
    value = tensor_val(node) if val(node) is not None and node.target is not flat.flat_gather else None
    dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else ""
    shape = f"{_DTYPES.get(dtype, dtype)}{sizes(value)}".replace(" ", "") if isinstance(value, Tensor) else ""
    modules = origin(node).modules
    return Op(
        node.name,
        op_name(node) or getattr(node.target, "__name__", str(node.target)).strip("_"),
        str(max(facts(node).placements.values(), key=list(Placement).index, default="")),
        shape,
        short_path(modules[-1].path) if modules else "",
        origin(node).source,
        tuple(dict.fromkeys(source.name for source in _shown_inputs(node))),
        tuple(collectives.get(node, ())),
    )


def diff(before: Graph, after: Graph, collectives: Mapping[Node, list[Collective]]) -> list[Section]:
    """Align two graphs block by block. `collectives` are those of both graphs' nodes."""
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
    for key in {**left, **right}:
        rows = _aligned(left.get(key, []), right.get(key, []), collectives)
        title = key[1] or ("after the blocks" if key[0] else "before the blocks" if len(right) > 1 else "the model")
        ops = [op for row in rows for op in (row.before, row.after)]
        looks = repr([op and (op.op, op.kind, op.shape, op.collectives) for op in ops])
        sections.setdefault(looks, Section(title, rows)).repeats.append(title)
    return list(sections.values())


def _aligned(before: list[Node], after: list[Node], collectives: Mapping[Node, list[Collective]]) -> list[Row]:
    ops = [[_op(node, collectives) for node in nodes] for nodes in (before, after)]
    keys = [
        [(origin(n).serial, op.op) for n, op in zip(*pair, strict=True)]
        for pair in zip((before, after), ops, strict=True)
    ]
    rows = []
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes():
        if tag == "equal":
            for old, new in zip(ops[0][a:a_end], ops[1][b:b_end], strict=True):
                same = old.shape == new.shape and (old.kind or "replicated") == (new.kind or "replicated")
                rows.append(Row("kept" if same else "changed", old, new))
            continue
        # A node that became another op pairs with the last node made from it that sends nothing.
        heirs = {
            at: next(
                (i for i in reversed(range(b, b_end)) if keys[1][i][0] == keys[0][at][0] and not ops[1][i].collectives),
                None,
            )
            for at in range(a, a_end)
        }
        paired = {heir: at for at, heir in heirs.items() if heir is not None}
        rows += [Row("removed", ops[0][at], None) for at in heirs if at not in paired.values()]
        rows += [
            Row("changed", ops[0][paired[i]], ops[1][i]) if i in paired else Row("inserted", None, ops[1][i])
            for i in range(b, b_end)
        ]
    return rows
