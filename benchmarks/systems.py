"""The systems of the race. Each turns a workload into a model, and a function that runs its forward and backward."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from workloads import Workload

import tpcompile

Trained = tuple[torch.nn.Module, Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Entry:
    workload: Workload
    device: str
    #: The backend of whatever is compiled.
    backend: str

    def mesh(self, axis: str) -> DeviceMesh:
        return init_device_mesh(self.device, (dist.get_world_size(),), mesh_dim_names=(axis,))

    def blocks(self, model: Any, compiled: bool) -> list[torch.nn.Module]:
        blocks = list(model.get_decoder().layers)
        for block in blocks if compiled else ():
            block.compile(backend=self.backend)
        return blocks


def _own_loss(entry: Entry, model: Any, by_rows: bool = False) -> Callable[[Tensor], Tensor]:
    def run(ids: Tensor) -> Tensor:
        ids = ids.chunk(dist.get_world_size())[dist.get_rank()] if by_rows else ids
        loss = model(**entry.workload.inputs(ids)).loss
        loss.backward()
        return loss

    return run


def dense(entry: Entry, compiled: bool) -> Trained:
    """Every rank runs the whole model on the whole batch."""
    model = entry.workload.build(entry.device)
    return model, _own_loss(entry, torch.compile(model, backend=entry.backend) if compiled else model)


def dtensor(entry: Entry, compiled: bool) -> Trained:
    model, mesh = entry.workload.build(entry.device), entry.mesh("tp")
    split = functools.partial(parallelize_module, src_data_rank=None)  # every rank drew the same weights
    for block in entry.blocks(model, compiled):
        linears = [name for name, module in block.named_modules() if isinstance(module, torch.nn.Linear)]
        ends = ("o_proj", "down_proj")
        split(block, mesh, {n: RowwiseParallel() if n.endswith(ends) else ColwiseParallel() for n in linears})
    split(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    split(model.lm_head, mesh, ColwiseParallel(output_layouts=Shard(-1), use_local_output=False))
    # A compiled block cannot take a collective that is still pending.
    model.model.embed_tokens.register_forward_hook(lambda module, args, result: result.clone())

    def run(ids: Tensor) -> Tensor:
        with loss_parallel():
            inputs = entry.workload.inputs(ids)
            labels = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
            loss = F.cross_entropy(model(**inputs).logits.float().flatten(0, 1), labels.flatten())
            loss.backward()
        return loss.to_local()

    return model, run


def hf_plan(entry: Entry, compiled: bool, axis: str = "tp_size") -> Trained:
    """transformers' own plan, which it applies while loading. It deals a mixture's experts to the ranks."""
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        entry.workload.base(entry.device).save_pretrained(folder[0])
        dist.barrier()
        sizes = [axis] + ["ep_size"] * entry.workload.has_experts
        config = transformers.distributed.DistributedConfig(**dict.fromkeys(sizes, dist.get_world_size()))
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder[0], dtype=entry.workload.dtype_on(entry.device), distributed_config=config
        )
        dist.barrier()
    model = entry.workload.adapted(base).train()
    entry.blocks(model, compiled)
    return model, _own_loss(entry, model, by_rows=axis != "tp_size")


def hf_fsdp(entry: Entry, compiled: bool) -> Trained:
    return hf_plan(entry, compiled, "fsdp_size")


def fsdp2(entry: Entry, compiled: bool) -> Trained:
    model, mesh = entry.workload.build(entry.device), entry.mesh("dp")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if entry.workload.mixed else MixedPrecisionPolicy()
    for module in (*entry.blocks(model, compiled), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model, _own_loss(entry, model, by_rows=True)


def ours(entry: Entry, axis: str, **options: bool) -> Trained:
    model, dtype = entry.workload.build(entry.device), torch.bfloat16 if entry.workload.mixed else None
    tpcompile.parallelize(model, entry.mesh(axis), backend=entry.backend, param_dtype=dtype, **options)
    return model, _own_loss(entry, model, by_rows=axis == "dp")


SYSTEMS: dict[str, Callable[[Entry], Trained]] = {
    "ours-tp": functools.partial(ours, axis="tp"),
    "ours-tp+sp": functools.partial(ours, axis="tp", sequence_parallel=True),
    "ours-dp": functools.partial(ours, axis="dp"),
    "ours-cp": functools.partial(ours, axis="cp"),
    "ours-ep": functools.partial(ours, axis="dp", expert_parallel=True),
    "ours-dp+keep": functools.partial(ours, axis="dp", keep_weights=True),
} | {
    peer.__name__ + "+compile" * compiled: functools.partial(peer, compiled=compiled)
    for peer in (dense, dtensor, hf_plan, hf_fsdp, fsdp2)
    for compiled in (False, True)
}
