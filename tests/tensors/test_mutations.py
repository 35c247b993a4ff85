"""The suite bites: with a classic mistake put into the product, an existing test fails on its numbers."""

from unittest import mock

import pytest
import test_training
from parity import BOTH, TP2

from tpcompile.ops import loss
from tpcompile.passes import pipeline
from tpcompile.passes.ir.facts import shape
from tpcompile.passes.ir.graph import aten, operands
from tpcompile.passes.parallel import tensor_parallel
from tpcompile.passes.parallel.values import Mover, Value
from tpcompile.passes.rules import ownership


def _no_copy(self, node):
    return Value(node, ownership.everywhere(self.axis.size, shape(node)))


def _bias_twice(self, node, rule, *rest, summed=tensor_parallel._Rewrite._summed):
    value = summed(self, node, rule, *rest)
    if rule.addend is None:
        return value
    return Value(self.emit(aten.add.Tensor, value.node, self.whole(operands(node)[rule.addend])))


def _local_mean(total, count, axes):
    return loss.safe_mean(total, count)


MUTATIONS = {
    "copy-dropped": (Mover, "copied", _no_copy, test_training._train_plain, "gradient of"),
    "row-bias-added-twice": (tensor_parallel._Rewrite, "_summed", _bias_twice, test_training._train_plain, "loss"),
    "normaliser-skipped": (loss, "global_mean", _local_mean, test_training._unequal_labels, "loss"),
}


def _mutated(mesh, name):
    owner, attribute, mutant, test, what = MUTATIONS[name]
    unverified = mock.patch.object(pipeline, "verify")  # which would name the first two before any number is wrong
    with (
        unverified,
        mock.patch.object(owner, attribute, mutant),
        pytest.raises(AssertionError, match=f"{what}.*off by"),
    ):
        test(mesh)


@pytest.mark.parametrize("name", MUTATIONS)
def test_mistake_is_caught(ranks, name):
    ranks.run(_mutated, BOTH if name == "normaliser-skipped" else TP2, name)
