"""What happens when a parallelized model, or one of its submodules, is called."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from tpcompile.capture.snapshot import can_undo, python_generators
from tpcompile.capture.trace import Arguments, Trace
from tpcompile.compat import dynamo
from tpcompile.compat.autograd import in_backward
from tpcompile.compat.checkpoints import in_reentrant_checkpoint
from tpcompile.compat.dispatch import autocast_dtype, tree_leaves, tree_map_only
from tpcompile.compat.modules import pin_grouped_experts, repeated_blocks, traceable_forward
from tpcompile.compat.versions import is_untested
from tpcompile.distributed import Axes, collectives, context, rng, turns
from tpcompile.distributed.collectives import CollectiveError
from tpcompile.distributed.fallbacks import FallbackError
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.turns import Turns
from tpcompile.ops import scaling
from tpcompile.passes.ir import Setting
from tpcompile.runtime.call import progress
from tpcompile.runtime.call.calls import Runtime
from tpcompile.runtime.call.compiler import Backend
from tpcompile.runtime.call.decoding import Decoding
from tpcompile.runtime.call.hooks import Hooks
from tpcompile.runtime.call.meter import Meter
from tpcompile.runtime.call.pipelined import mark_rows
from tpcompile.runtime.call.uncompiled import call_watched
from tpcompile.runtime.in_step import buffers
from tpcompile.runtime.in_step.serving import serve
from tpcompile.runtime.setup import conversion
from tpcompile.runtime.setup.planning import Plan
from tpcompile.runtime.setup.refusals import require_filled
from tpcompile.tensors import ShardedTensor, SplitTensor, provenance

# Sharing a block's trace rests on much of Dynamo's inside, so a torch that has not been tested traces every block.
if not is_untested():
    from tpcompile.compat.blocks import patches


class ModelRuntime(Runtime):
    """What the modules of one parallelized model share. With no `backend`, compiling is left to the user."""

    #: Set by whoever installs it.
    before_first_calls: Callable[[], None]

    def __init__(self, model: nn.Module, plan: Plan, backend: Backend | None) -> None:
        super().__init__(plan.setting)
        self.model, self.plan, self.backend = model, plan, backend
        #: By module class, so that the layers of a loop that is not captured share their compiled code. And by the
        #: hooks at which graphs end, because Dynamo would not join those graphs again when a hook is removed.
        self.entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.tracing = self.buffers_differ = self.is_gathered = False
        #: Set while `generate` is past its prompt.
        self.decoding: Decoding | None = None
        #: The dtype of autocast in the last call, if that was on.
        self.autocast: torch.dtype | None = None
        #: The generators of `random` and NumPy that the model holds.
        self.generators: list[Any] = []
        self.meter = Meter()
        #: Whether the user's last call was inside `uncompiled`. A checkpoint must repeat it so, also after that block.
        self.ran_uncompiled = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"entry_points": {}, "last_graphs": [], "is_gathered": False, "decoding": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        runtimes.add(self)

    def forget_graphs(self) -> None:
        """Compile anew, because the weights have other names."""
        self.entry_points = {}

    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.model.parameters())

    def may_take_other_paths(self) -> bool:
        return not self.setting.same_path and self.backend is not None

    def turns(self) -> Turns | None:
        # Replicas send each other nothing in inference, so one of them may run it alone.
        axes = self.setting.axes.data if self.is_training() else Axes(self.setting.axes.dp)
        return turns.of(axes, serve) if axes.dp.size > 1 else None

    def install(self) -> None:
        runtimes.add(self)
        self.hooks = Hooks(self.model, self.setting.axes.peers)
        pin_grouped_experts(self.model, every=self.setting.deals_experts)
        blocks = {block for kind in repeated_blocks(self.model) for block in kind.values()}
        if blocks and not is_untested():
            patches.install(_is_block)
        for module in self.model.modules():
            if next(module.parameters(), None) is not None:
                conversion.install(module)
                if type(module).forward is not nn.Module.forward and forward_of(module) is None:
                    Forward(self, module, module in blocks).install()

    def check_parameters(self) -> None:
        for name, parameter in self.model.named_parameters():
            if isinstance(parameter, nn.Parameter) and not isinstance(parameter, ShardedTensor):
                raise AddedParameterError(
                    f"{name} was added to the model after parallelize, so ranks would not keep it in step. Add "
                    "adapters and resize embeddings first: get_peft_model(model, config), then parallelize."
                )

    def traces_of(self, call: Callable[[], Arguments | None]) -> list[Trace] | None:
        """Trace the model on what `call` gives, unless it cannot run on fake tensors."""
        self.tracing = True
        try:
            with progress.doing("planning how to split the model"):
                given = call() if can_undo(self.model) else None
                return None if given is None else self.plan.traces_of(self.model, given)
        except Exception:
            return None
        finally:
            self.tracing = False

    def ensure_planned(self, call: Arguments) -> None:
        if self.plan.traced or self.setting.is_gathered:
            return
        turns.take("plans a model")
        shards = [p.shard for p in self.model.parameters() if isinstance(p, ShardedTensor)]
        data, which = self.setting.axes.data, tuple(each.key for each in shards[:1])
        if len(set(Hosts(data).distinct(which).values())) > 1:
            raise CollectiveError(data, "ranks make the first calls of different models, which needs example_inputs")
        self.plan.adopt_together(self.traces_of(lambda: call))  # without traces, it is planned graph by graph
        self.plan.traced = True
        self.plan.apply(shards)
        scaling.store(self.model.parameters())

    def prepare(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Check the inputs, plan if need be, and bring the ranks' RNG state and buffers into step."""
        setting = self.setting
        if self.batches.is_early and not setting.is_decoding:
            require_filled(self.model)
            self.before_first_calls()
            self.generators = python_generators(self.model) if setting.axes.peers else []
        needs_peers = setting.is_decoding or self.needs_peers(module)
        if needs_peers and (setting.check_batches or not setting.is_decoding):
            self._compare_with_peers({f"argument {index}": value for index, value in enumerate(args)} | kwargs)
        self.ran_uncompiled = context.current.is_uncompiled
        if module is self.model:
            self.ensure_planned((args, kwargs))
        if self.plan.uses_python_rng and setting.axes.peers and needs_peers:
            rng.share_python(setting.axes.peers)
        for generator in self.generators if needs_peers else ():
            rng.share(generator, setting.axes.peers)
        if not setting.is_gathered:
            self.share_buffers()
        self.buffers_differ |= module.training

    def share_buffers(self) -> None:
        """Give all data ranks the first one's buffers, if the last call may have changed them. A collective."""
        if self.buffers_differ and self.setting.axes.data:
            buffers.take_first_ranks(buffers.kept_in_step(self.model, self.plan.changed_buffers), self.setting.axes)
        self.buffers_differ = False

    @contextlib.contextmanager
    def set_for(self, module: nn.Module) -> Iterator[None]:
        """Choose the setting of an outermost call. Only one without gradients can be a step, or leave dp out."""
        before, is_free = self.setting, not (torch.is_grad_enabled() or in_backward() or in_reentrant_checkpoint())
        is_step = self.decoding is not None and module is self.decoding.module
        if is_free and (self.is_gathered or is_step):
            self.setting = _without_gradients(before, self.is_gathered, is_step)
        try:
            yield
        finally:
            self.setting = before

    def _compare_with_peers(self, inputs: dict[str, Any]) -> None:
        """Compare the inputs, and arrange the hooks if any peer's have changed.

        A GPU's host would have to wait to learn that, so it looks only if its own have.
        """
        has_changed = self.hooks.have_changed()
        flags = self.batches.begin(inputs, has_changed)
        if flags is None:
            if Hosts(self.setting.axes.peers, "hooks").any(has_changed):
                self.hooks.arrange()
        elif flags.any() if flags.is_cpu else has_changed and flags.all():
            self.hooks.arrange()
        elif has_changed:
            self.hooks.refuse_new()

    def needs_peers(self, module: nn.Module) -> bool:
        """Whether peers must call it together. A submodule with nothing split over tp may run on one rank alone."""
        is_cut = (isinstance(p, ShardedTensor) and p.shard.layout.cut for p in module.parameters())
        return module is self.model or self.setting.axes.peers.size > self.setting.axes.tp.size or any(is_cut)

    def entry_point(self, module: nn.Module) -> Callable[..., Any]:
        assert self.backend is not None
        eager_draws = self.setting.compile_region is not None and in_reentrant_checkpoint()
        key = type(module), eager_draws, self.hooks.ends, self.setting.is_gathered, self.setting.is_decoding
        if key not in self.entry_points:
            setting = replace(self.setting, eager_draws=eager_draws)
            self.entry_points[key] = dynamo.new_entry_point(Backend(setting))
        return self.entry_points[key]


def _without_gradients(setting: Setting, is_gathered: bool, is_decoding: bool) -> Setting:
    """Return the setting of a call inside `gathered`, of a step of `generate`, or of both."""
    setting = replace(setting, is_gathered=is_gathered, is_decoding=is_decoding, memory_budget=None, recompute=None)
    if is_decoding:  # one token for each row leaves nothing to skip, and too little to split
        setting = replace(setting, compact_tokens=False, sequence_parallel=False)
    if is_gathered:
        axes = Axes(setting.axes.tp) if is_decoding else Axes(setting.axes.tp, setting.axes.cp)
        setting = replace(setting, axes=axes, expert_parallel=False, offload=False)
    return setting


#: Those of the models that `parallelize` has been given.
runtimes: WeakSet[ModelRuntime] = WeakSet()


def runtime_of(model: nn.Module) -> ModelRuntime | None:
    return next((forward.runtime for forward in map(forward_of, model.modules()) if forward is not None), None)


def forward_of(module: nn.Module) -> "Forward | None":
    installed = vars(module).get("forward")
    found = installed.__self__ if isinstance(installed, MethodType) else installed
    return found if isinstance(found, Forward) else None


def _is_block(module: nn.Module) -> bool:
    return (forward := forward_of(module)) is not None and forward.is_block


class AddedParameterError(RuntimeError):
    pass


#: Errors that the user may want to catch, and that Dynamo would wrap if they strike while it compiles.
_RAISED_AS_THEY_ARE = (
    FallbackError, AddedParameterError, ValueError, CollectiveError, torch.OutOfMemoryError,
    torch.AcceleratorError,
)  # fmt: skip


class Forward:
    """Stands in for a module's `forward`. Inside a graph it is not there; anywhere else it starts one."""

    def __init__(self, runtime: ModelRuntime, module: nn.Module, is_block: bool) -> None:
        self.runtime, self.module, self.inner = runtime, module, traceable_forward(module) or module.forward
        self.is_root, self.is_block = module is runtime.model, is_block
        #: Whether the model has seeded the shared RNG state itself. Recomputation cannot then tell it by its seed.
        self.found_reseeded = False

    def install(self) -> None:
        """Become the module's `forward`, with the signature of the one that it has.

        A submodule gets a bound method, which Dynamo guards by its code. It guards any other callable by identity, so
        layers that are called one by one, as around a graph break, could not share their compiled code. The root
        gets no method, because accelerate would bind that to the model.
        """
        own = self.module.forward
        if self.is_root or not isinstance(own, MethodType):
            self.module.forward = functools.update_wrapper(self, own, updated=())
        else:
            function = FunctionType(Forward.__call__.__code__, globals())
            functools.update_wrapper(function, own.__func__, assigned=("__name__", "__doc__"), updated=())
            self.module.forward = MethodType(function, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Not `is_compiling`, which is also true while a backend runs.
        if torch.compiler.is_dynamo_compiling():
            setting = self.runtime.setting
            if not self.is_root or setting.param_dtype is None:  # the model may turn autocast off inside
                return self.inner(*args, **kwargs)
            with torch.autocast(setting.device.type, setting.param_dtype):
                return self.inner(*args, **kwargs)
        if self.runtime.tracing:
            return self.inner(*args, **kwargs)
        if self.runtime.backend is not None and not self._is_uncompiled():
            return self._run_compiled(args, kwargs)
        # The user's own torch.compile may be in force, and must see `inner` but none of our set-up.
        stack, by_user = self._enter(args, kwargs)
        try:
            return self._finished(call_watched(self.runtime.setting, self.inner, args, kwargs), by_user)
        except BaseException as error:
            _close(stack, error)
            raise
        finally:
            _close(stack, None)

    @torch.compiler.disable
    def _is_uncompiled(self) -> bool:
        return self.runtime.ran_uncompiled if in_backward() else context.current.is_uncompiled

    @torch.compiler.disable
    def _run_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stack, by_user = self._enter(args, kwargs)
        with stack:
            try:
                run = self.runtime.entry_point(self.module)
                if by_user and self.runtime.decoding and self.runtime.setting.is_decoding:
                    stack.enter_context(self.runtime.decoding.step(kwargs))
                mark_rows((args, kwargs), self.runtime.setting)
                result = run(call_watched, (self.runtime.setting, self.inner, args, kwargs), {})
            except Exception as error:
                if isinstance(cause := dynamo.cause_of(error), _RAISED_AS_THEY_ARE):
                    raise cause from None
                raise
            return self._finished(result, by_user)

    @torch.compiler.disable
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[contextlib.ExitStack, bool]:
        """Open the call. Return what to close after it, and whether the user gets its result."""
        runtime, plan, axes = self.runtime, self.runtime.plan, self.runtime.plan.setting.axes
        outermost = context.current.call is None
        with contextlib.ExitStack() as stack:
            if outermost:
                stack.enter_context(runtime.set_for(self.module))
            setting = runtime.setting
            if in_backward():
                stack.enter_context(context.changed("rng_is_shared", rng.has_our_seed() or self.found_reseeded))
                stack.enter_context(context.changed("is_uncompiled", runtime.ran_uncompiled))
            elif context.current.rng_is_shared and not rng.has_our_seed():
                self.found_reseeded = True
            if outermost:
                stack.push(runtime.hooks.blame)
            prepare = functools.partial(runtime.prepare, self.module, args, kwargs)
            by_user = stack.enter_context(runtime.calling(prepare, type(self.module).__name__))
            if by_user:
                stack.enter_context(runtime.meter.counting(args, kwargs))
            if outermost and plan.needs_shared_rng(self.module.training):
                stack.enter_context(rng.shared(axes, setting.device))
            elif outermost and plan.random_in_training and setting.axes.peers and runtime.needs_peers(self.module):
                # Some dropout may ignore the mode, or have another than this module.
                stack.enter_context(rng.shared_if_used(axes, setting.device))
            if outermost and self.is_root and setting.axes.peers and self.module.training in plan.untried_modes:
                note = functools.partial(plan.note_python_rng, self.module.training)
                stack.enter_context(rng.python_shared_if_used(setting.axes.peers, note))
            if outermost and plan.has_random_scalars and setting.axes.data:
                stack.enter_context(rng.AgreeOnRandomScalars(setting.axes, setting.device, Forward.__call__.__code__))
            if outermost and setting.param_dtype is not None:
                stack.enter_context(torch.autocast(setting.device.type, setting.param_dtype))
            if outermost:
                runtime.autocast = autocast_dtype(setting.device.type)
            return stack.pop_all(), by_user

    @torch.compiler.disable
    def _finished(self, result: Any, by_user: bool) -> Any:
        """Gather the results, but for caches, which are no pytrees, and logits that a loss may yet take split."""
        if not by_user:
            return result
        stay = self.runtime.logits_stay_split
        leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, SplitTensor)]
        if dense := {id(leaf): leaf.full_tensor() for leaf in leaves if not (stay and leaf.sharding.vocabulary)}:
            for leaf in leaves:
                provenance.mark(dense.get(id(leaf)), provenance.of(leaf))
            result = tree_map_only(SplitTensor, lambda leaf: dense.get(id(leaf), leaf), result)
        axes = self.runtime.plan.setting.axes
        if self.runtime.setting.is_decoding and (alike := Axes(axes.cp, *[axes.pp] * self.runtime.is_gathered)):
            # Each of these peers has computed the step for itself, and other kernels may have rounded otherwise.
            result = tree_map_only(torch.Tensor, functools.partial(_of_first, alike), result)
        if (call := context.current.call) and call.turns and self.runtime.is_training():
            call.is_differentiable = call.turns.tie([leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)])
        self.runtime.watch(result, self.runtime.plan.vocabularies)
        return result


def _of_first(axes: Axes, tensor: torch.Tensor) -> torch.Tensor:
    return collectives.broadcast(tensor, *axes) if type(tensor) is torch.Tensor else tensor


@torch.compiler.disable
def _close(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    """Close the call. After an error that starts no collective."""
    stack.__exit__(*(None, None, None) if error is None else (type(error), error, error.__traceback__))


dynamo.never_compile_frame(Forward.__call__)
