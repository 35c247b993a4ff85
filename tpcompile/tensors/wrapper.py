"""The base of the tensors that have a dense shape, and hold less than that."""

from __future__ import annotations

import os
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _remove_file_being_saved() -> None:
    """`torch.save` opens its file before it pickles, and would leave one that looks like a checkpoint."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.save.__code__ and isinstance(file := frame.f_locals["f"], str | os.PathLike):
            if Path(file).is_file():
                Path(file).unlink(missing_ok=True)
            return


class Wrapper(Tensor):
    # Only `__torch_dispatch__`, so that Dynamo records exactly the dense model's graph.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def run(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def full_tensor(self) -> Tensor:
        """The dense tensor. A collective: every rank must call it."""
        raise NotImplementedError

    def describe(self) -> str:
        """How it is held. Printing starts no collective."""
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {self.describe()})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _remove_file_being_saved()
        raise RuntimeError(
            f"Cannot pickle {self!r}, of which this rank holds only a part. On every rank, call .full_tensor() or, "
            "for a model, tpcompile.save, tpcompile.export or tpcompile.full_state_dict."
        )

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return cls.run(op, args, kwargs or {})
