"""Models and options that could not be trained rightly, refused by name."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.multiprocessing.reductions import StorageWeakRef

from tpcompile.compat import inductor
from tpcompile.compat.libraries import remedy
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed.context import listed
from tpcompile.distributed.job import memory_of_rank
from tpcompile.distributed.mesh import require_float8, require_native
from tpcompile.passes.ir.setting import Options
from tpcompile.runtime.setup.planning import Plan
from tpcompile.runtime.setup.quantized import QuantizedLinear, layers_of
from tpcompile.tensors import ShardedTensor, hosted

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel, FullyShardedDataParallel)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize needs an nn.Module, but got {type(model).__name__}. Call parallelize(model, mesh)."
        )
    for path, module in model.named_modules():
        name, kind = path or "The model", type(module).__name__
        if isinstance(module, FSDPModule):
            raise ValueError(f"{name} is already sharded by FSDP's fully_shard. Pass the plain model.")
        if isinstance(module, _WRAPPERS) or uncompiled(module) is not module:
            raise ValueError(f"{name} is wrapped in {kind}. Pass the plain model.")
        if any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
            raise ValueError(
                f"{name} ({kind}) holds quantized weights, which cannot be sharded. Dequantize them first."
            )
    in_4_bits = layers_of(model)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, ShardedTensor):
            raise ValueError(
                f"The model is already parallelized: {name} is sharded. To change the mesh, load "
                "tpcompile.full_state_dict(model) into a new dense model and parallelize that."
            )
        quantized = parameter.is_quantized or (
            parameter.ndim > 1 and parameter.itemsize == 1 and parameter.dtype != torch.bool and name not in in_4_bits
        )
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided or quantized:
            raise ValueError(
                f"{name} is a {type(parameter).__name__} with layout {parameter.layout} and dtype {parameter.dtype}. "
                "Only dense parameters and bitsandbytes' 4-bit linears can be sharded: not quantized ones of other "
                "formats, nor sparse, lazy or already distributed ones."
            )
    for name, buffer in model.named_buffers():
        if buffer.layout != torch.strided or buffer.is_quantized:
            raise ValueError(
                f"The buffer {name} is sparse or quantized ({buffer.layout}, {buffer.dtype}). Make it dense."
            )


def _elements(tensor: Tensor, mask: Tensor) -> Tensor:
    """Return the tensor's view of a mask that has one entry for each byte of its storage."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return mask.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), tensor.storage_offset() * tensor.itemsize)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage share an element. Columns of one matrix interleave, and share none."""
    starts, ends = zip(hosted.bytes_spanned(first), hosted.bytes_spanned(second), strict=True)
    if max(starts) >= min(ends):
        return False
    mask = torch.zeros(max(ends), dtype=torch.bool, device="cpu")
    _elements(first, mask).fill_(True)
    return bool(_elements(second, mask).any())


def _check_storages(model: nn.Module) -> None:
    """Refuse two tensors that one optimizer step would change together. Each would get shards of its own."""
    views = defaultdict(list)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.numel():
            views[StorageWeakRef(tensor.untyped_storage())].append((name, tensor))
    pairs = (pair for sharing in views.values() for pair in itertools.combinations(sharing, 2))
    for (name, first), (other, second) in pairs:
        if (first.requires_grad or second.requires_grad) and _overlap(first, second):
            raise ValueError(
                f"{name} and {other} are two tensors in the same memory, and would drift apart once they are sharded. "
                "To tie them, let both modules hold one nn.Parameter, and transpose or slice it in forward. With PEFT, "
                "turn ensure_weight_tying off. To train them apart, clone one."
            )


def check(model: nn.Module, backend: str | None, options: Options, device: torch.device) -> None:
    param_dtype = options.param_dtype
    _check_model(model)
    _check_storages(model)
    if backend not in ("inductor", "eager", None):
        raise ValueError(f"backend must be 'inductor', 'eager' or None, but is {backend!r}.")
    require_native(param_dtype, device, "param_dtype")
    if options.float8:
        require_float8(device)
    for name, parameter in model.named_parameters():
        require_native(parameter.dtype, device, name)
        if param_dtype not in (None, torch.bfloat16, torch.float16, parameter.dtype) and parameter.is_floating_point():
            raise ValueError(
                f"param_dtype must be bfloat16, float16 or {name}'s own {parameter.dtype}, not {param_dtype}."
            )
    if backend == "inductor":
        inductor.require_compiler(device)


def require_room_on_host(model: nn.Module, plan: Plan) -> None:
    """Refuse to offload more than the machine has. Pinned memory is never swapped, so the machine would stall."""
    named = model.named_parameters()
    pieces = ((plan.layout(name, p.shape).piece_numel * p.itemsize, p.requires_grad) for name, p in named)
    needs = hosted.pinned_bytes(pieces, per_trained=1)
    if needs > (has := memory_of_rank(torch.device("cpu"))):
        raise ValueError(
            f"offload=True needs {needs / 2**30:.3g} GiB of the host's memory for this rank's weights and gradients, "
            f"and more for its optimizer. Its share of this machine's is {has / 2**30:.3g} GiB. Use more machines, or "
            "train adapters on a frozen or 4-bit base."
        )


@functools.cache
def refuse_later_wrappers() -> None:
    """Make DDP's and FSDP's constructors refuse a parallelized model, whose shards they would mix up."""

    def refuse(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if (
            isinstance(parent, _WRAPPERS)
            and child is not None
            and any(isinstance(p, ShardedTensor) for p in child.parameters())
        ):
            raise RuntimeError(
                f"A parallelized model cannot be wrapped in {type(parent).__name__}: it averages its own gradients."
                + remedy("Call it as it is, and give its data loader tpcompile.sampler.")
            )

    nn.modules.module.register_module_module_registration_hook(refuse)


def description(model: nn.Module) -> dict[str, Any]:
    """Return what must be the same on every rank."""
    facts: dict[str, Any] = {
        name: (tuple(t.shape), t.dtype, "trainable" if t.requires_grad else "frozen", "meta" if t.is_meta else "real")
        for name, t in (*model.named_parameters(), *model.named_buffers())
    }
    return facts | {f"the module {path or 'at the root'}": _kind(module) for path, module in model.named_modules()}


def _kind(module: nn.Module) -> str:
    """Return a module's class and, for torch's own modules, options such as an epsilon or a dropout rate."""
    own = type(module).__module__.startswith("torch.nn.modules.")
    if isinstance(module, QuantizedLinear):
        return f"{module.quant_type} in blocks of {module.blocksize}, multiplied in {module.compute_dtype}"
    lists_devices = isinstance(module, nn.ParameterList | nn.ParameterDict)
    return f"{type(module).__name__}({module.extra_repr() if own and not lists_devices else ''})"


def require_filled(model: nn.Module) -> None:
    left = blank_parameters(model) + [name for name, buffer in model.named_buffers() if buffer.is_meta]
    if left:
        raise RuntimeError(
            f"The model was built on the meta device and has no values yet for {listed(left, 3)}. "
            "Call tpcompile.load_weights, tpcompile.load or tpcompile.init_weights first."
        )


def blank_parameters(model: nn.Module) -> list[str]:
    return [name for name, p in model.named_parameters() if isinstance(p, ShardedTensor) and p.shard.is_blank]


def require_same_tensors(where: str, missing: list[str], extra: list[str], misshapen: list[str]) -> None:
    problems = {"Missing": missing, "Not in the model": extra, "Of another shape": misshapen}
    if any(problems.values()):
        details = " ".join(f"{what}: {listed(names)}." for what, names in problems.items() if names)
        raise ValueError(f"The tensors in {where} do not fit the model, which is unchanged. {details}")
