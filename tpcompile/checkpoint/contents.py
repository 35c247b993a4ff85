"""The tensors that a model's files hold. The library's own `save_pretrained` names them, run on lazy tensors.

`export` has it write them, and `dense_weights` takes them from it unread.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tpcompile.checkpoint import gathering, lazy, merging, publish
from tpcompile.checkpoint.gathering import Source
from tpcompile.checkpoint.huggingface import active_adapters, base_of, has_adapters, is_peft, is_transformers
from tpcompile.compat import saved_models
from tpcompile.compat.libraries import replaced
from tpcompile.compat.modules import swapped, uncompiled
from tpcompile.distributed.agreement import together
from tpcompile.distributed.hosts import Hosts
from tpcompile.runtime.setup import planning
from tpcompile.runtime.setup.refusals import require_filled

#: It stands in for safetensors' `save_file(tensors, file, metadata)`.
Write = Callable[..., None]
#: It takes a folder, a `Write`, and a lazy tensor for each source. It puts all but the weights into the folder.
Save = Callable[[Path, Write, dict[str, Tensor]], None]


def dense_weights(model: Any, merge_lora: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Give the name and the whole value of each tensor that `export` would write, one at a time, on every rank.

    Each step is a collective, so all ranks must take the same number. A tensor is a contiguous copy on the mesh's
    device. Active adapters are merged in, if there are any, and 4-bit weights are dequantized. With
    `merge_lora=False`, a model with adapters gives only the active one's tensors. The model is not changed.
    """
    setting, model, options = planning.plan_of(model, "dense_weights").setting, uncompiled(model), {}
    if is_peft(model) and not merge_lora:
        options["selected_adapters"] = active = active_adapters(model)
        if len(active) > 1:
            raise ValueError(f"The active adapters {active} have tensors of the same names. Merge them, or set one.")
    sources, save = of(model, merge_lora and has_adapters(model), **options)
    state, named = gathering.on_all(sources, setting.axes.storage, setting.device), dict[str, Tensor]()
    hosts = Hosts(setting.axes.storage, "dense_weights")

    def collect() -> None:
        """No generation config is saved, because transformers refuses one whose fields do not fit together."""
        with tempfile.TemporaryDirectory() as folder, replaced(base_of(model), create=True, can_generate=lambda: False):
            save(Path(folder), lambda tensors, *_, **__: named.update(tensors), state)

    together(hosts, "dense_weights", collect)
    return _read_in_turn(named, hosts, setting.device)


def _read_in_turn(named: Mapping[str, Tensor], hosts: Hosts, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in named.items():
        if len(names := hosts.distinct(name, f"takes {name} from dense_weights")) > 1:
            raise RuntimeError(f"Ranks take different tensors from dense_weights: {names}. All must take each one.")
        yield name, lazy.of(tensor).whole().to(device)


def of(model: Any, merge_lora: bool, **options: Any) -> tuple[dict[str, Source], Save]:
    """Return a model's dense tensors, and how to save them. `options` go to `save_pretrained`. A collective."""
    require_filled(model)
    if merge_lora and any(each.is_prompt_learning or each.is_adaption_prompt for each in model.peft_config.values()):
        raise ValueError("Learned prompts cannot be merged into weights. Pass merge_lora=False.")
    sources = merging.merged(model) if merge_lora else merging.unmerged(model)
    if is_peft(model) and not merge_lora:
        return sources, functools.partial(_save_adapters, model, _prompts(model), **options)
    return sources, functools.partial(_save_model, base_of(model), merge_lora, **options)


def unties(model: Any, state: Mapping[str, Any]) -> bool:
    """Whether merged adapters have made a transformers model's tied weights differ."""
    return any(state.get(target) is not state.get(source) for target, source in model.all_tied_weights_keys.items())


@torch.no_grad()
def _prompts(model: Any) -> dict[str, Tensor]:
    """Return each adapter's learned prompt. PEFT runs a module for it, which is a collective."""
    learned = [name for name, config in model.peft_config.items() if config.is_prompt_learning]
    return {name: model.get_prompt_embedding_to_save(name) for name in learned}


def _save_adapters(
    model: Any, prompts: Mapping[str, Tensor], folder: Path, write: Write, state: dict[str, Tensor], **options: Any
) -> None:
    weights = {name: state[name] for name, _ in model.named_parameters() if name in state}
    with (
        replaced(model, get_prompt_embedding_to_save=prompts.__getitem__),
        swapped(model, weights),  # PEFT takes some from the model, and not from the state
        saved_models.writing_by(write, True),
    ):
        type(model).save_pretrained(model, str(folder), state_dict=state, **options)


def _save_model(model: Any, merged: bool, folder: Path, write: Write, state: dict[str, Tensor], **options: Any) -> None:
    if not is_transformers(model):
        return write(state, folder / publish.WEIGHTS, {"format": "pt"})
    model = saved_models.for_saving(model, merged)
    if merged and unties(model, state):
        model.config.tie_word_embeddings = False
    if not saved_models.knows_ties(model, state):
        state = {key: tensor.clone() for key, tensor in state.items()}
    with saved_models.writing_by(write, False):
        type(model).save_pretrained(model, str(folder), state_dict=state, **options)
