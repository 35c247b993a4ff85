"""Join each linear with the dequantizing of its weight, so that backward saves the codes and not the values."""

from torch.fx import Graph, Node

from tpcompile.distributed import name_of
from tpcompile.distributed.fallbacks import STILL_SHARDED, Fallback
from tpcompile.ops.quantized import dequantize, quantized_product
from tpcompile.passes.ir import Emitter, Setting, remove_dead
from tpcompile.passes.ir.facts import facts, input_of, layout_of, shape, val
from tpcompile.passes.ir.graph import arg, aten, is_cast, is_view, local_of, op_name, operands


def quantized_products(graph: Graph, setting: Setting) -> Graph:
    if not graph.find_nodes(op="call_function", target=dequantize):
        return graph
    for linear in graph.find_nodes(op="call_function", target=aten.linear.default):
        if not (chain := _from_codes(arg(linear, "weight"))):
            continue
        stored, emit = operands(chain[0])[0], Emitter(graph, linear)
        steps = name_of(tuple((node.target, node.args[1:], dict(node.kwargs)) for node in chain))
        with graph.inserting_before(linear):
            result = emit(quantized_product, arg(linear, "input"), stored, steps, shape(linear)[-1], True)
            facts(result).placements, facts(result).fallbacks = facts(linear).placements, _left_whole(stored, chain)
            if (bias := arg(linear, "bias")) is not None:
                result = emit(aten.add.Tensor, result, bias)
        linear.replace_all_uses_with(result)
    return remove_dead(graph)


def _from_codes(weight: Node) -> list[Node]:
    """Return a `dequantize` and its views and casts up to the weight, or else nothing."""
    chain = [weight]
    while (first := chain[0]).target is not dequantize:
        if not (is_view(first) or is_cast(first)) or len(operands(first)) != 1:
            return []
        chain.insert(0, operands(first)[0])
    return chain


def _left_whole(stored: Node, chain: list[Node]) -> tuple[Fallback, ...]:
    """Report a weight of which this rank uses a part, but stores all."""
    if stored.target is not local_of or layout_of(weight := operands(stored)[0]).cut:
        return ()
    uses_a_part = op_name(chain[-1]) == "slice" and val(chain[-1]).numel() < val(operands(chain[-1])[0]).numel()
    what = f"{input_of(weight).name} stays whole over tp, because its scale blocks cannot be cut. Its work is split."
    return (Fallback(what, STILL_SHARDED),) * uses_a_part
