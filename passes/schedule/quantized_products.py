"""Join each product with the dequantizing of its weight, so that backward saves the codes and not the values."""

from typing import Any

from torch.fx import Graph, Node, map_arg

from tpcompile.distributed import name_of
from tpcompile.distributed.fallbacks import STILL_SHARDED, Fallback
from tpcompile.ops.float8_blocks import from_float8
from tpcompile.ops.grouped import grouped_product
from tpcompile.ops.quantized import Earlier, dequantize, quantized_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import facts, input_of, layout_of, shape, val
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_view, local_of, op_name, operands, steps_to

_WIDENING = (dequantize, from_float8)


def quantized_products(graph: Graph, setting: Setting) -> Graph:
    if not any(graph.find_nodes(op="call_function", target=op) for op in _WIDENING):
        return graph
    for product in [node for node in graph.nodes if node.target in (aten.linear.default, grouped_product)]:
        (rows, weight, *others), is_linear = operands(product), product.target is aten.linear.default
        if not (chain := steps_to(weight, lambda node: node.target in _WIDENING, _rearranges)):
            continue
        (stored, *scales), emit = operands(chain[0]), Emitter(graph, product)
        earlier: dict[Node, Any] = {node: Earlier(number) for number, node in enumerate([stored, *scales, *chain])}
        steps = name_of(tuple((node.target, *map_arg((node.args, node.kwargs), earlier.__getitem__)) for node in chain))
        with graph.inserting_before(product):
            offsets, own_scales = None if is_linear else others[0], scales[0] if scales else None
            result = emit(quantized_product, rows, stored, steps, shape(product)[-1], is_linear, offsets, own_scales)
            facts(result).placements = facts(product).placements
            facts(result).fallbacks = (*facts(product).fallbacks, *_left_whole(stored, chain))
            if is_linear and (bias := arg(product, "bias")) is not None:
                result = emit(aten.add.Tensor, result, bias)
        product.replace_all_uses_with(result)
    return remove_dead(graph)


def _rearranges(node: Node) -> bool:
    """Whether the op is a view or a cast, or joins a rank's parts of a weight, or pads a stack."""
    return is_view(node) or is_cast(node) or op_name(node) in ("cat", "constant_pad_nd")


def _left_whole(stored: Node, chain: list[Node]) -> tuple[Fallback, ...]:
    """Report a weight of which this rank uses a part, but stores all."""
    if stored.target is not local_of or layout_of(weight := operands(stored)[0]).cut:
        return ()
    uses_a_part = op_name(chain[-1]) in ("slice", "cat") and val(chain[-1]).numel() < val(chain[0]).numel()
    what = f"{input_of(weight).name} stays whole over tp, because its scale blocks cannot be cut. Its work is split."
    return (Fallback(what, STILL_SHARDED),) * uses_a_part
