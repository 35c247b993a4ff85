"""The verifier, which the whole suite runs after every pass, names a pass that breaks a placement. No ranks run."""

from unittest import mock

import plain_models as plain
import pytest
import ranks  # noqa: F401  (it turns the verifier on)
import torch
from torch import nn

import tpcompile
from tpcompile.distributed import Axis, Placement, name_of
from tpcompile.ops import pairs
from tpcompile.passes import pipeline
from tpcompile.passes.ir import Emitter
from tpcompile.passes.ir.facts import NodeFacts, facts, placement
from tpcompile.passes.ir.graph import aten, is_pair


def _explain(fault):
    """With a faulty pass just after `tensor_parallel`."""

    def faulty(graph, setting):
        fault(graph)
        return graph

    passes = list(pipeline.REWRITE)
    passes.insert(passes.index(pipeline.tensor_parallel) + 1, faulty)
    model = nn.Sequential(nn.LayerNorm(plain.WIDTH), plain.mlp(nn.Softmax(-1)), plain.mlp(nn.ReLU()))
    with mock.patch.object(pipeline, "REWRITE", passes):
        return tpcompile.explain(model, tp=2, example_inputs=(plain.batch()["x"],))


def _dropping(op):
    def fault(graph):
        node = graph.find_nodes(op="call_function", target=op)[-1]
        node.replace_all_uses_with(node.args[0])

    return fault


def _doubling(op):
    def fault(graph):
        node = graph.find_nodes(op="call_function", target=op)[-1]
        with graph.inserting_after(node):
            again = Emitter(graph)(op, node, *node.args[1:])
        node.replace_all_uses_with(again, lambda user: user is not again)

    return fault


def _bias_on_every_rank(graph):
    reduce = graph.find_nodes(op="call_function", target=pairs.reduce)[-1]
    with graph.inserting_before(reduce):
        bias = Emitter(graph)(aten.ones.default, [1])
        reduce.update_arg(0, Emitter(graph)(aten.add.Tensor, reduce.args[0], bias))


def _out_of_order(graph):
    for number, node in enumerate(reversed(graph.nodes)):
        facts(node).segment = number


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_dropping(pairs.copy), "reads a replicated value, with no copy"),
        (_dropping(pairs.reduce), "one term of a sum over tp, with no reduce"),
        (_dropping(pairs.gather), "reads a split value, with no gather"),
        (_doubling(pairs.copy), "turns replicated into split, but its operand is split"),
        (_doubling(pairs.reduce), "turns partial into replicated, but its operand is replicated"),
        (_bias_on_every_rank, "adds a replicated value to every term"),
        (_out_of_order, "the segments are out of order"),
    ],
)
def test_fault_is_named_with_its_pass(fault, message):
    with pytest.raises(AssertionError, match=f"After the pass faulty, .*{message}"):
        _explain(fault)


def test_sound_graph_passes():
    assert {each.kind for each in _explain(lambda graph: None).collectives} == {"all-reduce", "all-gather"}


def test_value_has_one_placement_for_each_axis():
    first, second, emit = Axis("tp", 2), Axis("dp", 2), Emitter(torch.fx.Graph())
    x = emit.placeholder("x", torch.ones(2), NodeFacts())
    split = emit(pairs.copy, x, name_of(None), name_of(first))
    both = emit(aten.neg.default, term := emit(pairs.once, split, name_of(second)))
    assert [placement(both, axis) for axis in (first, second)] == [Placement.SPLIT, Placement.PARTIAL]
    assert is_pair(term, pairs.once, second) and not is_pair(term, pairs.once, first)
