"""torch's OpInfo samples and error cases, through capture and the rules on two ranks, against dense.

python tests/op_samples.py MOST_SAMPLES_OF_AN_OP [OP...]
"""

import copy
import functools
import random
import sys
import warnings
from collections import Counter

import torch
import torch.nn.functional as F
from parity import DP2, TP2
from ranks import Ranks
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import tpcompile


@functools.cache
def operators():
    """Those that take fp64 and always give the same result."""
    from torch.testing._internal.common_methods_invocations import op_db

    def is_random(op):
        names = getattr(getattr(op.op, "__code__", None), "co_names", ())
        return op.has_nondeterministic_output or "wrapper_set_seed" in names or "empty" in op.name

    return {op.full_name: op for op in op_db if torch.float64 in op.supported_dtypes("cpu") and not is_random(op)}


class _Whole(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(value.detach().clone())

    def forward(self):
        return self.value


class _Split(nn.Module):
    """Gives the value, split along one dimension, as a column-parallel product with the identity."""

    def __init__(self, value, dim):
        super().__init__()
        rows = value.detach().movedim(dim, -1)
        self.columns, self.shape, self.dim = nn.Parameter(rows.reshape(-1, rows.shape[-1]).T.clone()), rows.shape, dim

    def forward(self):
        identity = torch.eye(self.columns.shape[1], dtype=self.columns.dtype)
        return F.linear(identity, self.columns).view(self.shape).movedim(-1, self.dim)


class _Call(nn.Module):
    """One sample. Its floating-point operands are weights, and with `splits` the first and some others are split."""

    def __init__(self, op, sample, rng, splits):
        super().__init__()
        self.op, self.operands, self.sample = op, nn.ModuleDict(), lambda: sample
        self.leaves, self.spec = tree_flatten(([sample.input, *sample.args], dict(sample.kwargs)))
        for at, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.layout == torch.strided:
                dims = [dim for dim, size in enumerate(leaf.shape) if size > 1 and leaf.numel() < 2**12 * size]
                can_split = splits and dims and leaf.numel() and leaf.isfinite().all()
                is_split = can_split and (not self.operands or rng.random() < 0.5)
                self.operands[str(at)] = _Split(leaf, rng.choice(dims)) if is_split else _Whole(leaf)
                self.operands[str(at)].requires_grad_(leaf.requires_grad)
                self.leaves[at] = None

    def forward(self):
        leaves = [self.operands[str(at)]() if str(at) in self.operands else leaf for at, leaf in enumerate(self.leaves)]
        args, kwargs = tree_unflatten(leaves, self.spec)
        return self.op(*args, **kwargs)


class _Calls(nn.ModuleList):
    def forward(self):
        return [call() for call in self]


def _outcome(model):
    """The results, and the gradients of a sum of them in which each element has another factor."""
    results = [each.to_dense() if torch.is_tensor(each) else each for each in tree_leaves(model())]
    flat = [each.flatten() for each in results if torch.is_tensor(each) and each.requires_grad]
    if flat := [torch.view_as_real(each.resolve_conj()).flatten() if each.is_complex() else each for each in flat]:
        sum((each * torch.arange(1, len(each) + 1).sin()).sum() for each in flat).backward()
    grads = [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in model.parameters()]
    grads = [
        torch.zeros(p.shape, dtype=p.dtype) if g is None else g.to_dense()
        for p, g in zip(model.parameters(), grads, strict=True)
    ]
    return [each.detach().clone() if torch.is_tensor(each) else each for each in results], grads


def _parallelized(calls, mesh):
    torch.compiler.reset()
    model = copy.deepcopy(_Calls(calls))
    split = [name for name, _ in model.named_parameters() if name.endswith("columns")]
    return tpcompile.parallelize(model, mesh, backend="eager", overrides=dict.fromkeys(split, "column")), split


def _dense(call):
    try:
        return _outcome(copy.deepcopy(_Calls([call])))
    except Exception:
        return None


def _compare(mesh, name, most):
    op, rng, splits = operators()[name], random.Random(name), mesh["tp"].size() > 1
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd))
    errors = [each.sample_input for each in op.error_inputs("cpu")] if op.error_inputs_func else []
    chosen = [each for group in (samples, errors) for each in rng.sample(group, min(most, len(group)))]
    with warnings.catch_warnings(action="ignore"):
        calls = [_Call(op.op, sample, rng, splits) for sample in chosen if "out" not in sample.kwargs]
        calls = [
            call for call in calls if any(isinstance(each, _Split) or not splits for each in call.operands.values())
        ]
        valid = [call for call in calls if _dense(call) is not None]
        if valid:
            model, split = _parallelized(valid, mesh)
            expected = _outcome(copy.deepcopy(_Calls(valid)))
            torch.testing.assert_close(_outcome(model), expected, equal_nan=True)
            assert all(model.get_parameter(each).shard.layout.cut for each in split)
        # Some ops refuse only the strides that `_Split` gives, which our gather does not keep.
        invalid = [c for c in calls if c not in valid and _dense(_Call(op.op, c.sample(), rng, False)) is None]
        for call in invalid:
            try:
                _outcome(_parallelized([call], mesh)[0])
            except Exception:
                continue
            raise AssertionError(f"only the dense op raises for {call}, {call.leaves}, {call.spec}")
    return Counter(samples=len(valid), errors=len(invalid))


def check(ranks, name, most):
    """Returns how many samples and error cases ran with a split operand, and with sharded parameters."""
    return [ranks.run(_compare, shape, name, most)[0] for shape in (TP2, DP2)]


if __name__ == "__main__":
    import op_samples  # so that the ranks find the functions by this name

    pool, names, split, sharded, failed = Ranks(2), sys.argv[2:] or list(operators()), Counter(), Counter(), []
    for done, name in enumerate(names, start=1):
        try:
            for total, counts in zip((split, sharded), op_samples.check(pool, name, int(sys.argv[1])), strict=True):
                total.update(counts)
        except AssertionError as error:
            failed.append(name)
            print(f"{name} failed: {str(error)[-1200:]}", flush=True)
        if done % 50 == 0 or done == len(names):
            print(f"{done} ops, split {dict(split)}, sharded {dict(sharded)}, failed: {failed}", flush=True)
    pool.stop()
    sys.exit(bool(failed))
