"""Where a value came from, as far as that decides what a mean loss is taken over.

It follows torch's Python-level calls, which are the same in a Dynamo graph and in code that is not compiled. It reads
no size of the batch, so data ranks with different batches agree.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class Rows(enum.Enum):
    """What a value's first dimension holds."""

    BATCH = enum.auto()
    #: Examples that the code has picked out of the batch, or their tokens.
    PICKED = enum.auto()
    #: Something else, as after a transpose. The whole batch is further in.
    OTHER = enum.auto()


@dataclass(frozen=True)
class Provenance:
    rows: Rows = Rows.BATCH
    is_weight: bool = False
    #: The numbers of classes that it may have, from the last weight that it was multiplied with.
    widths: frozenset[int] = frozenset()


_PLAIN, WEIGHT = Provenance(), Provenance(is_weight=True)
_known = WeakIdKeyDictionary()

#: For each call, the place of its argument `dim`.
_PICKS = {"select": 1, "narrow": 1, "unbind": 1, "split": 2, "split_with_sizes": 2, "chunk": 2, "tensor_split": 2}
_REDUCES = dict.fromkeys(["select", "gather", "sum", "mean", "max", "amax", "min", "amin", "logsumexp", "norm"], 1) | {
    "take_along_dim": 2
}
_JOINS = ("stack", "cat", "concat", "concatenate", "pad_sequence")
#: Calls whose result has the rows of the first operand, whatever the others are.
_READS_FIRST = ("getitem", "index_select", "gather", "to", "type_as", "view_as", "reshape_as", "expand_as")
_ELEMENTWISE = ("add", "iadd", "sub", "mul", "imul", "div", "truediv")
_GIVES_NO_CLASSES = ("embedding", "cross_entropy", "nll_loss")


def of(value: Any) -> Provenance:
    return (
        WEIGHT if isinstance(value, nn.Parameter) else _known.get(value, _PLAIN) if torch.is_tensor(value) else _PLAIN
    )


def is_picked(value: Any) -> bool:
    return of(value).rows is Rows.PICKED


def mark(value: Any, provenance: Provenance) -> None:
    if provenance != _PLAIN and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        _known[value] = provenance


def follow(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Give the results of a call their provenance. `function` may be a method's name."""
    results, operands = _tensors([result]), _tensors([*args, *kwargs.values()])
    fresh = [each for each in results if not any(each is operand for operand in operands)]
    if not (fresh and operands):
        return
    name, data = _name(function, args), [each for each in operands if not of(each).is_weight]
    if not data:
        provenance = WEIGHT
    else:
        provenance = Provenance(_rows(name, args, kwargs, data, fresh[0]), widths=_widths(name, args, kwargs, operands))
    if name in ("getitem", "narrow") and _last_size(operands[0]) & provenance.widths:  # a padded head, cut to size
        provenance = replace(provenance, widths=provenance.widths | _last_size(fresh[0]))
    for each in fresh:
        mark(each, provenance)


class Following(TorchFunctionMode):
    """`follow` each call of code that is not compiled."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        follow(function, args, kwargs or {}, result)
        return result


def _last_size(tensor: Tensor) -> frozenset[int]:
    return frozenset(size for size in tensor.shape[-1:] if isinstance(size, int))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    lists = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [value for each in lists for value in each if isinstance(value, Tensor)]


def _name(function: Any, args: Sequence[Any]) -> str:
    name = str(getattr(function, "__name__", function)).strip("_")
    return function.__self__.__name__ if name == "get" else args[1] if function is getattr else name


def _dim(args: Sequence[Any], kwargs: dict[str, Any], place: int, default: int | None) -> Any:
    return args[place] if place < len(args) else kwargs.get("dim", default)


def _rows(name: str, args: Sequence[Any], kwargs: dict[str, Any], data: list[Tensor], result: Tensor) -> Rows:
    sized = data[:1] if name in _READS_FIRST else [each for each in data if each.ndim] or data
    if name in _JOINS and all(map(is_picked, sized)):
        return Rows.BATCH
    if name == "stack" and _dim(args, kwargs, 1, 0) in (0, -result.ndim):
        return Rows.OTHER
    # Labels stay picked when a constant joins them. Activations meet much that was indexed, such as positions.
    if result.is_floating_point():
        rows = of(sized[0]).rows if len({of(each).rows for each in sized}) == 1 else Rows.BATCH
    else:
        widest = [of(each).rows for each in sized if each.ndim == max(other.ndim for other in sized)]
        rows = Rows.PICKED if Rows.PICKED in widest else widest[0]
    if rows is not Rows.BATCH or not (args and args[0] is data[0] and data[0].ndim):
        return rows
    return Rows.PICKED if _picks(name, args, kwargs) else Rows.OTHER if _moves_first(name, args, kwargs) else rows


def _first_index(args: Sequence[Any]) -> Any:
    return args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]


def _picks(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call takes an index, a range or parts of the first dimension. A shift, as `[1:]`, is none."""
    if name != "getitem":
        return name in _PICKS and _dim(args, kwargs, _PICKS[name], 0) in (0, -args[0].ndim)
    if isinstance(index := _first_index(args), slice):
        return index.start is not None and index.stop is not None and not (type(index.stop) is int and index.stop < 0)
    is_number = isinstance(index, Tensor) and not index.ndim and index.dtype != torch.bool
    return is_number or type(index) in (int, SymInt)


def _moves_first(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    dims = [
        dim for each in (*args[1:], *kwargs.values()) for dim in (each if isinstance(each, list | tuple) else [each])
    ]
    is_first = [isinstance(dim, int) and dim in (0, -args[0].ndim) for dim in dims]
    if name in ("transpose", "swapaxes", "swapdims", "movedim", "moveaxis"):
        return any(is_first)
    if name == "permute":
        return not is_first[0]
    if name == "unsqueeze":
        return dims[0] in (0, -args[0].ndim - 1)
    return _first_index(args) is None if name == "getitem" else name in ("t", "T", "mT") and args[0].ndim == 2


def _widths(name: str, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Tensor]) -> frozenset[int]:
    if name in _GIVES_NO_CLASSES or _drops_last(name, args, kwargs):
        return frozenset()
    if weights := [each for each in operands if of(each).is_weight and each.ndim > 1 and name not in _ELEMENTWISE]:
        sizes = weights[0].shape[:1] if name == "linear" else [size for each in weights for size in each.shape]
        return frozenset(size for size in sizes if isinstance(size, int))
    return frozenset().union(*(of(each).widths for each in operands))


def _drops_last(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if not (args and isinstance(args[0], Tensor)):
        return False
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        reaches_last = len(index) == args[0].ndim or any(each is Ellipsis for each in index)
        return bool(index) and reaches_last and type(index[-1]) in (int, SymInt)
    dim = _dim(args, kwargs, _REDUCES[name], -1) if name in _REDUCES else None
    return isinstance(dim, int) and dim in (-1, args[0].ndim - 1)
