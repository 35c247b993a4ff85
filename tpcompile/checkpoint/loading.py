"""`load`: restoring what `save` wrote, on any mesh."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from tpcompile.checkpoint import format_1, objects, optimizers, pickles, quantized
from tpcompile.checkpoint.initialize import fill_buffers
from tpcompile.checkpoint.optimizers import Optimizers
from tpcompile.checkpoint.saving import FORMAT, Folder, codes_of, finish_saving
from tpcompile.checkpoint.storage import Reader
from tpcompile.compat.distributed import flattened
from tpcompile.compat.modules import uncompiled
from tpcompile.distributed import context, rng
from tpcompile.distributed.agreement import together
from tpcompile.distributed.hosts import Hosts
from tpcompile.ops import scaling
from tpcompile.runtime.setup import planning
from tpcompile.runtime.setup.refusals import require_same_tensors


def load(folder: Folder, model: nn.Module, optimizer: Optimizers = None, *, weights_only: bool = True) -> Any:
    """Restore what `save` wrote, on any mesh, and return the `extra` that this rank gave. A collective.

    A checkpoint that is incomplete, damaged or does not fit is refused before anything changes. So is one that holds
    objects other than tensors and plain data, unless `weights_only=False`: unpickling those can run any code.
    """
    checkpoint = Checkpoint(opened(Path(folder), model, weights_only), model, optimizer)
    extra = checkpoint.extra()
    checkpoint.restore()
    return extra


def opened(folder: Path, model: nn.Module, weights_only: bool) -> Reader:
    """Read a checkpoint's index, which grows with the ranks that have written it. A collective."""
    setting = planning.plan_of(model, "load").setting
    finish_saving()
    return together(setting.axes, "Loading", lambda: Reader(folder, weights_only, setting.device))


class Checkpoint:
    """A checkpoint that is intact and fits the model. Making one, and each public method, is a collective."""

    def __init__(self, reader: Reader, model: nn.Module, optimizer: Optimizers) -> None:
        setting = planning.plan_of(model, "load").setting
        self.model, self.stepping = model, optimizers.as_list(optimizer)
        self.axes, self.device = setting.axes, setting.device
        own_damage = together(self.axes, "Loading", lambda: self._open(reader))
        if damage := next(filter(None, Hosts(self.axes).distinct(own_damage).values()), None):
            raise self.reader.damaged(damage)

    def _open(self, reader: Reader) -> str | None:
        """Read all but the weights and `extra`. Return any damage in this rank's share of the weights."""
        self.reader, stored = reader, reader.shapes_under("model.")
        if not any(key.startswith("_orig_mod.") for key in stored):  # format 1 may have a compiled model's keys
            self.model = uncompiled(self.model)
        state, self.format = self.model.state_dict(), reader.value("tpcompile.format")
        if self.format > FORMAT:
            raise ValueError(
                f"{reader.folder} has format {self.format}, but this tpcompile reads up to {FORMAT}. Upgrade it."
            )
        if self.format == 1:
            self._open_format_1(state)
        else:
            self._open_own(state)
        self.forms = quantized.other_forms(self.model, stored)
        self._require_fit(stored, state | self.forms)
        if self.stepping:
            optimizers.check(reader.folder, self.options, self.model, self.stepping)
        prefixes = ("model.", *["optimizer."] * bool(self.stepping))
        keys = {key for key in reader.shapes_under("") if key.startswith(prefixes)}
        return reader.first_damage(keys, self.axes.rank, self.axes.size)

    def _open_format_1(self, state: dict[str, Any]) -> None:
        self.details = format_1.details(self.reader)
        self.options, self.randoms = self.details["optimizer"], self.details["random"]
        self.buffers: dict[str, torch.Tensor] = {}
        self.entries = format_1.entries(self.reader, objects.entries_of(state))

    def _open_own(self, state: dict[str, Any]) -> None:
        self.details = pickles.archive_from(self.reader.value("tpcompile.details"), weights_only=True)
        ranks = self.details["ranks"]
        self.notes, self.randoms = [each["notes"] for each in ranks], [each["random"] for each in ranks]
        self.saved_as = objects.saved_as(self.axes, [each["place"] for each in ranks])
        own = self.saved_as or 0
        self.options = self._value("optimizer", 0) if self.stepping else None
        self.buffers = {} if self.notes[own]["buffers"] == self.notes[0]["buffers"] else self._value("buffers", own)
        self.entries = self._value("entries", own)
        missing = [key for key in objects.entries_of(state) if key not in self.entries]
        require_same_tensors(str(self.reader.folder), missing, [], [])

    def _value(self, name: str, rank: int) -> Any:
        """Return what a rank of the save gave or, if that was `None`, what rank 0 gave."""
        note = self.notes[rank].get(name) or self.notes[0].get(name)
        return note and objects.unpack(objects.Note(**note), self.reader, self.model, self.axes)

    def _require_fit(self, stored: dict[str, tuple[int, ...]], state: dict[str, Any]) -> None:
        folder, whole = self.reader.folder, objects.entries_of(state)
        wanted = {key: tuple(value.shape) for key, value in state.items() if key not in whole}
        missing = [key for key, size in wanted.items() if key not in stored and 0 not in size]
        inside = tuple(f"{key}." for key in whole)
        extra = [key for key in stored if not (key in wanted or key.startswith(inside) or "_extra_state" in key)]
        misshapen = [
            f"{key} is {stored[key]} and not {size}" for key, size in wanted.items() if stored.get(key, size) != size
        ]
        require_same_tensors(str(folder), missing, extra, misshapen)
        for key, kind in codes_of(self.model).items():
            if (theirs := self.details.get("codes", {}).get(key, kind)) != kind:
                raise ValueError(f"{key} is {theirs} in {folder}, but {kind} in the model, which is unchanged.")

    def extra(self, of_first: bool = False) -> Any:
        """Return this rank's `extra`, or rank 0's."""
        if self.format == 1:
            return self.details["extra"]
        distinct = {notes["extra"]["key"] for notes in self.notes if "extra" in notes}
        if self.saved_as is None and len(distinct) > 1 and not of_first:
            context.warn_user(
                f"The ranks that saved {self.reader.folder} gave different values of extra. This mesh has another "
                "number of data ranks, so all of them get rank 0's."
            )
        return together(self.axes, "Loading", lambda: self._value("extra", 0 if of_first else self.saved_as or 0))

    def restore(self) -> None:
        """Write into the model, the optimizers and the default generators."""
        model = self.model
        quantized.take_forms(model, self.forms)
        if dense := [key for key, blank in self.forms.items() if blank.is_floating_point()]:
            context.warn_user(
                f"{self.reader.folder} holds dense stacks of experts, so the model's are no longer in 4 bits: "
                f"{context.listed(dense, 3)}. To build it so, name their modules in llm_int8_skip_modules."
            )
            for key in dense:  # it goes on training if it did
                model.get_parameter(key).requires_grad_(bool(self.reader.shapes_under(f"optimizer.{key}.")))
        moments = optimizers.blank_state(self.reader, self.options, model) if self.stepping else {}
        fill_buffers(model)
        state = model.state_dict(keep_vars=True)
        weights = {key: state[key].detach() for key in state.keys() - objects.entries_of(state).keys()}
        together(self.axes, "Loading", lambda: self.reader.fill(flattened({"model": weights, "optimizer": moments})[0]))
        scaling.store(model.parameters())
        for key, own in self.buffers.items():
            weights[key].copy_(own)
        held = {*model.parameters(), *model.buffers()}
        made_by_hooks = {key: each for key, each in weights.items() if state[key] not in held}
        model.load_state_dict(self.entries | made_by_hooks, strict=False)
        if self.stepping:
            optimizers.restore(model, self.stepping, moments, self.options)
        generators = rng.generators(self.device)
        for kind, data in self.randoms[self.axes.rank % len(self.randoms)].items():
            if kind in generators:
                generators[kind].set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
