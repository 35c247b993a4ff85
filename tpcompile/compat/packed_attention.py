"""transformers' attention over packed images or sounds, which takes their borders as `cu_seqlens`.

With sdpa it reads the lengths on the host and loops over the segments. That breaks the graph in every block, and
compiles again for every number of images or windows. So these modules take the branch that they have for flash
attention, and get one call of sdpa with a mask of segments, which `attention_masks` turns into a formula.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

_MARKS = {"is_flash_attention_requested", "ALL_ATTENTION_FUNCTIONS", "tolist"}
#: A caller may pass these on for the text. sdpa ignores them, and the branch for flash would get them twice.
_OF_THE_TEXT = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_in_one_call: dict[type, Callable[..., Any]] = {}


def forward_of(module: nn.Module) -> Callable[..., Any] | None:
    """Return a forward with no loop, if the module is such an attention."""
    own: Any = type(module).forward
    code = getattr(own, "__code__", None)
    if code is None or "forward" in vars(module) or "cu_seqlens" not in code.co_varnames[: code.co_argcount]:
        return None
    if not _MARKS.issubset(_names_in(code)):
        return None
    if type(module) not in _in_one_call:
        names = own.__globals__ | {
            "is_flash_attention_requested": lambda *_, **__: True,
            "get_max_seqlen": lambda *_, **__: None,
            "ALL_ATTENTION_FUNCTIONS": _Interfaces(own.__globals__["ALL_ATTENTION_FUNCTIONS"]),
        }
        del names["__name__"]  # or Dynamo would look them up in the module of that name
        _in_one_call[type(module)] = FunctionType(
            code.replace(), names, own.__name__, own.__defaults__, own.__closure__
        )
        _in_one_call[type(module)].__kwdefaults__ = own.__kwdefaults__
    return functools.partial(_forward, module)


def _names_in(code: CodeType) -> set[str]:
    """Before Python 3.12, a comprehension has code of its own."""
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    has_mask = kwargs.get("attention_mask") is not None
    if module.config._attn_implementation != "sdpa" or type(module) not in _in_one_call or has_mask:
        return type(module).forward(module, *args, **kwargs)
    return _in_one_call[type(module)](module, *args, **{k: v for k, v in kwargs.items() if k not in _OF_THE_TEXT})


class _Interfaces:
    def __init__(self, registry: Any) -> None:
        self.registry = registry

    def get_interface(self, name: str, default: Any) -> Callable[..., Any]:
        return functools.partial(_within_segments, self.registry.get_interface(name, default))


def _within_segments(
    sdpa: Callable[..., Any], module: nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Tensor | None = None, *, cu_seq_lens_q: Tensor, **options: Any,
) -> Any:  # fmt: skip
    if attention_mask is not None:
        raise ValueError(f"{type(module).__name__} got both a mask and cu_seqlens. Use attn_implementation='eager'.")
    borders = cu_seq_lens_q.to(query.device)
    torch._assert_async(borders[-1] == query.shape[2], "The sizes of the images or sounds do not add up to their rows")
    segments = torch.bucketize(torch.arange(query.shape[2], device=query.device), borders.long(), right=True)
    options = {name: option for name, option in options.items() if name not in _OF_THE_TEXT}
    return sdpa(module, query, key, value, (segments[:, None] == segments[None, :])[None, None], **options)
