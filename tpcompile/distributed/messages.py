"""Tensors that one stage sends to another. Both know the shape and the strides, so only the bytes travel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tpcompile.distributed import collectives
from tpcompile.distributed.axes import Axis


@dataclass(frozen=True)
class Form:
    """What compiled code expects of a tensor. With a stride of zero, the repeats are not sent."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def span(self) -> int:
        return all(self.shape) * (
            1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        )

    def contiguous(self) -> "Form":
        return replace(self, strides=torch.empty(self.shape, device="meta").stride())

    def blank(self) -> Tensor:
        return torch.empty(self.span, dtype=self.dtype, device=self.device)

    def flat(self, tensor: Tensor) -> Tensor:
        """Return the vector of which `shaped` makes this tensor again."""
        tensor = tensor.detach().to(self.dtype).resolve_conj().resolve_neg()
        if any(
            own != step and size > 1 for own, size, step in zip(tensor.stride(), self.shape, self.strides, strict=True)
        ):
            distinct = tuple(slice(None if step else 1) for step in self.strides)
            (copy := self.shaped(self.blank()))[distinct] = tensor[distinct]
            tensor = copy
        return tensor.as_strided((self.span,), (1,))

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)


class Mail:
    """One rank's messages. Any two ranks must start theirs in the same order, as NCCL runs them in that."""

    def __init__(self, axis: Axis, device: torch.device) -> None:
        self.axis, self.device, self.group = axis, device, collectives.process_group(axis)
        self.sending: list[Any] = []

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Go around an exchange of messages. After an error in it, this rank's next collective raises at once."""
        try:
            yield
        except BaseException as error:
            if ledger := collectives.ledger_of(self.axis):
                ledger.note = ledger.note or f"the other stages still wait in a call that raised {type(error).__name__}"
            raise

    def send(self, tensor: Tensor, form: Form, to: int) -> None:
        data = form.flat(tensor).to(self.device).view(torch.uint8)
        with collectives.on_axis(self.axis):
            self.sending += [dist.isend(data, group=self.group, group_dst=to)] if form.span else []

    def receive(self, form: Form, source: int) -> collectives.Pending:
        flat = replace(form, device=self.device).blank()
        with collectives.on_axis(self.axis):
            work = dist.irecv(flat.view(torch.uint8), group=self.group, group_src=source) if form.span else None

        def arrived() -> Tensor:
            self._wait([work])
            return form.shaped(flat.to(form.device))

        return arrived

    def flush(self) -> None:
        """Wait for what was sent, which frees it."""
        sending, self.sending = self.sending, []
        self._wait(sending)

    def _wait(self, works: list[Any]) -> None:
        with collectives.on_axis(self.axis):
            for work in filter(None, works):
                work.wait()

    def shared(self, tensors: list[Tensor | None], forms: list[Form], source: int) -> list[Tensor]:
        """Return one stage's tensors on every stage. The single numbers of a dtype take one broadcast together."""

        def broadcast(flat: Tensor) -> Tensor:
            return collectives.broadcast(flat.to(self.device), self.axis, source=source)

        flats = [form.blank() if own is None else form.flat(own) for own, form in zip(tensors, forms, strict=True)]
        numbers = iter(collectives.in_buckets([each.to(self.device) for each in flats if len(each) == 1], broadcast))
        arrived = [next(numbers).clone() if len(each) == 1 else broadcast(each) for each in flats]
        return [form.shaped(each.to(form.device)).detach() for each, form in zip(arrived, forms, strict=True)]
