"""The systems of the race. A name is a system and its flags, such as `fsdp2+compile+chunked`.

Peers are set up as torchtitan sets them up. `compile` compiles each block and the loss, and `chunked` takes the head
and loss in chunks. `sp` is sequence parallelism, `keep` keeps gathered weights for backward, and `packed` gives a
system the batch's rows end to end, without their padding. A peer's `float8` is torchao's tensorwise recipe.

`1f1b` is torch.distributed.pipelining. Its stages have about equal work, with the head counted, or with `even` equally
many blocks. `whole` compiles a stage as one graph, and not block by block.
"""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import batches
import peer_losses
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from transformers import masking_utils
from workloads import Workload

import tpcompile


@dataclass(frozen=True)
class Entry:
    """One system on one workload."""

    workload: Workload
    device: str
    #: The backend of whatever is compiled.
    backend: str
    #: The one axis of its mesh.
    axis: str
    flags: frozenset[str]
    is_peer: bool

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device, (dist.get_world_size(),), mesh_dim_names=(self.axis,))

    @property
    def data_ranks(self) -> int:
        return dist.get_world_size() if self.axis == "dp" else 1

    @property
    def is_peer_stage(self) -> bool:
        """Whether the model holds only this rank's stage, and runs backward within its call."""
        return self.is_peer and self.axis == "pp"

    @functools.cached_property
    def batch(self) -> batches.Batch:
        """This rank's rows, on the host."""
        batch, own = self.workload.batch(), dist.get_rank() % self.data_ranks
        batch = batches.repacked(batch, self.data_ranks) if "packed" in self.flags else batch
        if self.is_peer:  # no real token sees padding on its right, so an expert drops the mask for the causal kernel
            batch.pop("attention_mask", None)
        return {name: values.chunk(self.data_ranks)[own].clone() for name, values in batch.items()}

    @functools.cached_property
    def count(self) -> float:
        """What a peer divides its summed loss by, so that the mean over dp ranks is the joined batch's."""
        return batches.counted(self.workload.batch()) / self.data_ranks

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, backend=self.backend) if "compile" in self.flags else function


def _as_peer(entry: Entry, model: Any) -> Any:
    """Compile the blocks of transformers' model, and return it without PEFT's wrapper."""
    model = model.get_base_model() if entry.workload.lora else model
    if "float8" in entry.flags:
        _with_torchao(entry, model.model.layers)
    if "position_ids" in entry.batch and entry.device == "cuda" and entry.backend == "inductor":
        model.set_attn_implementation("flex_attention")  # it has no backward on the CPU
    # Systems share these classes, and one's other shapes must not give the next general kernels. Experts' rows do vary.
    for block in model.model.layers if "compile" in entry.flags else ():
        block.compile(backend=entry.backend, dynamic=None if entry.workload.has_experts else False)
    return model


def _with_torchao(entry: Entry, blocks: nn.Module) -> None:
    sys.path.append(f"{sys.prefix}/oracles")  # where the Makefile puts it
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=entry.axis == "dp")
    convert_to_float8_training(blocks, config=config, module_filter_fn=lambda module, path: "lora" not in path)


def _without_host_reads(entry: Entry) -> contextlib.AbstractContextManager[Any]:
    """Keep transformers from reading the batch on the host to choose a mask. It gets the choice that it would make."""
    if "position_ids" in entry.batch:
        return mock.patch.object(masking_utils, "is_tracing", lambda *values: True)
    return mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda position_ids: None)


def _with_loss(entry: Entry, model: Any, loss: peer_losses.Loss = peer_losses.whole) -> nn.Module:
    """Have the model return its loss, which its head computes, so that FSDP's hooks stand around both."""
    finish, loss = peer_losses.InChunks.apply if "chunked" in entry.flags else peer_losses.at_once, entry.compiled(loss)

    def head(hidden: Tensor, labels: Tensor) -> Tensor:
        weight = model.lm_head.weight
        if isinstance(weight, DTensor):
            hidden = hidden if isinstance(hidden, DTensor) else DTensor.from_local(hidden, entry.mesh, run_check=False)
            hidden = hidden.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            weight = weight.to_local()
        return finish(hidden.flatten(0, 1), weight, labels.flatten(), loss, entry.count)

    def forward(labels: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        with _without_host_reads(entry):
            hidden = model.model(**inputs).last_hidden_state
        return {"loss": model.lm_head(hidden, F.pad(labels[:, 1:], (0, 1), value=batches.IGNORED))}

    model.forward, model.lm_head.forward = forward, head
    return model


def _dense(entry: Entry) -> nn.Module:
    """Every rank runs the whole model on the whole batch."""
    return _with_loss(entry, _as_peer(entry, entry.workload.build(entry.device)))


def _dtensor(entry: Entry) -> nn.Module:
    """Attention and the MLP each take one DTensor, so that their linears share one collective in backward."""
    model, by_tokens = _as_peer(entry, entry.workload.build(entry.device)), "sp" in entry.flags
    stream, whole = Shard(1) if by_tokens else Replicate(), Replicate()
    ends = {"output_layouts": stream, "use_local_output": not by_tokens}
    plan = {
        "embed_tokens": parallel.RowwiseParallel(input_layouts=whole, **ends),
        "layers.*.self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": stream}, desired_input_kwarg_layouts={"hidden_states": whole}
        ),
        "layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "layers.*.self_attn.o_proj": parallel.RowwiseParallel(**ends),
        "layers.*.mlp": parallel.PrepareModuleInput(input_layouts=stream, desired_input_layouts=whole),
        "layers.*.mlp.[gu]*_proj": parallel.ColwiseParallel(),
        "layers.*.mlp.down_proj": parallel.RowwiseParallel(**ends),
    }
    plan |= dict.fromkeys(["layers.*.*_layernorm", "norm"] * by_tokens, parallel.SequenceParallel())
    parallel.parallelize_module(model.model, entry.mesh, plan, src_data_rank=None)  # every rank drew the same weights
    table, head = model.model.embed_tokens, model.lm_head
    own = DTensor.from_local(
        head.weight.detach().chunk(entry.mesh.size())[dist.get_rank()].clone(), entry.mesh, [Shard(0)]
    )
    head.weight = table.weight if model.config.tie_word_embeddings else nn.Parameter(own)
    table.register_forward_hook(lambda module, args, result: result.clone())  # a block cannot take a pending collective
    rank, group = dist.get_rank(), entry.mesh.get_group().group_name
    return _with_loss(entry, model, lambda logits, labels: peer_losses.Split.apply(logits, labels, rank, group))


def _fsdp2(entry: Entry) -> nn.Module:
    """The head is not freed after forward, because backward needs it first."""
    model = _dense(entry)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if entry.workload.mixed else MixedPrecisionPolicy()
    shard = functools.partial(fully_shard, mesh=entry.mesh, mp_policy=policy)
    table, last = model.model.embed_tokens, [model.model.norm, model.lm_head]
    is_tied = model.config.tie_word_embeddings
    for module in [table] * (not is_tied) + list(model.model.layers):
        shard(module, reshard_after_forward="keep" not in entry.flags)
    shard([table] * is_tied + last, reshard_after_forward=False)
    return shard(model)


def _transformers_plan(entry: Entry) -> nn.Module:
    """transformers applies its own plan while it loads. That deals a mixture's experts to the ranks."""
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        entry.workload.base(entry.device).save_pretrained(folder[0])
        dist.all_reduce(torch.zeros(1))  # a barrier between the hosts
        sizes = ["tp_size" if entry.axis == "tp" else "fsdp_size"] + ["ep_size"] * entry.workload.has_experts
        config = transformers.distributed.DistributedConfig(**dict.fromkeys(sizes, dist.get_world_size()))
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder[0], dtype=entry.workload.dtype_on(entry.device), distributed_config=config, use_kernels=False
        )  # on a GPU it would download kernels
        dist.all_reduce(torch.zeros(1))
    model = _as_peer(entry, entry.workload.adapted(base).train())
    model.loss_function = functools.partial(entry.compiled(model.loss_function), num_items_in_batch=entry.count)
    model.forward = _without_host_reads(entry)(model.forward)
    return model


class _Stage(nn.Module):
    """One stage of a Llama. The last holds the head, but leaves its product to the loss."""

    def __init__(self, model: Any, blocks: slice, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.table = model.model.embed_tokens if is_first else nn.Identity()
        self.rotary, self.blocks = model.model.rotary_emb, model.model.layers[blocks]
        self.norm, self.head = (model.model.norm, model.lm_head) if is_last else (nn.Identity(), None)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.table(inputs)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for block in self.blocks:
            hidden = block(hidden, position_embeddings=angles)  # without a mask it runs the causal kernel
        return self.norm(hidden)


def blocks_of_stage(rank: int, ranks: int, layers: int, head: float) -> slice:
    """Return a stage's blocks, so that all stages have about equal work. The head takes that of `head` blocks."""
    starts = [min(round(stage * (layers + head) / ranks), layers - (ranks - 1 - stage)) for stage in range(ranks)]
    return slice(*[*starts, layers][rank : rank + 2])


def _1f1b(entry: Entry) -> nn.Module:
    """A call runs the whole schedule. Only the last rank has a loss, scaled so that the ranks' mean is right."""
    model, rank, ranks = entry.workload.build(entry.device), dist.get_rank(), dist.get_world_size()
    blocks, is_first, is_last = model.model.layers, rank == 0, rank == ranks - 1
    head = model.lm_head.weight.numel() / sum(weight.numel() for weight in blocks[0].parameters())
    own_blocks = blocks_of_stage(rank, ranks, len(blocks), 0 if "even" in entry.flags else head)
    stage = _Stage(model, own_blocks, is_first, is_last)
    if "compile" in entry.flags:
        for module in [stage] if "whole" in entry.flags else stage.blocks:
            module.compile(backend=entry.backend, dynamic=False, fullgraph=True)
    finish = peer_losses.InChunks.apply if "chunked" in entry.flags else peer_losses.at_once
    summed = entry.compiled(peer_losses.whole)

    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return finish(hidden.flatten(0, 1), stage.head.weight, labels.flatten(), summed, entry.count)

    own = PipelineStage(stage, rank, ranks, next(stage.parameters()).device, group=entry.mesh.get_group())
    schedule = Schedule1F1B(own, entry.workload.micro_batches, loss, scale_grads=False)

    def forward(input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        target, losses = F.pad(labels[:, 1:], (0, 1), value=batches.IGNORED), []
        schedule.step(*[input_ids] * is_first, target=target, losses=losses, return_outputs=False)
        return {"loss": ranks * sum(losses, torch.zeros((), device=labels.device))}

    pipeline = nn.ModuleList([stage])
    pipeline.forward = forward
    return pipeline


def _ours(entry: Entry, expert_parallel: bool = False) -> nn.Module:
    return tpcompile.parallelize(
        entry.workload.build(entry.device),
        entry.mesh,
        backend=entry.backend,
        param_dtype=torch.bfloat16 if entry.workload.mixed else None,
        sequence_parallel="sp" in entry.flags,
        keep_weights="keep" in entry.flags,
        float8="float8" in entry.flags,
        expert_parallel=expert_parallel,
        micro_batches=entry.workload.micro_batches if entry.axis == "pp" else None,
    )


#: What builds each system, the axis of its mesh, and its flags beside `packed`.
_SYSTEMS: dict[str, tuple[Callable[[Entry], nn.Module], str, set[str]]] = {
    "dense": (_dense, "tp", {"compile", "chunked", "float8"}),
    "dtensor": (_dtensor, "tp", {"compile", "chunked", "sp"}),
    "fsdp2": (_fsdp2, "dp", {"compile", "chunked", "keep", "float8"}),
    "hf_plan": (_transformers_plan, "tp", {"compile"}),
    "hf_fsdp": (_transformers_plan, "dp", {"compile"}),
    "1f1b": (_1f1b, "pp", {"compile", "chunked", "even", "whole"}),
    "ours-tp": (_ours, "tp", {"sp", "float8"}),
    "ours-dp": (_ours, "dp", {"keep", "float8"}),
    "ours-cp": (_ours, "cp", {"float8"}),
    "ours-pp": (_ours, "pp", set()),
    "ours-ep": (functools.partial(_ours, expert_parallel=True), "dp", set()),
}


def problem_with(name: str, workload: Workload) -> str | None:
    """Say why this system cannot run this workload, if it cannot."""
    system, *flags = name.split("+")
    if system not in _SYSTEMS:
        return f"there is no system {system}. The systems are {', '.join(_SYSTEMS)}"
    _, axis, known = _SYSTEMS[system]
    known = known | ({"packed"} if workload.kind in ("chat", "groups") else set())
    if unknown := set(flags) - known:
        return f"{system} has no flag {min(unknown)} on this workload. It has {', '.join(sorted(known)) or 'none'}"
    if system == "dtensor" and (workload.lora or workload.has_experts):
        return "dtensor has a plan for a Llama without adapters alone"
    shared = ("vocab_size", "num_key_value_heads", "intermediate_size")
    if system == "dtensor" and any(workload.config[size] % workload.ranks for size in shared):
        return f"dtensor needs a vocabulary, KV heads and neurons that {workload.ranks} ranks divide"
    if axis == "dp" and workload.rows % workload.ranks:
        return f"{system} cannot share {workload.rows} rows among {workload.ranks} ranks"
    if axis == "pp" and (workload.fake or workload.config["num_hidden_layers"] < workload.ranks):
        return f"{system} needs a real rank and a layer for each stage"
    if system == "1f1b" and (workload.lora or workload.has_experts or workload.config["tie_word_embeddings"]):
        return "1f1b has stages for a Llama without adapters or tied weights alone"
    if system == "1f1b" and (workload.kind == "packed" or "packed" in flags):
        return "1f1b has no mask for packed rows"
    if system == "1f1b" and (workload.rows < workload.ranks or workload.rows % workload.micro_batches):
        return f"1f1b cannot cut {workload.rows} rows into equal micro-batches for {workload.ranks} stages"
    return None


class Trainee:
    """A system that is set up for a workload. Calling it takes one AdamW step, and returns this rank's loss."""

    def __init__(self, name: str, workload: Workload, device: str, backend: str) -> None:
        system, *flags = name.split("+")
        build, axis, _ = _SYSTEMS[system]
        self.entry = Entry(workload, device, backend, axis, frozenset(flags), is_peer=not system.startswith("ours"))
        self.model, self.has_scales = build(self.entry), False
        self.batch = {key: values.to(device) for key, values in self.entry.batch.items()}
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        # One group for each kind of tensor, since a fused step cannot mix DTensors with plain ones.
        groups = [{"params": [p for p in trained if type(p) is kind]} for kind in dict.fromkeys(map(type, trained))]
        self.optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)

    def gradient_norm(self) -> float:
        gradients = (parameter.grad for parameter in self.model.parameters() if parameter.grad is not None)
        whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in gradients)
        square = torch.stack([each.norm(dtype=torch.float64) for each in whole]).square().sum()
        if self.entry.is_peer_stage:
            dist.all_reduce(square)
        return square.sqrt().item()

    def _scale_weights(self) -> None:
        """Take all scales in one all-reduce, as torchtitan does. Those of a frozen base are taken once."""
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        if not (self.entry.workload.lora and self.has_scales):
            precompute_float8_dynamic_scale_for_fsdp(self.model)
        self.has_scales = True

    def __call__(self, after_backward: Callable[[], None] = lambda: None) -> Tensor:
        loss = self.model(**self.batch)["loss"]
        if not self.entry.is_peer_stage:
            loss.backward()
        after_backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.entry.is_peer and self.entry.axis == "dp" and "float8" in self.entry.flags:
            self._scale_weights()
        return loss.detach()
