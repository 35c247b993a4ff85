"""`gathered`: keeping a model's tp slices on the device, in the dtypes in which it reads them."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from tpcompile.capture.inputs import default_inputs
from tpcompile.compat import dynamo
from tpcompile.compat.dispatch import autocast_dtype
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed.hosts import Hosts
from tpcompile.distributed.job import memory_of_rank
from tpcompile.ops import gathered as slices
from tpcompile.passes.memory.choosing import GIB, USABLE
from tpcompile.passes.schedule.narrow_weights import multiplied_narrow
from tpcompile.runtime.call.model import ModelRuntime, runtime_of
from tpcompile.runtime.call.room import Room
from tpcompile.runtime.setup.planning import plan_of
from tpcompile.runtime.setup.refusals import require_filled
from tpcompile.tensors import Shard, ShardedTensor
from tpcompile.tensors.coded import CODE


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Keep each rank's tp slices of a model gathered, so that the calls inside this block send no weights.

    Every rank must enter it. Inside, data ranks may make different calls without gradients, or none, and a mean loss
    of such a call is the rank's own. Each stage of a pipeline holds the weights of all, and runs such a call by itself.
    Calling the model after a weight has changed is an error.
    """
    setting, runtime = plan_of(model, "gathered").setting, runtime_of(uncompiled(model))
    assert runtime is not None
    with Gathering(runtime, setting.param_dtype or autocast_dtype(setting.device.type)).holding():
        yield


def writes_to(model: nn.Module) -> int:
    """Return how often its sharded weights have been written to."""
    return sum(each.shard.writes for each in model.parameters() if isinstance(each, ShardedTensor))


class Gathering:
    """What `gathered` would hold of a model that computes under autocast to `dtype`, or without if that is `None`."""

    def __init__(self, runtime: ModelRuntime, dtype: torch.dtype | None) -> None:
        self.runtime, self.dtype, self.setting = runtime, dtype, runtime.plan.setting
        self.parameters = [each for each in runtime.model.parameters() if isinstance(each, ShardedTensor)]
        self.shards = [each.shard for each in self.parameters]

    def _is_cast(self, shard: Shard) -> bool:
        return self.dtype is not None and shard.piece.dtype == torch.float32 and len(shard.layout.shape) > 1

    def _dtypes(self) -> dict[str, torch.dtype]:
        """Return the weights that are not gathered in their own dtype."""
        return self._narrowed() | {shard.name: CODE for shard in self.shards if shard.layout.scale_block}

    def _narrowed(self) -> dict[str, torch.dtype]:
        """Return the weights that can be gathered in the narrow dtype, because the model reads them in no other."""
        runtime, dtype, known = self.runtime, self.dtype, self.runtime.plan.narrowed
        is_sent = self.setting.gathers or self.setting.axes.pp.size > 1
        if dtype is None or not is_sent or not any(map(self._is_cast, self.shards)):
            return {}
        if dtype not in known:
            with dynamo.settings(limit_is_error=False), torch.autocast(self.setting.device.type, dtype):
                traces = runtime.traces_of(lambda: default_inputs(runtime.model)) or []
            found = [multiplied_narrow(each.graph, dtype) for each in traces]
            own = set.intersection(*found) if found else set()
            own |= {name for each in traces for name, other in each.like.items() if other in own}
            known[dtype] = set.intersection(*map(set, Hosts(self.setting.axes).distinct(sorted(own)).values()))
        return dict.fromkeys(known[dtype], dtype)

    def fits(self, beside: int) -> bool:
        """Whether every rank has room for it, and for `beside` more bytes. A collective."""
        narrowed, needed = self._dtypes(), 0
        for shard in self.shards:
            wanted = narrowed.get(shard.name, shard.piece.dtype)
            dtypes = [] if slices.is_whole(shard) and wanted in (shard.piece.dtype, CODE) else [wanted]
            dtypes += [self.dtype] if self.dtype and self._is_cast(shard) and shard.name not in narrowed else []
            needed += sum(slices.nbytes(shard, dtype) for dtype in dtypes)
        setting, budget = self.setting, self.setting.memory_budget
        is_gpu = setting.device.type == "cuda"
        held = torch.cuda.memory_allocated(setting.device) if is_gpu else Room(self.parameters, setting).held().state
        limit = budget * GIB if isinstance(budget, int | float) else USABLE * memory_of_rank(setting.device)
        is_too_large = needed > 0 and held + needed + beside > limit
        return not Hosts(setting.axes, "room").any(is_too_large, "asks for room to gather a model")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Gather the model for a block, unless it is gathered already. A collective."""
        runtime = self.runtime
        if runtime.is_gathered:
            yield
            return
        require_filled(runtime.model)
        runtime.share_buffers()
        Room(self.parameters, self.setting).keep({})
        with slices.holding(self.shards, self._dtypes()):
            runtime.is_gathered = True
            try:
                yield
            finally:
                runtime.is_gathered = False
