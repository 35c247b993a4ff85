"""What `parallelize` itself installs, so that other libraries work with any parallelized model, and may change it."""

from torch import nn

from tpcompile.checkpoint import lazy_models
from tpcompile.compat.muon import replace_step
from tpcompile.distributed.agreement import require_agreement
from tpcompile.integrations.installed import methods, muon, schedules
from tpcompile.passes.planner import stages
from tpcompile.runtime.call.model import ModelRuntime, forward_of, runtime_of
from tpcompile.runtime.setup import refusals
from tpcompile.runtime.setup.planning import Plan
from tpcompile.runtime.setup.sharding import shard_parameters
from tpcompile.tensors import ShardedTensor


def install(runtime: ModelRuntime) -> None:
    """Give the model's modules their runtime, and mend the libraries that will meet its sharded weights."""
    runtime.install()
    for module in runtime.model.modules():
        if next(module.parameters(), None) is not None:
            methods.install(module, adopt_changes)
    replace_step(muon.step)
    runtime.before_first_calls = schedules.correct  # accelerate may not have been imported yet


def adopt_changes(model: nn.Module) -> None:
    """Make `model`, which holds a parallelized one, parallelized as a whole. A collective.

    A library may have added adapters, wrapped it, resized its table or replaced a `forward`.
    """
    with lazy_models.on_meta(model) as unread:
        _adopt(model)
        lazy_models.read_shards(model, unread)


def _adopt(model: nn.Module) -> None:
    runtime, named = runtime_of(model), dict(model.named_parameters())
    assert runtime is not None
    plan = runtime.plan
    shards = {name: each.shard for name, each in named.items() if isinstance(each, ShardedTensor)}
    if any(shard.layout.axes != plan.setting.axes.storage for shard in shards.values()):
        raise ValueError("Parts of the model were parallelized over different meshes. Give them the same one.")
    if len(shards) < len(named) or any(each.name != name or each.plan is not plan for name, each in shards.items()):
        require_agreement(refusals.description(model), plan.setting.axes)
        decisions = {name: s.plan.decisions[s.name] for name, s in shards.items() if s.name in s.plan.decisions}
        overrides = {name: s.plan.overrides[s.name] for name, s in shards.items() if s.name in s.plan.overrides}
        vocabularies = set().union(*(shard.plan.vocabularies for shard in shards.values()))
        vars(plan).update(vars(Plan(plan.setting, overrides, plan.mesh, plan.options, decisions)))
        plan.vocabularies = vocabularies
        stored = {name: shard.layout.stage for name, shard in shards.items()}
        plan.stages = stages.by_module(model, plan.setting.axes.pp.size, stored)
        for name, shard in shards.items():
            shard.name, shard.plan = name, plan
        shard_parameters(model, plan)
        runtime.forget_graphs()
    for module in model.modules():
        if (forward := forward_of(module)) is not None:
            forward.runtime, forward.is_root = runtime, module is model
    runtime.model = model
    install(runtime)
