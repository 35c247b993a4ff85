"""An estimate of what a step's kernels would take on an H100, counted from its launches on the mock GPU.

A product takes its arithmetic or its bytes, whichever is slower. Any other kernel takes the bytes of its operands and
results. Collectives, the host and the cache count for nothing. Every system gets the same count, and no clock is read.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

#: Sustained operations a second, by the bytes of an operand. That of 8 bits has never been checked on a device.
PRODUCTS = {1: 1250e12, 2: 690e12, 4: 48e12}
#: The same for the scores that attention computes. That of flex attention has never been checked on a device.
ATTENTION, FLEX_ATTENTION = 420e12, 300e12
#: Bytes a second, and the seconds that any kernel takes to start.
MEMORY, LAUNCH = 2.7e12, 2e-6
#: Backward computes the scores again, and four more products of their size, where forward has two.
_ATTENTION_BACKWARD = 2.5
_FLEX_TILE, _THIN = 128, 128
_FREE = ("empty", "new_empty", "_unsafe_view", "resize_", "set_", "record_stream", "_local_scalar_dense", "lift_fresh")
_OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")
_PRODUCTS = (
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "_scaled_mm",
    "_scaled_mm_v2",
    "_scaled_addmm",
    "_grouped_mm",
    "_scaled_grouped_mm",
)


def _bytes(*values: Any) -> int:
    """Add up the tensors that are on the device, with each broadcast dimension once."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda)
    return sum(t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)


def share_of_tiles(visible: Tensor) -> float:
    """Return the share of flex attention's tiles that this `[rows, queries, keys]` mask does not wholly hide."""
    padded = F.pad(visible, (0, -visible.shape[2] % _FLEX_TILE, 0, -visible.shape[1] % _FLEX_TILE))
    tiles = padded.unflatten(2, (-1, _FLEX_TILE)).any(3).unflatten(1, (-1, _FLEX_TILE)).any(2)
    return tiles.sum().item() * _FLEX_TILE**2 / visible.numel()


def by_kind(table: Counter[tuple[str, str]]) -> Counter[str]:
    kinds: Counter[str] = Counter()
    for (kind, _), amount in table.items():
        kinds[kind] += amount
    return kinds


class Clock(TorchDispatchMode):
    """Adds up the launches under `running`, by their kind and name.

    The mock has no values, so `flex_share` says what share of its scores flex attention computes.
    """

    supports_higher_order_operators = True

    def __init__(self, flex_share: float = 1.0) -> None:
        super().__init__()
        self.flex_share = flex_share
        self.milliseconds: Counter[tuple[str, str]] = Counter()
        self.calls: Counter[tuple[str, str]] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        run = CachingAutotuner.run

        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            self._triton(kernel.inductor_meta["kernel_name"], dict(zip(kernel.triton_meta["signature"], args)))  # noqa: B905
            return run(kernel, *args, **kwargs)

        with mock.patch.object(CachingAutotuner, "run", launch), self:
            yield

    def require_products(self, launched: int) -> None:
        """Raise unless the count has as many products as cuBLAS was given. Grouped ones may not go through it."""
        calls = by_kind(self.calls)
        plain = calls["products"] + calls["thin products"]
        if not plain <= launched <= plain + calls["grouped products"]:
            raise RuntimeError(f"The step launched {launched} products, but {plain} were counted. Teach Clock its ops.")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, namespace = kwargs or {}, getattr(func, "namespace", "")
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # a subclass's own ops come back here
        if namespace in ("tpcompile", "fsdp"):  # these are made of other ops
            with self:
                return func.redispatch(DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)
        if namespace == "aten" and func._can_decompose() and not func.has_kernel_for_dispatch_key(DispatchKey.CUDA):
            with self:  # inside another op, one such as `matmul` comes whole
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if namespace == "bitsandbytes":
            self._four_bit(func._opname, args, result)
        elif namespace == "aten" and not func.is_view and not func._opname.startswith(_FREE):
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
            if _bytes(args, kwargs, result):
                self._aten(func._opname, args, named, result)
        return result

    def _add(self, kind: str, name: str, moved: int, seconds: float = 0) -> None:
        self.milliseconds[kind, name] += 1000 * (LAUNCH + max(seconds, moved / MEMORY))
        self.calls[kind, name] += 1

    def _product(self, left: Tensor, right: Tensor, others: Any, kind: str | None = None) -> None:
        """In a grouped product, each row or column of the operand that is not a stack meets one matrix."""
        rows = left.shape[-2] if kind else left.shape[:-1].numel()
        kind = kind or ("thin products" if min(*left.shape[-2:], right.shape[-1]) <= _THIN else "products")
        seconds = 2 * rows * left.shape[-1] * right.shape[-1] / PRODUCTS[left.itemsize]
        self._add(kind, f"{left.dtype} {list(left.shape)} × {list(right.shape)}", _bytes(left, right, others), seconds)

    def _attention(self, name: str, query: Tensor, key: Tensor, share: float, rate: float, is_backward: bool) -> None:
        work = 4 * query.numel() * key.shape[-2] * share * (_ATTENTION_BACKWARD if is_backward else 1)
        self._add("attention", name, 0, work / rate)

    def _aten(self, name: str, args: Any, named: dict[str, Any], result: Any) -> None:
        tensors = [value for value in args if isinstance(value, Tensor)]
        if name.rstrip("_") in _PRODUCTS:
            added = tensors.pop(0) if "add" in name else None
            others = added if named.get("beta", 1) else None, result
            self._product(*tensors[:2], others, "grouped products" if "grouped" in name else None)
        elif "attention" in name:  # under a mask that is written out, a kernel computes every score
            share = 0.5 if named.get("is_causal") else 1
            self._attention(name, named["query"], named["key"], share, ATTENTION, "backward" in name)
        elif name == "_fused_adamw_":
            self._add("optimizer", name, _bytes(args[:4], args[0], args[2:4]))
        elif name in ("embedding", "index", "index_select", "gather"):
            self._add("eager", name, 2 * _bytes(result))
        elif name in ("nll_loss_forward", "index_copy_"):
            self._add("eager", name, 2 * _bytes(tensors[1:]))
        else:
            reads_first = not (name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"))
            written = named.get("out", args[0] if name.endswith("_") else result)
            self._add("eager", name, _bytes(args if reads_first else args[1:], written))

    def _triton(self, name: str, arguments: dict[str, Any]) -> None:
        if "arg_Q" in arguments:
            query, key, is_backward = arguments["arg_Q"], arguments["arg_K"], "arg_DO" in arguments
            name = "flex_attention" + "_backward" * is_backward
            self._attention(name, query, key, self.flex_share, FLEX_ATTENTION, is_backward)
        else:
            written_back = [value for argument, value in arguments.items() if argument.startswith("in_out")]
            self._add("triton", name.removeprefix("triton_"), _bytes(arguments, written_back))

    def _four_bit(self, name: str, args: Any, result: Any) -> None:
        """bitsandbytes launches its own kernels. Above 1,536 rows its product writes the weight out, and multiplies."""
        if name != "gemm_4bit":
            return self._add("4-bit", name, _bytes(args, result))
        rows, codes, shape, scales = args[:4]
        weight = rows.new_empty(1).as_strided((shape[1], shape[0]), (0, 0))
        dense = weight.numel() * weight.itemsize
        self._add("4-bit", "dequantize_4bit", _bytes(codes, scales) + dense)
        return self._product(rows.flatten(0, -2), weight, result)
