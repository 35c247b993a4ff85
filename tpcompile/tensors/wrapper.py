"""The base of the tensors that have a dense shape, and hold less than that."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from tpcompile.compat.dispatch import OpOverload, outside_inference
from tpcompile.compat.libraries import remedy
from tpcompile.compat.subclasses import NO_TORCH_FUNCTION
from tpcompile.distributed import context

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Wrapper(Tensor):
    # Only `__torch_dispatch__`, so that Dynamo records exactly the dense model's graph.
    __torch_function__ = NO_TORCH_FUNCTION

    #: `(op, args, kwargs)`: runs an op that has such a tensor among its arguments.
    run: ClassVar[Any]

    def full_tensor(self) -> Tensor:
        """Return the dense tensor. A collective: every rank must call it."""
        raise NotImplementedError

    def describe(self) -> str:
        """Say how it is held. Printing starts no collective."""
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {self.describe()})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def for_kernel(self) -> Tensor | None:
        """Return the dense tensor with this one's strides, in memory that outlasts a kernel's launch. A collective."""
        raise NotImplementedError

    @torch.compiler.disable
    def data_ptr(self) -> int:
        """A Triton kernel in code that is not compiled asks for this, and no op tells us of its read."""
        with torch.no_grad():
            dense = self.for_kernel() if context.computing() and not torch.compiler.is_compiling() else None
        return super().data_ptr() if dense is None else dense.data_ptr()

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(
            f"Cannot pickle {self!r}, of which this rank holds only a part. On every rank, call .full_tensor() or, "
            "for a model, tpcompile.save, tpcompile.export or tpcompile.full_state_dict. In save's extra it may "
            "stand in a dict, a list or a tuple." + remedy()
        )

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with outside_inference():  # a view shares its base's version counter, which an inference tensor lacks
                return cls.run(op, args, kwargs or {})
        return cls.run(op, args, kwargs or {})
