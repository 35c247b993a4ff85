"""Where transformers and PEFT read and write their weight files, so that they can be given tensors of ours."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def has_own_adapters(model: nn.Module) -> bool:
    """Whether transformers' `add_adapter` or `load_adapter` has put adapters into the model."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


@contextlib.contextmanager
def loading_by(load: Callable[..., Any]) -> Iterator[None]:
    """Have every model class's `from_pretrained` return `load(stock, **keywords)`. The innermost such block counts."""
    from transformers import PreTrainedModel

    method = vars(PreTrainedModel)["from_pretrained"].__func__
    stock = vars(method).get("stock", method)

    @functools.wraps(stock)
    def from_pretrained(cls: type, *args: Any, **keywords: Any) -> Any:
        return load(functools.partial(stock, cls, *args), **keywords)

    vars(from_pretrained)["stock"] = stock
    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield


@contextlib.contextmanager
def reading_by(
    read: Callable[[Any, list[Path]], dict[str, Tensor]],
    check: Callable[[Any, Any], None],
    take_quantization: Callable[[Any, Any], None],
) -> Iterator[None]:
    """Have transformers' `from_pretrained` load `read(model, files)`, and then call `check(model, report)`.

    It quantizes nothing. `take_quantization` gets the model's config and the `quantization_config` instead.
    """
    from transformers import PreTrainedModel

    stock = PreTrainedModel._load_pretrained_model

    def load(model: Any, state_dict: Any, checkpoint_files: Any, *others: Any, **options: Any) -> Any:
        with _without_progress_bar():
            if has_own_adapters(model):  # which are small, and come last
                return stock(model, state_dict, checkpoint_files, *others, **options)
            results = stock(model, read(model, list(map(Path, checkpoint_files))), checkpoint_files, *others, **options)
        check(model, results[0])
        return results

    def no_quantizer(config: Any, wanted: Any, *others: Any, **options: Any) -> tuple[None, Any, None]:
        take_quantization(config, wanted)
        return None, config, None

    with (
        mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)),
        mock.patch("transformers.modeling_utils.get_hf_quantizer", no_quantizer),
    ):
        yield


def _without_progress_bar() -> contextlib.AbstractContextManager[Any]:
    """No tensor is read in transformers' loop, and every rank would draw its bar."""
    return mock.patch("transformers.core_model_loading.tqdm", lambda items, **_: items)


def converted(model: Any, wanted: Mapping[str, Tensor], stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
    """Have transformers load `stored` into a stand-in for the model, which has the `wanted` meta tensors.

    Return the stand-in's tensors and transformers' report. The model learns how the files were laid out, as it does in
    `from_pretrained`, and is saved that way.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    stand_in = copy.copy(model)
    nn.Module.__init__(stand_in)
    for key, tensor in wanted.items():
        *path, name = key.split(".")
        module = stand_in
        for part in path:
            module = module._modules.setdefault(part, nn.Module())
        module._parameters[name] = nn.Parameter(tensor, False)
    mapping: Any = get_model_conversion_mapping(model)
    with _without_progress_bar():
        report, _ = model._load_pretrained_model(stand_in, stored, None, LoadStateDictConfig(weight_mapping=mapping))
    model._weight_conversions = stand_in._weight_conversions
    return {key: tensor.detach() for key, tensor in stand_in.named_parameters() if not tensor.is_meta}, report


def not_ignorable(model: Any, missing: list[str], extra: list[str]) -> tuple[list[str], list[str]]:
    """Return the missing and the extra keys but for those that transformers expects of the model's files."""
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    model._adjust_missing_and_unexpected_keys(report)
    return [key for key in missing if key in report.missing_keys], [k for k in extra if k in report.unexpected_keys]


def initialized(model: Any, keys: list[str]) -> dict[str, Tensor]:
    """Return the values that transformers gives to weights which files may lack, such as sinusoidal positions."""
    values = {}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)  # so that all ranks have the same
        for path, _, name in (key.rpartition(".") for key in keys):
            module = copy.copy(model.get_submodule(path))
            for table in ("_parameters", "_buffers"):
                own = {key: each for key, each in vars(module)[table].items() if each is not None}
                vars(module)[table] = vars(module)[table] | {
                    key: nn.Parameter(torch.zeros(each.shape, dtype=each.dtype), False) for key, each in own.items()
                }
            model._init_weights(module)
            values[f"{path}.{name}".lstrip(".")] = getattr(module, name).detach()
    return values


def for_saving(model: Any, merged: bool) -> Any:
    """Return a stand-in whose `save_pretrained` writes unquantized weights, and leaves the model as it is."""
    stand_in = copy.copy(model)
    stand_in.config, stand_in.should_save_on_this_rank = copy.deepcopy(model.config), lambda is_main: True
    if vars(stand_in).pop("hf_quantizer", None) is not None:
        vars(stand_in).pop("_weight_conversions", None)  # they would write codes
    vars(stand_in.config).pop("quantization_config", None)
    stand_in._hf_peft_config_loaded = has_own_adapters(model) and not merged
    return stand_in


def knows_ties(model: Any, state: Mapping[str, Tensor]) -> bool:
    """Whether the model declares all the keys that share a tensor. If not, transformers refuses to save it."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    try:
        remove_tied_weights_from_state_dict(dict(state), model)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def writing_by(write: Callable[..., None], with_peft: bool) -> Iterator[None]:
    """Have `save_pretrained` call `write` in place of safetensors' `save_file`."""
    with (
        mock.patch(
            "peft.peft_model.safe_save_file" if with_peft else "transformers.modeling_utils.safe_save_file", write
        ),
        mock.patch("transformers.utils.logging.tqdm", lambda items, **_: items),
        torch.inference_mode(False),
    ):
        yield
