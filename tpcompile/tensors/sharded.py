"""`ShardedTensor`: a parameter, gradient or optimizer state with the dense shape, of which a rank stores one piece."""

from __future__ import annotations

import copy
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tpcompile.compat.dispatch import assert_async, is_fake
from tpcompile.compat.subclasses import make_wrapper
from tpcompile.distributed import Layout, context, fallbacks, identifiers, name_of, turns
from tpcompile.tensors import boxes, coded, hosted, pieces
from tpcompile.tensors.backward import require_first_order
from tpcompile.tensors.coded import CodedTensor
from tpcompile.tensors.wrapper import Wrapper


@dataclass
class Shard:
    """What a sharded tensor shares with its aliases."""

    piece: Tensor
    layout: Layout
    #: The parameter's name; empty for gradients and optimizer state.
    name: str = ""
    #: The `planning.Plan` of the parameter's model.
    plan: Any = None
    #: Fused optimizers do not bump `_version`, so writes are counted here.
    writes: int = 0
    from_meta: bool = False
    #: Whether a kernel has asked for its address in a forward.
    is_lent: bool = False
    #: For a gradient from under `no_sync`: this rank's term of a mean that the piece still lacks, as `[dp, piece]`.
    unaveraged: Tensor | None = None
    #: The key of that gradient's parameter.
    gradient_of: str = ""
    #: It tells the parameter's model from others that have the same names. All ranks have the same.
    model_id: str = ""
    #: How many deep copies each of the user's lines has made of it. Each is another model's weight.
    copies: Counter[str] | None = None
    #: Inside `gathered`, its `ops.gathered.Slice`. A shard that `replace` makes of this one has none.
    gathered: Any = field(default=None, init=False)
    #: Whether it was frozen when it was sharded, so that in float8 its codes are all that is kept of it.
    is_frozen: bool = False
    #: Whether that has rounded the values that it was loaded with. Values that are written later are kept.
    is_rounded: bool = False
    #: For any other weight in float8: its `Codes`, and the `Stamp` of the piece that they were made of.
    cast: Any = field(default=None, init=False)

    @property
    def key(self) -> str:
        """The parameter's name among those of all models."""
        return identifiers.key_of(self.name, self.model_id)

    @property
    def is_blank(self) -> bool:
        """Whether the parameter was built on the meta device and nothing has given it values."""
        return self.from_meta and not self.writes

    @property
    def is_spread(self) -> bool:
        """Whether reading it whole takes a collective."""
        return self.layout.cut is not None or self.layout.axes.dp.size > 1 or self.layout.axes.pp.size > 1

    @property
    def is_offloaded(self) -> bool:
        piece = self.piece
        return piece.frozen.is_offloaded if type(piece) is CodedTensor else isinstance(piece, hosted.HostTensor)

    def beside(self, piece: Tensor) -> Shard:
        """Return the shard of a new piece, such as a gradient's, in this one's layout and memory."""
        return Shard(hosted.placed(piece, self.is_offloaded), self.layout)

    def settle(self) -> None:
        """Add what is not yet averaged to the piece. A collective, if there is any."""
        if self.unaveraged is not None:
            mean = pieces.averaged(self.unaveraged, self.layout.axes, self.gradient_of)
            self.piece, self.unaveraged = self.piece + mean, None

    def dense(self) -> Tensor:
        if self.name and not is_fake(self.piece):
            turns.take_uncompiled(f"gathers {self.name}", "gather_dense", self)
        self.settle()
        return pieces.dense_of(coded.plain(self.piece), name_of(self.layout), self.key)

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return `dense` for an op that does not write. In a call inside `gathered`, that sends nothing over dp or pp.

        `dtype` is the one to which the op casts it.
        """
        if self.gathered is None or context.current.call is None:
            return self.dense()
        values = self.gathered.of(self, dtype if dtype == self.gathered.dtype else self.piece.dtype)
        return pieces.dense_of_slice(values.view(-1), self.layout).to(self.piece.dtype)

    def reshard(self, layout: Layout) -> None:
        old = self.layout
        moves = any(getattr(layout, name) != getattr(old, name) for name in ("cut", "padded", "by_experts", "stage"))
        with torch.inference_mode(False), torch.no_grad():
            if moves and self.is_blank:
                self.piece = self.beside(self.piece.new_zeros(layout.piece_numel)).piece
            elif moves:
                self.piece = self.beside(pieces.piece_of(self.dense(), layout)).piece
        self.layout = layout


class ShardedTensor(Wrapper):
    """`dispatch` gives it, and its views, their `run`."""

    shard: Shard
    #: The handle of the hook that `average_dense_gradients` adds.
    averaging: Any = None

    @staticmethod
    def __new__(cls, shard: Shard) -> ShardedTensor:
        piece = shard.piece
        self = make_wrapper(cls, shard.layout.shape, dtype=piece.dtype, device=piece.device)
        self.shard = shard
        return self

    @property
    def piece(self) -> Tensor:
        return self.shard.piece

    def full_tensor(self) -> Tensor:
        """Return the dense tensor, detached. A collective: every rank must call it."""
        with torch.no_grad():
            return self.shard.dense()

    def for_kernel(self) -> Tensor | None:
        return _lent(self.shard)

    def average_dense_gradients(self) -> None:
        """Have a dense gradient, which comes from uncompiled code, averaged over dp and sharded like this parameter."""
        if self.averaging or not (self.requires_grad and self.is_leaf):
            return
        state = vars(self)  # not `self`, which the hook would keep alive

        @torch.compiler.disable
        def cut(grad: Tensor | None) -> Tensor | None:
            if grad is None or isinstance(grad, ShardedTensor):
                return None
            require_first_order()
            shard = state["shard"]
            turns.take_uncompiled(f"averages the gradient of {shard.name}", "average_dense", shard)
            return ShardedTensor(shard.beside(pieces.averaged_piece_of(grad.to_dense(), shard.layout, shard.key)))

        self.averaging = self.register_hook(cut)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise RuntimeError(
                f"Cannot give the sharded {self.shard.name or 'tensor'} of shape {tuple(self.shape)} data of shape "
                f"{tuple(value.shape)}. Resize it before parallelize."
            )
        if isinstance(value, ShardedTensor) and value.shard.layout == self.shard.layout:
            value.shard.settle()
            self._hold(value.piece, written=True)
        else:
            fresh = ShardedTensor(replace(self.shard, piece=torch.zeros_like(self.piece, dtype=value.dtype)))
            self._hold(fresh.copy_(value.detach()).piece, written=True)  # type: ignore[attr-defined]

    def cast_(self, dtype: torch.dtype) -> None:
        if dtype != self.dtype:
            self.shard.settle()
            piece = self.piece
            self._hold(piece.in_dtype(dtype) if isinstance(piece, CodedTensor) else piece.to(dtype), written=False)

    def _hold(self, piece: Tensor, written: bool) -> None:
        """Take a new piece. It gets a new `Shard`, so that aliases, such as an earlier `.data`, keep what they hold."""
        shard = replace(self.shard, piece=piece, writes=self.shard.writes + written, unaveraged=None)
        Tensor.data.__set__(self, ShardedTensor(shard))  # type: ignore[attr-defined]
        self.shard = shard

    def describe(self) -> str:
        layout = self.shard.layout
        over_tp = f"split on dim {layout.cut.dim}" if layout.cut else "replicated"
        over_dp = f"{layout.piece_numel} elements over dp={layout.axes.dp.size}"
        stage = f", on stage {layout.stage}" if layout.axes.pp.size > 1 else ""
        return f"{over_tp} over tp={layout.axes.tp.size}, {over_dp}{stage}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        # Copies are counted line by line, so that a snapshot which one rank takes does not rename the later ones.
        line = context.users_line()
        self.shard.copies = (self.shard.copies or Counter()) + Counter([line])
        model_id = f"{self.shard.model_id}, copy {self.shard.copies[line]} of {line}"
        twin: Any = ShardedTensor(replace(self.shard, piece=self.piece.clone(), model_id=model_id, copies=None))
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
            twin.grad = copy.deepcopy(self.grad, memo)
            twin.average_dense_gradients()
            turns.weights[twin.shard.key] = twin
        return twin

    # The protocol of torch.distributed.checkpoint.

    def __create_write_items__(self, key: str, tensor: Any) -> list[Any]:
        return boxes.write_items(key, self.shard.layout, self.dtype)

    def __create_chunk_list__(self) -> list[Any]:
        self.shard.writes += 1  # only loading asks for this
        if isinstance(self.piece, CodedTensor):
            self.piece.frozen.open(on_host=True)  # the device may have no room for all of them
        return [box.chunk for box in boxes.held(self.shard.layout)]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        [box] = (box for box in boxes.held(self.shard.layout) if box.offsets == tuple(index.offset or ()))
        return box.within(hosted.memory_of(coded.plain(self.piece)))

    def __tensor_flatten__(self) -> tuple[list[str], Layout]:
        return ["piece"], self.shard.layout

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], layout: Layout, size: Any, stride: Any) -> ShardedTensor:
        return ShardedTensor(Shard(inner["piece"], layout))


class ShardedView(Wrapper):
    """A view of a sharded tensor, such as `p[0]` or `p.t()`. It gathers when read, and writes reach the pieces."""

    shard: Shard
    #: For one expert of a stack: the gathered stack, which reading takes instead, and the writes that it has seen.
    held: tuple[Tensor, int] | None

    @staticmethod
    def __new__(cls, shard: Shard, like: Tensor, held: tuple[Tensor, int] | None = None) -> ShardedView:
        self = make_wrapper(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=shard.piece.device
        )
        self.shard, self.held = shard, held
        return self

    def describe(self) -> str:
        return f"a view of {self.shard.name or 'a sharded tensor'}"

    def full_tensor(self) -> Tensor:
        return within(self, self.shard.dense())

    def for_kernel(self) -> Tensor | None:
        return None if (dense := _lent(self.shard)) is None else within(self, dense)


def _lent(shard: Shard) -> Tensor | None:
    """Return a weight gathered once for the step. Backward gets only what a forward got: an optimizer would write."""
    shard.is_lent |= context.current.call is not None and bool(shard.name)
    if not shard.is_lent:
        return None
    if shard.is_spread:
        fallbacks.report_gathered(shard.name, shard.layout.cut is not None)
    lent = context.current.lent
    if id(shard) not in lent or lent[id(shard)][1] != shard.writes:
        lent[id(shard)] = shard, shard.writes, shard.read()
    return lent[id(shard)][2]


def require_lent_unchanged() -> None:
    for shard, writes, dense in context.current.lent.values():
        if writes == shard.writes:
            same = (
                pieces.piece_of(dense, shard.layout).isclose(hosted.on_device(shard.piece), 0, 0, equal_nan=True).all()
            )
            assert_async(same, f"A custom kernel wrote to a gathered copy of {shard.name}, and the write is lost")


def within(tensor: Tensor, dense: Tensor) -> Tensor:
    if isinstance(tensor, ShardedView):
        return dense.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return dense


def stored_bytes(tensor: Tensor) -> int:
    """Return the bytes that this rank stores for a sharded or plain tensor."""
    piece = tensor.piece if isinstance(tensor, ShardedTensor) else tensor
    return math.prod(piece.shape) * (piece.stored if isinstance(piece, CodedTensor) else piece).itemsize
