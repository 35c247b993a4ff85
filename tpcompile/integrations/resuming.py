"""The weights in a Trainer's checkpoint. An export holds the model, and a folder inside it what training changes."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from tpcompile.checkpoint import objects
from tpcompile.checkpoint.huggingface import active_adapters, has_adapters, is_peft
from tpcompile.checkpoint.loading import Checkpoint
from tpcompile.checkpoint.storage import Reader
from tpcompile.checkpoint.weights import load_weights
from tpcompile.distributed.agreement import together
from tpcompile.runtime.setup.planning import plan_of
from tpcompile.runtime.setup.refusals import require_same_tensors

#: That folder, as `tpcompile.save` writes it.
STATE = "tpcompile"


def part_of(model: nn.Module, parameters: Collection[Tensor]) -> nn.Module:
    """Return a module with the model's state but for its other parameters, so that adapters are saved alone."""
    state = model.state_dict(keep_vars=True)
    part = _WithEntries(model) if (entries := objects.entries_of(state)) else nn.Module()
    for key in (key for key in state if key not in entries):
        if not isinstance(tensor := state[key], nn.Parameter):
            part.register_buffer(key.replace(".", "/"), tensor)
        elif tensor in parameters:
            part.register_parameter(key.replace(".", "/"), tensor)
    return part


class _WithEntries(nn.Module):
    """A module whose extra state is that of all the modules of a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.models = [model]  # in a list, so that it is no submodule

    def get_extra_state(self) -> dict[str, Any]:
        return objects.entries_of(self.models[0].state_dict())

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.models[0].load_state_dict(state, strict=False)


def is_finished(checkpoint: Path) -> bool:
    """The Trainer writes its own state last."""
    try:
        return bool(json.loads((checkpoint / "trainer_state.json").read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def last_finished(folder: Path) -> str | None:
    steps = {
        int(found[1]): path for path in folder.glob("*") if (found := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    return next((str(steps[step]) for step in sorted(steps, reverse=True) if is_finished(steps[step])), None)


def stored_parameters(reader: Reader, model: nn.Module) -> set[Tensor]:
    """Return the parameters that a checkpoint's state holds, whichever are trainable now."""
    keys = reader.shapes_under("model.")
    return {parameter for name, parameter in model.named_parameters() if name.replace(".", "/") in keys}


def load_model(reader: Reader, model: nn.Module, stored: set[Tensor], with_extra: bool) -> Any:
    """Load every weight that the checkpoint has, and return its `extra`. The state's win over the export's."""
    checkpoint, state = reader.folder.parent, Checkpoint(reader, part_of(model, stored), None)
    extra = state.extra(of_first=True) if with_extra else None
    if is_peft(model) or (has_adapters(model) and (checkpoint / "adapter_config.json").exists()):
        together(plan_of(model, "Resuming").setting.axes, "Resuming", lambda: _read_adapters(checkpoint, model))()
    elif not stored.issuperset(model.parameters()):
        load_weights(model, checkpoint)
    state.restore()
    return extra


def _read_adapters(checkpoint: Path, model: Any) -> Callable[[], None]:
    """Check the exported adapters, and return the function that loads them."""
    import peft

    adapters = {}
    active = active_adapters(model)
    for name in model.peft_config if is_peft(model) else active:  # transformers saves its one active adapter
        file = checkpoint / (name if is_peft(model) and name != "default" else "") / "adapter_model.safetensors"
        if file.exists() or name in active:
            prefix = "" if is_peft(model) else "base_model.model."
            adapters[name] = stored = {key.removeprefix(prefix): each for key, each in load_file(file).items()}
            wanted = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            misshapen = [key for key, tensor in wanted.items() if stored.get(key, tensor).shape != tensor.shape]
            require_same_tensors(str(file), [key for key in wanted if key not in stored], [], misshapen)

    def load() -> None:
        for name, stored in adapters.items():
            peft.set_peft_model_state_dict(model, stored, name)

    return load
