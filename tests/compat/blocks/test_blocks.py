"""Dynamo traces one block of a kind, and the others call its nodes. A block that could differ is traced."""

from unittest import mock

import parity
import plain_models as plain
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import DP2, ONE, TP2, assert_close, compare_step, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

from tpcompile.compat.blocks.reusing import Reuse

DEPTH = 5


def _copies():
    """Counts the blocks that are not traced."""
    return mock.patch.object(Reuse, "run", autospec=True, side_effect=Reuse.run)


class Block(nn.Module):
    def __init__(self, function, index):
        super().__init__()
        self.function, self.index, self.settings = function, index, {"scale": 0.5}
        self.up, self.act, self.down = nn.Linear(plain.WIDTH, 10), nn.Tanh(), nn.Linear(10, plain.WIDTH)

    def mlp(self, x):
        return x + self.down(self.act(self.up(x))) * self.settings["scale"]

    def forward(self, x, shared):
        return self.function(self, x, shared)


def _stack(function=lambda block, x, shared: block.mlp(x), between=lambda shared, x: None):
    def forward(m, x):
        x, shared = x * m.gain, {"calls": 0, "bias": x.sin()}
        for block in m.blocks:
            x = block(x, shared)
            between(shared, x)
        return x * (1 + shared["calls"])

    blocks = nn.ModuleList(Block(function, index) for index in range(DEPTH))
    return plain.Function(forward, blocks=blocks, gain=plain.weight(plain.WIDTH))


def _compare(dense, model, tokens=5):
    x = plain.batch(tokens=tokens)["x"]
    results = [each.zero_grad() or each(x) for each in (dense, model)]
    sum(results).square().mean().backward()
    assert_close(results[1].detach(), results[0].detach())
    parity.assert_same_gradients(model, dense)


def _counting(block, x, shared):
    shared["calls"] += 1
    return block.mlp(x) * (2 if shared["calls"] > 3 else 1)


class _Scope:
    value = None


SCOPE = _Scope()


def _in_a_scope(block, x, shared):
    before, SCOPE.value = SCOPE.value, block
    x = SCOPE.value.mlp(x)
    SCOPE.value = before
    return x


class _Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def _tagged(block, x, shared):
    result = block.mlp(x) * getattr(x, "tag", 1)
    result.tag = 2
    return result


#: A block's function, what happens between blocks, and how many are copied.
KINDS = {
    "plain": (lambda block, x, shared: block.mlp(x) + shared["bias"], None, DEPTH - 1),
    "checkpoint": (lambda block, x, shared: checkpoint(block.mlp, x, use_reentrant=False), None, DEPTH - 1),
    "scope that is restored": (_in_a_scope, None, DEPTH - 1),
    "reads its index": (lambda block, x, shared: block.mlp(x) * (2 if block.index == 3 else 1), None, 0),
    "reads it by name": (lambda block, x, shared: block.mlp(x) * (2 if vars(block)["index"] == 3 else 1), None, 0),
    "custom function": (lambda block, x, shared: _Halved.apply(block.mlp(x)), lambda _, x: _Halved.apply(x), DEPTH - 1),
    "tags its result": (_tagged, None, 0),
    "counts": (_counting, None, 0),
    "count changes outside": (
        lambda block, x, shared: block.mlp(x) * (2 if shared["calls"] > 2 else 1),
        lambda shared, x: shared.update(calls=shared["calls"] + 1),
        0,
    ),
    "tensor changes outside": (
        lambda block, x, shared: block.mlp(x) + shared["bias"], lambda shared, x: shared.update(bias=x.cos()), DEPTH - 2
    ),
}  # fmt: skip


def _kind(mesh, name):
    function, between, expected = KINDS[name]
    dense, model = pair(lambda: _stack(function, *[between] * bool(between)), mesh)
    with _copies() as copying:
        _compare(dense, model)
    assert copying.call_count == expected, copying.call_count


@pytest.mark.parametrize("name", KINDS)
def test_only_blocks_that_must_do_the_same_are_copied(ranks, name):
    ranks.run(_kind, ONE, name)


def _sets_a_block(m, x):
    m.stack.blocks[3].settings["scale"] = 2.0
    m.stack.blocks[4].function = lambda block, x, shared: -block.mlp(x)
    return m.stack(x)


def _differing_out_of_sight(mesh):
    def under_two_names():
        model = _stack(lambda block, x, shared: block.mlp(x) * block.up.options["gain"])
        for block in model.blocks:
            block.up.options = block.alias = {"gain": 1.0 + (block.index == 3)}
        return model

    def odd_name():
        model = _stack(lambda block, x, shared: block.mlp(x) * getattr(block, "my-gain"))
        for block in model.blocks:
            setattr(block, "my-gain", 1.0 + (block.index == 3))
        return model

    def method_of_tensors():
        model = _stack(lambda block, x, shared: block.method(block.mlp(x)))
        for block in model.blocks:
            block.method = torch.Tensor.sin if block.index == 3 else torch.Tensor.tanh
        return model

    def one_more_attribute():
        model = _stack(lambda block, x, shared: block.mlp(x) * (2 if "extra" in block.__dict__ else 1))
        model.blocks[3].extra = 1
        return model

    builds = [under_two_names, odd_name, method_of_tensors, one_more_attribute]
    for build in (*builds, lambda: plain.Function(_sets_a_block, stack=_stack())):
        torch.compiler.reset()
        torch.manual_seed(0)
        dense, model = pair(build, mesh)
        _compare(dense, model)


def test_blocks_that_differ_in_ways_that_their_attributes_names_do_not_show(ranks):
    ranks.run(_differing_out_of_sight, ONE)


GAINS = {}


def _with_the_list(m, x):
    blocks = [block for block in m.stack.blocks if block.training]
    for block in blocks:
        x = block(x, blocks)
    return x


def _with_own_inputs(m, x):
    for block, own in zip(m.stack.blocks, [each for each in m.inputs if each.ndim], strict=True):
        x = block(x, own)
    return x


def _told_by_identity(mesh):
    for chosen in [3], [0, 1, 2]:
        torch.compiler.reset()
        dense, model = pair(lambda: _stack(lambda block, x, _: block.mlp(x) * GAINS.get(block.up.weight, 1)), mesh)
        GAINS.update({each.blocks[index].up.weight: 2 for each in (dense, model) for index in chosen})
        _compare(dense, model)
        GAINS.clear()

    def ends(block, x, blocks):
        return block.mlp(x) * (2 if block is blocks[-1] else 1)

    _compare(*pair(lambda: plain.Function(_with_the_list, stack=_stack(ends)), mesh))

    def build():
        model = plain.Function(_with_own_inputs, stack=_stack(lambda b, x, own: b.mlp(x) * getattr(own, "gain", 1)))
        model.inputs = nn.ParameterList(torch.ones(1) for _ in range(DEPTH))
        return model

    dense, model = pair(build, mesh)
    dense.inputs[3].gain = model.inputs[3].gain = 2
    _compare(dense, model)


def test_blocks_that_other_code_tells_apart(ranks):
    ranks.run(_told_by_identity, ONE)


def _reads_a_gradient(mesh):
    dense, model = pair(lambda: _stack(lambda b, x, _: b.mlp(x) * (1 if b.settings["mark"].grad is None else 2)), mesh)
    for block in (*dense.blocks, *model.blocks):
        block.settings["mark"] = torch.ones(1)
    _compare(dense, model)
    for each in dense, model:
        each.blocks[3].settings["mark"].grad = torch.ones(1)
    _compare(dense, model)


def test_block_that_reads_a_gradient_is_not_copied(ranks):
    ranks.run(_reads_a_gradient, ONE)


def _changed_later(mesh):
    changes = [
        lambda block: block.settings.update(scale=2.0),
        lambda block: setattr(block, "act", nn.Softsign()),
        lambda block: block.up.register_forward_hook(lambda module, args, result: result * 3),
        lambda block: block.down.requires_grad_(False),
        lambda block: setattr(block, "function", lambda block, x, shared: F.relu(block.mlp(x))),
    ]
    for change in changes:
        torch.compiler.reset()
        dense, model = pair(_stack, mesh)
        with _copies() as copying:
            _compare(dense, model)
        assert copying.call_count == DEPTH - 1
        for each in (dense, model):
            change(each.blocks[3])
        _compare(dense, model)


def test_a_later_change_to_a_copied_block_is_noticed(ranks):
    ranks.run(_changed_later, ONE)


def _tied_and_resized(mesh):
    def build():
        model = _stack()
        model.blocks[1].up, model.blocks[4].down = model.blocks[0].up, model.blocks[2].down
        return model

    for make in (build, _stack):
        dense, model = pair(make, mesh)
        with _copies() as copying:
            for tokens in (5, 6, 7):
                _compare(dense, model, tokens)
    assert copying.call_count >= 2 * (DEPTH - 3)


def test_tied_weights_and_changing_lengths(ranks):
    ranks.run(_tied_and_resized, TP2)


def _llama(mesh, checkpointing):
    def build():
        model = zoo.build("llama", layers=DEPTH, use_cache=False)
        if checkpointing:
            model.gradient_checkpointing_enable()
        return model.train()

    dense, model = pair(build, mesh)
    with _copies() as copying:
        step = compare_step(mesh, dense, model, zoo.batch())
    assert copying.call_count == DEPTH - 1, copying.call_count
    return step.forward.counts


def test_copied_blocks_of_a_llama_are_split(ranks):
    assert ranks.run(_llama, TP2, False)[0]["all_reduce"] == 2 * DEPTH + 1


def test_copied_checkpoints_are_gathered_one_by_one(ranks):
    assert ranks.run(_llama, DP2, True)[0]["all_gather"] >= DEPTH + 2


def _growing(mesh):
    dense, model = pair(
        lambda: _stack(lambda block, x, shared: block.mlp(x) + block.memory.sum(0) / len(block.memory)), mesh
    )
    for lengths in ([3] * DEPTH, [5] * DEPTH, [5] * (DEPTH - 1) + [9]):
        for ours, theirs, length in zip(model.blocks, dense.blocks, lengths, strict=True):
            ours.memory = theirs.memory = torch.ones(length, plain.WIDTH)
        _compare(dense, model)


def test_block_whose_tensor_has_changed_its_size_is_traced(ranks):
    ranks.run(_growing, ONE)


def _from_an_iterator(mesh):
    def forward(m, x):
        scales = m.make([1.0, 1.0, 2.0, 3.0, 4.0])
        for block in m.blocks:
            x = block(x, scales)
        return x

    def build(make):
        blocks = nn.ModuleList(Block(lambda block, x, scales: block.mlp(x) * next(scales), at) for at in range(DEPTH))
        return plain.Function(forward, blocks=blocks, make=make)

    for make in (lambda values: (each for each in values), iter, lambda values: map(abs, values), reversed):
        _compare(*pair(lambda: build(make), mesh, strict=False))  # noqa: B023


def test_block_that_advances_an_iterator_is_traced(ranks):
    ranks.run(_from_an_iterator, ONE)


class _Store:
    """As a KV cache does, it keeps something for each index."""

    def __init__(self, odd=None):
        self.slots, self.odd, self.total = [[] for _ in range(DEPTH)], odd, 0

    def put(self, value, index):
        self.slots[index].append(value)
        return value[:, :1] if index == self.odd else value * (index + 1)

    def count(self, value):
        self.total += 1
        return value


def _with_a_store(function, odd=None):
    def forward(m, x):
        x, store = x * m.gain, _Store(odd)
        for block in m.blocks:
            x = block(x, store)
        return x + sum(each for slot in store.slots for each in slot)

    model = _stack(function)
    model.function = forward
    return model


def _put(block, x, store):
    return x + store.put(block.mlp(x), block.index).tanh()


#: A block's function, the index for which the store answers with another shape, and how many are copied.
CALLBACKS = {
    "index is passed on": (_put, None, DEPTH - 1),
    "index is also read": (lambda block, x, store: _put(block, x, store) * (1 + (block.index == 3)), None, 0),
    "one answer differs": (_put, 3, 3),
    "reads what it changed": (lambda block, x, store: store.count(block.mlp(x)) / store.total, None, 0),
}


def _callback(mesh, name):
    function, odd, expected = CALLBACKS[name]
    dense, model = pair(lambda: _with_a_store(function, odd), mesh)
    with _copies() as copying:
        _compare(dense, model)
    assert copying.call_count == expected, copying.call_count
    for each in dense, model:
        each.blocks[2].index = 4
    _compare(dense, model)


@pytest.mark.parametrize("name", CALLBACKS)
def test_methods_of_arguments_are_traced_for_each_block(ranks, name):
    ranks.run(_callback, ONE, name)


class _Tables:
    """As a static cache does, it hands out tensors that were there before the call."""

    def __init__(self):
        self.all = [torch.full((1,), index + 2.0) for index in range(DEPTH)]
        self.first = self.all[0]

    def own(self, index):
        table = self.all[index]
        assert table.ndim == 1  # Dynamo makes it an input once it is read
        return table


#: A block's function, and whether the others are copies of the first.
HANDED = {
    "only from the method": (lambda block, x, tables: block.mlp(x) * tables.own(block.index), True),
    "also from the list": (lambda block, x, tables: block.mlp(x) * tables.own(block.index) + tables.all[0], False),
    "also by another name": (lambda block, x, tables: block.mlp(x) * tables.own(block.index) + tables.first, False),
}


def _handed(mesh, name):
    function, is_copied = HANDED[name]

    def forward(m, x):
        x = x * m.gain
        for block in m.blocks:
            x = block(x, m.tables).tanh()
        return x

    def build():
        model = _stack(function)
        model.function, model.tables = forward, _Tables()
        return model

    dense, model = pair(build, mesh)
    with _copies() as copying:
        _compare(dense, model)
    assert (copying.call_count == DEPTH - 1) == is_copied, copying.call_count
    for each in dense, model:
        each.tables.all[3] = torch.full((1,), -1.0)
    _compare(dense, model)


@pytest.mark.parametrize("name", HANDED)
def test_a_method_may_return_an_input_that_the_block_reaches_in_no_other_way(ranks, name):
    ranks.run(_handed, ONE, name)


def _first_input_is_kept(mesh):
    def forward(m, x):
        store = _Store()
        x = store.first = x * m.gain
        for block in m.blocks:
            x = block(x, store)
        return x

    def build():
        model = _stack(lambda block, x, store: block.mlp(x) + store.first)
        model.function = forward
        return model

    with _copies() as copying:
        _compare(*pair(build, mesh))
    assert copying.call_count == DEPTH - 2, copying.call_count


def test_argument_that_is_also_reached_in_another_way(ranks):
    ranks.run(_first_input_is_kept, ONE)


SETTINGS = [_Scope(), _Scope()]


def _global_settings(mesh):
    def build():
        model = _stack(lambda block, x, _: block.mlp(x) * block.options.value, lambda _, x: SETTINGS[0].value)
        for block in model.blocks:
            block.options = SETTINGS[block.index == 3]
        return model

    SETTINGS[0].value, SETTINGS[1].value = 1.0, 2.0
    _compare(*pair(build, mesh))


def test_objects_that_dynamo_knows_as_globals(ranks):
    ranks.run(_global_settings, ONE)


def _window_changes(mesh):
    dense, model = pair(lambda: zoo.build("mistral", layers=3), mesh)
    for window in (6, 3):
        dense.config.sliding_window = model.config.sliding_window = window
        ours, theirs = (each(**zoo.batch()).past_key_values.layers[1] for each in (model, dense))
        assert ours.sliding_window == window
        assert_close(ours.keys.detach(), theirs.keys.detach())


def test_new_cache_follows_a_changed_config(ranks):
    ranks.run(_window_changes, ONE)


def _under_own_compile(mesh):
    dense, model = pair(_stack, mesh, backend=None)
    with _copies() as copying:
        _compare(dense, torch.compile(model, backend="tpcompile_eager"))
    assert copying.call_count == DEPTH - 1, copying.call_count


def test_blocks_are_shared_under_the_users_own_compile(ranks):
    ranks.run(_under_own_compile, TP2)


def _in_inference_mode(mesh):
    dense, model = pair(_stack, mesh)
    with _copies() as copies, torch.inference_mode():
        for _ in range(2):
            assert_close(model(x := plain.batch()["x"]), dense(x))
    assert copies.call_count == DEPTH - 1


def test_blocks_are_reused_in_inference_mode(ranks):
    ranks.run(_in_inference_mode, ONE)
