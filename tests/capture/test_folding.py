"""The passes see a short model, and its result is the one that they would make of the whole model."""

import contextlib
import copy
import gc
import random
import weakref
from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import zoo
from parity import BOTH, CP2, DP2, ONE, TP2, TP3, assert_close, compare_step, pair
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import tpcompile
from tpcompile.capture import folding, lower, trace
from tpcompile.passes.ir.facts import origin
from tpcompile.passes.ir.graph import aten
from tpcompile.runtime.call.model import runtime_of
from tpcompile.runtime.setup.planning import plan_of

DEPTH = 7


@contextlib.contextmanager
def _blocks_lowered():
    """Gives, for each graph that is lowered, the number of blocks in it."""
    counts, real = [], lower.lower

    def counting(*args):
        graph, others = real(*args)
        paths = {call.path for node in graph.nodes for call in origin(node).modules}
        counts.append(sum(path.rpartition(".")[2].isdigit() for path in paths))
        return graph, others

    with mock.patch.object(lower, "lower", counting):
        yield counts


def _listing(model):
    """Each op of a rank's graph, with its module, in order."""
    calls = [node for node in parity.rewritten_nodes(model) if node.op == "call_function"]
    return [(getattr(node.target, "__name__", ""), [call.path for call in origin(node).modules[-1:]]) for node in calls]


def _checkpointing(name):
    model = zoo.build(name, layers=DEPTH)
    model.gradient_checkpointing_enable()
    return model


#: The model, the mesh, the options, and how many blocks are lowered.
CASES = {
    "cache": (lambda: zoo.build("llama", layers=DEPTH), BOTH, {}, 4),
    "uneven heads": (lambda: zoo.build("llama-9-heads", layers=DEPTH), TP2, {}, 4),
    "shared head": (lambda: zoo.build("llama-1-kv-head", layers=DEPTH), TP3, {}, 4),
    "two masks": (lambda: zoo.build("gemma2", layers=9), TP2, {}, 7),
    "checkpoints": (lambda: _checkpointing("llama"), DP2, {}, 4),
    "sequence": (lambda: zoo.build("llama", layers=DEPTH), TP2, {"sequence_parallel": True}, 4),
    "recompute": (lambda: zoo.build("gpt2", layers=DEPTH), DP2, {"recompute": "full"}, 4),
    "context": (lambda: zoo.build("llama", layers=DEPTH, use_cache=False), CP2, {}, 4),
    "context and cache": (lambda: zoo.build("llama", layers=DEPTH), CP2, {}, 4),
    "experts": (lambda: zoo.build("mixtral", layers=DEPTH), DP2, {"expert_parallel": True}, 4),
    "parallel block": (lambda: zoo.build("gpt-neox", layers=DEPTH), TP2, {}, 4),
    "adapters": (lambda: zoo.adapted("llama", layers=DEPTH), BOTH, {}, 5),  # the first input needs no gradient
}


def _case(mesh, name):
    build, _, options, expected = CASES[name]
    dense, model = pair(build, mesh, **options)
    with _blocks_lowered() as counts:
        compare_step(mesh, dense, model, zoo.batch())
    assert set(counts) == {expected}, counts
    folded, report = _listing(model), tpcompile.explain(model)
    runtime_of(model).forget_graphs()
    with mock.patch.object(folding, "_repeats", return_value=[]), _blocks_lowered() as counts, parity.whole_batches():
        model(**parity.own_rows(zoo.batch(), mesh))
    assert counts[0] >= DEPTH and folded == _listing(model)
    assert str(report) == str(tpcompile.explain(model))
    shown = {row.after.module for section in report.sections for row in section.rows if row.after}
    shown = {path for path in shown if not path.startswith("G.")}  # a module that is a global
    assert len(shown) > 10 and shown <= dict(model.named_modules()).keys(), shown


@pytest.mark.parametrize(
    "name", [name if name in ("cache", "sequence") else pytest.param(name, marks=pytest.mark.wide) for name in CASES]
)
def test_short_model_gives_the_whole_models_program(ranks, name):
    ranks.run(_case, CASES[name][1], name)


def _changing_lengths(mesh, model_type, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        model_type, num_hidden_layers=layers, vocab_size=zoo.VOCABULARY, pad_token_id=0, **sizes
    )
    dense, model = pair(lambda: AutoModelForCausalLM.from_config(config), mesh)
    with _blocks_lowered() as counts:
        for tokens in (7, 9):
            ids = torch.arange(4 * tokens).view(4, tokens) % zoo.VOCABULARY
            compare_step(mesh, dense, model, {"input_ids": ids, "labels": ids})
    assert len(counts) > 1 and max(counts) < layers, counts


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [pytest.param("mistral", DEPTH, id="sizes among the results"), pytest.param("smollm3", 16, id="several runs")],
)
def test_cache_at_changing_lengths(ranks, model_type, layers):
    ranks.run(_changing_lengths, ONE, model_type, layers)


def _decoding(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=DEPTH).eval(), mesh)
    ids = zoo.batch()["input_ids"][:2, 2:]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with _blocks_lowered() as counts:
        ours, theirs = (each.generate(ids, **options) for each in (model, dense))
    assert len(counts) > 1 and set(counts) == {4}, counts
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    for own, other in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert_close(own.keys, other.keys)


def test_decoding_is_folded_too(ranks):
    ranks.run(_decoding, TP2)


def _deleted(mesh, layers):
    model = tpcompile.parallelize(zoo.build("llama", layers=layers), mesh, backend="eager", strict=True)
    model(**parity.own_rows(zoo.batch(), mesh)).loss.backward()
    weights = list(map(weakref.ref, model.parameters()))
    del model
    while gc.collect():
        pass
    assert [each() for each in weights] == [None] * len(weights)


@pytest.mark.parametrize(("shape", "layers"), [(TP2, 2), (DP2, DEPTH)])
def test_compiled_code_keeps_no_weight_of_a_deleted_model(ranks, shape, layers):
    ranks.run(_deleted, shape, layers)


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(plain.WIDTH, 8, bias=False), nn.BatchNorm1d(8)
        self.down = nn.Linear(8, plain.WIDTH)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x).flatten(0, 1)).tanh()).view_as(x)


def _stack(forward):
    return plain.Function(forward, blocks=nn.ModuleList(_Block() for _ in range(DEPTH)), gain=plain.weight(plain.WIDTH))


def _each_result(m, x):
    states = [x * m.gain]
    for block in m.blocks:
        states.append(block(states[-1]))
    return states


def _skip_connection(m, x):
    states = _each_result(m, x)
    return [states[-1] + states[4]]


def _delayed(m, x):
    x = x * m.gain
    queue = [x] * 4
    for block in m.blocks:
        x = block(x)
        queue = [each * 0.5 for each in (x, *queue[:-1])]
    return [x + queue[-1]]


def _with_a_penalty(m, x):
    return [_each_result(m, x)[-1] * sum(block.down.weight.square().sum() for block in m.blocks)]


def _shrinking_window(m, x):
    x, window, places = x * m.gain, torch.tensor(DEPTH + 1), torch.arange(x.shape[1])
    for block in m.blocks:
        x = block(x)
        window.sub_(1)
        mask = (places <= places[:, None]) & (places > places[:, None] - window)
        x = nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3, mask)[:, 0]
    return [x]


def _plain(mesh, forward, expected):
    dense, model = pair(lambda: _stack(forward), mesh)
    x = plain.batch(tokens=5)["x"]
    with _blocks_lowered() as counts:
        results = [each(x) for each in (model, dense)]
    assert counts[-1] == expected, counts
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours.detach(), theirs.detach())
    sum(each.square().mean() for result in results for each in result).backward()
    parity.assert_same_gradients(model, dense)
    for ours, theirs in zip(model.buffers(), dense.buffers(), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (_each_result, 4),
        (_skip_connection, DEPTH - 1),
        (_with_a_penalty, 4),
        (_shrinking_window, DEPTH),
        (_delayed, DEPTH),
    ],
)
def test_values_that_leave_a_block(ranks, forward, expected):
    ranks.run(_plain, ONE, forward, expected)


def _hook_on_one_peer(mesh):
    dense, model = pair(lambda: zoo.build("llama", layers=DEPTH), mesh)
    seen, is_first = {}, mesh.get_rank() == 0

    def keep(module, args, result):
        if is_first:
            seen["result"] = result.detach()

    model.model.layers[3].register_forward_hook(keep)
    compare_step(mesh, dense, model, zoo.batch())
    assert len(seen) == is_first


def test_peers_may_fold_differently(ranks):
    ranks.run(_hook_on_one_peer, TP2)


def _planned(mesh):
    dense = zoo.build("llama-9-heads", layers=DEPTH)
    with mock.patch.object(trace, "_record", wraps=trace._record) as recording:
        short = tpcompile.parallelize(copy.deepcopy(dense), mesh)
    (traced,) = plan_of(short, "").traces_of(dense, recording.call_args.args[1])
    assert len(traced.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)) == 3
    whole = tpcompile.parallelize(dense, mesh, overrides={"model.norm.weight": "replicate"})
    assert [each.shard.layout for each in short.parameters()] == [each.shard.layout for each in whole.parameters()]


def test_plan_of_three_blocks_is_that_of_all(ranks):
    ranks.run(_planned, TP2)


class _Odd(nn.Module):
    """The fifth of these does something more."""

    def __init__(self, index, more, has_buffer):
        super().__init__()
        self.index, self.more, self.linear = index, more, nn.Linear(plain.WIDTH, plain.WIDTH)
        self.register_buffer("mean", torch.zeros(plain.WIDTH) if has_buffer else None)

    def forward(self, x):
        x = x + self.linear(x).tanh()
        return self.more(self, x) if self.index == 4 else x


def _drawing(block, x):
    return x * random.uniform(0, 1)


def _averaging(block, x):
    if block.training:
        block.mean.lerp_(x.detach().mean((0, 1)), 0.5)
    return x - block.mean


def _in_a_middle_block(mesh, axis, more):
    _, model = pair(lambda: nn.Sequential(*(_Odd(at, more, more is _averaging) for at in range(DEPTH))), mesh)
    x = plain.batch(tokens=5)["x"]
    for training in (True, True, False):
        random.seed(mesh.get_rank())
        result = model.train(training)(x + mesh.get_rank() * (training and more is _averaging))
        if more is _drawing or not training:
            torch.distributed.broadcast(first := result.detach().clone(), 0, mesh.get_group(axis))
            assert first.equal(result)


@pytest.mark.parametrize(("shape", "axis", "more"), [(TP2, "tp", _drawing), (DP2, "dp", _averaging)])
def test_ranks_share_the_state_that_only_a_middle_block_uses(ranks, shape, axis, more):
    ranks.run(_in_a_middle_block, shape, axis, more)
