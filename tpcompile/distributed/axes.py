"""The mesh's axes, and the roles that say what each is for. Plain data: no process group, no device."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self


class Role(enum.Flag):
    """What the ranks along an axis do. Only `SPLITS_BATCH` may belong to several axes of one mesh."""

    #: They compute different heads or neurons, as in Megatron-style tensor parallelism.
    SPLITS_FEATURES = enum.auto()
    #: They compute different tokens of one batch. They also count among those that shard weights: see `Axes.storage`.
    SPLITS_TOKENS = enum.auto()
    #: They get different examples.
    SPLITS_BATCH = enum.auto()
    #: They store different parts of each weight, and reduce-scatter its gradient, as in FSDP and ZeRO-3.
    SHARDS_WEIGHTS = enum.auto()
    #: They store the same parts, and all-reduce the gradients, as in DDP.
    REPLICATES_WEIGHTS = enum.auto()
    #: They store and run different blocks, as the stages of a pipeline.
    SPLITS_BLOCKS = enum.auto()


#: Every axis by name, the innermost first.
ROLES = {
    "tp": Role.SPLITS_FEATURES,
    "cp": Role.SPLITS_TOKENS,
    "dp": Role.SPLITS_BATCH | Role.SHARDS_WEIGHTS,
    "dp_replicate": Role.SPLITS_BATCH | Role.REPLICATES_WEIGHTS,
    "pp": Role.SPLITS_BLOCKS,
}
_STORES_A_PART = Role.SPLITS_FEATURES | Role.SPLITS_TOKENS | Role.SHARDS_WEIGHTS | Role.SPLITS_BLOCKS


class Placement(enum.StrEnum):
    """How the ranks along one axis hold a value."""

    #: The value and its gradient are whole and equal on all ranks.
    REPLICATED = "replicated"
    #: Each rank has its own part. Where ranks share an element, its gradient is the sum of theirs.
    SPLIT = "split"
    #: Each rank has one term of a sum, whose gradient is replicated.
    PARTIAL = "partial"


class Immutable:
    """A value that is never copied, so that Dynamo's guards can compare it by identity first."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(frozen=True)
class Axis(Immutable):
    """One dimension of the mesh, seen from one rank. `group` is the name of its process group."""

    name: str
    size: int = 1
    rank: int = 0
    group: str = ""
    #: For cp beside dp: the two as one axis. Ops name an axis by its repr, so what that omits must not be compared.
    with_dp: Axis | None = field(default=None, repr=False, compare=False)


def _having(roles: Role, any_of: bool = True) -> cached_property[Axes]:
    """Return the axes that have one of `roles` or, without `any_of`, none of them."""
    return cached_property(lambda axes: Axes(*(axis for axis in axes if bool(ROLES[axis.name] & roles) == any_of)))


def _one(role: Role, absent: str) -> cached_property[Axis]:
    """Return the axis that has `role`, or else one of size 1."""
    return cached_property(lambda axes: next((axis for axis in axes if role in ROLES[axis.name]), Axis(absent)))


@dataclass(frozen=True, init=False)
class Axes(Immutable):
    """The axes of a mesh, or of a part of it, that have more than one rank. It iterates from the innermost."""

    members: tuple[Axis, ...]

    def __init__(self, *axes: Axis) -> None:
        object.__setattr__(self, "members", tuple(a for name in ROLES for a in axes if a.name == name and a.size > 1))

    def __iter__(self) -> Iterator[Axis]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def size(self) -> int:
        return math.prod(axis.size for axis in self)

    @cached_property
    def rank(self) -> int:
        return sum(axis.rank * Axes(*self.members[:index]).size for index, axis in enumerate(self))

    @cached_property
    def storage(self) -> Axes:
        """The axes of the weights' layouts. Their dp is dp × cp, and they have no cp."""
        dp, cp = self.dp, self.cp
        flat = cp.with_dp or Axis(dp.name, dp.size * cp.size, cp.rank, cp.group)
        return self if cp.size == 1 else Axes(self.tp, flat, self.dp_replicate, self.pp)

    @property
    def names(self) -> str:
        return " and ".join(axis.name for axis in self)

    @property
    def sizes(self) -> str:
        shown = (axis for axis in (self.pp, self.dp, self.cp, self.tp) if axis.size > 1 or axis.name in ("dp", "tp"))
        return " × ".join(f"{axis.name}={axis.size}" for axis in shown)

    #: Where ranks get different batches, and where they work on one together.
    data, peers = _having(Role.SPLITS_BATCH), _having(Role.SPLITS_BATCH, False)
    #: Where they store different parts of a weight, and where the same.
    sharding, replicas = _having(_STORES_A_PART), _having(_STORES_A_PART, False)
    #: Where they average their gradients.
    averaging = _having(Role.SHARDS_WEIGHTS | Role.REPLICATES_WEIGHTS)
    tp, dp = _one(Role.SPLITS_FEATURES, "tp"), _one(Role.SHARDS_WEIGHTS, "dp")
    cp, dp_replicate = _one(Role.SPLITS_TOKENS, "cp"), _one(Role.REPLICATES_WEIGHTS, "dp_replicate")
    pp = _one(Role.SPLITS_BLOCKS, "pp")
