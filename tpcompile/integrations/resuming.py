"""The weights in a Trainer's checkpoint. An export holds the model, and a folder inside it what training changes."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from tpcompile.checkpoint import state, storage
from tpcompile.checkpoint.huggingface import is_peft
from tpcompile.checkpoint.weights import load_weights
from tpcompile.distributed.agreement import together
from tpcompile.runtime.planning import plan_of
from tpcompile.runtime.refusals import require_same_tensors

#: That folder, as `tpcompile.save` writes it.
STATE = "tpcompile"


def part_of(model: nn.Module, parameters: Collection[Tensor]) -> nn.Module:
    """Return a module of these parameters and the stored buffers, so that adapters are saved without the base."""
    part = nn.Module()
    for key, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, nn.Parameter):
            if tensor in parameters:
                part.register_parameter(key.replace(".", "/"), tensor)
        elif isinstance(tensor, Tensor):
            part.register_buffer(key.replace(".", "/"), tensor)
    return part


def stored_parameters(checkpoint: Path, model: nn.Module) -> set[Tensor]:
    """Return the parameters that the checkpoint's state holds, whichever are trainable now. A collective."""
    axes = plan_of(model, "Resuming").setting.axes
    keys = together(axes, "Resuming", lambda: state.stored_shapes(storage.read_index(checkpoint / STATE)))
    return {parameter for name, parameter in model.named_parameters() if name.replace(".", "/") in keys}


def load_model(checkpoint: Path, model: nn.Module, stored: set[Tensor]) -> Any:
    """Load every weight that the checkpoint has, and return its `extra`. The state's win over the export's."""
    restore = state.verified(checkpoint / STATE, part_of(model, stored))
    if is_peft(model):
        together(plan_of(model, "Resuming").setting.axes, "Resuming", lambda: _read_adapters(checkpoint, model))()
    elif not stored.issuperset(model.parameters()):
        load_weights(model, checkpoint)
    return restore()


def _read_adapters(checkpoint: Path, model: Any) -> Callable[[], None]:
    """Check the exported adapters, and return the function that loads them."""
    import peft

    adapters = {}
    for name in model.peft_config:
        file = checkpoint / ("" if name == "default" else name) / "adapter_model.safetensors"
        if file.exists() or name in model.active_adapters:
            adapters[name] = stored = load_file(file)
            wanted = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            misshapen = [key for key, tensor in wanted.items() if stored.get(key, tensor).shape != tensor.shape]
            require_same_tensors(str(file), [key for key in wanted if key not in stored], [], misshapen)

    def load() -> None:
        for name, stored in adapters.items():
            peft.set_peft_model_state_dict(model, stored, name)

    return load
