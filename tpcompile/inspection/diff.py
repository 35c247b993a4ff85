"""Two graphs as aligned rows, by block, with repeated blocks folded."""

import difflib
import itertools
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.distributed import Placement, rng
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
#: Our ops and torch's, in the field's words.
_WORDS = {
    "scaled_dot_product_attention": "attention", "sparse_attention": "attention", "chosen_attention": "attention",
    "head_loss": "head and loss", "head_scores": "head and scores", "cross_entropy_loss": "loss",
    "cross_entropy_rows": "loss", "global_mean": "mean", "wide_embedding": "embedding", "grouped_product": "experts",
    "quantized_product": "4-bit linear", "copy": "copy (f)", "copy_bucket": "copy (f)", "reduce": "reduce (g)",
    "flat_gather": "gather weights", "release": "free weights", "scatter_tokens": "split tokens",
    "gather_tokens": "gather tokens", "exchange_tokens": "tokens ↔ heads", "defer": "deferred logits",
    "_to_copy": "cast", "float8_linear": "float8 linear", "float8_grouped": "float8 experts",
    "float8_factor": "float8 scale", "to_float8": "cast to float8", "float8_block_linear": "float8 linear",
}  # fmt: skip
LEGEND = {
    "replicated, split, partial": "Each rank holds all of the value, a part of it, or one term of its sum.",
    "copy (f), reduce (g)": "Megatron's pair: an all-reduce in backward, and one in forward.",
    "gather weights, free weights": "As in FSDP. Backward gathers them again where they were freed, and averages.",
    "split tokens, gather tokens": "Where sequence or context parallelism begins and ends.",
    "tokens ↔ heads": "Context parallelism's all-to-all.",
    "dispatch, combine": "The all-to-alls that bring tokens to their experts, and back.",
    "head and loss": "The head, fused with the loss, so that the logits never exist whole.",
    "deferred logits": "They are computed only if you read them.",
    "back:": "A collective in backward. Bytes are what this rank puts in.",
}
_KEEPING = (local_of, codes_of, pairs.copy, pairs.leave, dequantize, wide_gradient)
_LOSSES = ("head_loss", "cross_entropy_rows")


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
    #: The op in the field's words, with its layer if it reads a weight.
    label: str
    #: The parameters that it reads, each with the shape in which it gets it.
    weights: tuple[str, ...]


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


def short_path(path: str) -> str:
    """Spell Dynamo's `L['self'].layers[0]` or `._modules['0']` as `named_modules` does."""
    path = re.sub(r"^L\['args'\]\[\d\]|^L\['\w+'\]|(\.forward)?(\.__self__)?\.inner(?=\.__self__)", "", path)
    path = re.sub(r"(\.__dict__\[._modules.\]|\._modules)(?=\[)|\.__self__", "", path)
    return re.sub(r"\['?([^]']+)'?\]", r".\1", path).lstrip(".")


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


def _layer(path: str) -> str:
    """Return the end of a module's path that tells it apart, without PEFT's wrappers: `q_proj`, or `q_proj.lora_A`."""
    found = re.search(r"[^.]+\.lora_\w+|[^.]+(?=(\.base_layer)+$)|[^.]+$", path)
    return found[0] if found else ""


def spelled_shape(value: Tensor) -> str:
    dtype = str(value.dtype).removeprefix("torch.")
    return f"{_DTYPES.get(dtype, dtype)}{sizes(value)}".replace(" ", "")


def _op(node: Node, collectives: Mapping[Node, list[Collective]]) -> Op:
    has_value = val(node) is not None and node.target not in (flat.flat_gather, deferred.defer)
    value = tensor_val(node) if has_value else None
    shape = spelled_shape(value) if isinstance(value, Tensor) else ""
    modules = origin(node).modules
    target = args_of(node)[2] if node.target is rng.with_rank_rng else node.target
    name = getattr(getattr(target, "overloadpacket", target), "__name__", str(target))
    module, label = short_path(modules[-1].path) if modules else "", _WORDS.get(name, name)
    read = {weight_in(each): each for each in node.all_input_nodes if is_tensor(each)}
    weights = tuple(f"{weight} {sizes(val(each))}" for weight, each in read.items() if weight)
    if weights and (is_product(node) or label == "embedding") and module:
        label += f" · {_layer(module)}"
    return Op(
        node.name,
        name,
        str(max(facts(node).placements.values(), key=list(Placement).index, default="")),
        shape,
        module,
        origin(node).source,
        tuple(dict.fromkeys(source.name for source in _shown_inputs(node))),
        tuple(collectives.get(node, ())),
        label,
        weights,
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
    keys = list({**left, **right})
    paths = {last: path for last, path in keys if path}
    for key in keys:
        rows = _with_fused(_aligned(left.get(key, []), right.get(key, []), collectives))
        first = "before the blocks" if len(keys) > 1 else "the model"
        follows = "the blocks" if key[0] == next(reversed(paths), None) else paths.get(key[0])
        title = key[1] or (f"after {follows}" if key[0] else first)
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
                same = (old.shape, old.kind or "replicated") == (new.shape, new.kind or "replicated")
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
