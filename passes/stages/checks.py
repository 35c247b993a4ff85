"""Checks of a batch's labels and token ids that every stage runs. Else one would raise, and the others wait for it."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tpcompile.ops import loss
from tpcompile.ops.head_scores import head_scores
from tpcompile.passes.ir import Emitter, remove_dead
from tpcompile.passes.ir.emitter import subgraph
from tpcompile.passes.ir.facts import is_mutated, needs_grad, shape, val
from tpcompile.passes.ir.graph import arg, aten, is_random, is_weight, runs_foreign_code


def index_checks(dense: Graph) -> Graph:
    """Return a graph of the same inputs that only checks. It leaves out a GPU's, whose assert ends the job anyway."""
    plain: dict[Node, None] = {}
    for node in (node for node in dense.nodes if node.op != "output" and val(node) is not None):
        is_pure = not (is_weight(node) or needs_grad(node) or is_mutated(node) or is_random(node))
        if is_pure and not runs_foreign_code(node) and all(each in plain for each in node.all_input_nodes):
            plain[node] = None
    nodes = [node for node in dense.nodes if node.op == "placeholder" or node in plain]
    emit = Emitter(subgraph({}, nodes))
    copies = dict(zip(nodes, emit.graph.nodes, strict=True))

    def can_check(*indices: Node) -> bool:
        return all(each in plain and val(each).is_cpu and not val(each).is_floating_point() for each in indices)

    for node in dense.nodes:
        if node.target is aten.embedding.default and can_check(ids := arg(node, "indices")):
            emit.given(None, _check_ids, copies[ids], shape(arg(node, "weight"))[0])
        is_loss = node.target in (loss.cross_entropy_rows, head_scores)
        if is_loss and can_check(target := arg(node, "target"), valid := arg(node, "valid")):
            emit.given(None, loss.check_labels, copies[target], copies[valid], arg(node, "classes"))
    emit.graph.output(())
    return remove_dead(emit.graph)


def _check_ids(ids: Tensor, rows: int) -> None:
    torch.embedding(torch.empty(1, 1, device=ids.device).expand(rows, 1), ids)
