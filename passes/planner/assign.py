"""Assign a component's units to the tp ranks, and push that ownership back to the weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tpcompile.distributed.layout import Cut, aligned_widths
from tpcompile.passes.planner.forest import Forest
from tpcompile.passes.planner.match import Matches, Product, WeightDim


class Refused(Exception):
    """The component cannot be split. The message says why."""


class Units(NamedTuple):
    """What one weight has along its cut."""

    #: Its own heads or neurons, and the groups of units that share its other features, as they do a KV head.
    own: int
    groups: int
    #: The units in those groups.
    sharing: int


def _evenly(count: int, parts: int) -> np.ndarray:
    return np.repeat(np.arange(parts), aligned_widths(count, parts))


def inner_products(component: Sequence[Product]) -> list[Product]:
    """Return those that end its features and start fewer of them, as in a state-space layer. They are row-parallel."""
    ended = {binding.weight[0] for product in component for binding in product.bindings if binding.role == "row"}
    narrowing = (product for product in component if len(product.ids) ** 2 < product.numel)
    return [p for p in narrowing if any(b.role == "column" and b.weight[0] in ended for b in p.bindings)]


def assign(component: Sequence[Product], matches: Matches, ranks: int) -> dict[str, tuple[Cut, Units]]:
    """Give each rank its heads or neurons. Return each weight's cut, and what it is cut into.

    Units that share something, like the query heads of one KV head, form a group. Whole groups go to a rank or, where
    there are fewer groups than ranks, whole ranks to a group.
    """
    ids = np.concatenate([product.ids for product in component])
    classes, class_sizes = np.unique(matches.units.find(ids), return_counts=True)

    def class_of(features: np.ndarray) -> np.ndarray:
        return np.searchsorted(classes, matches.units.find(features))

    edges = [(class_of(shared), class_of(users)) for product in component for shared, users in product.sharing]
    edges = [(shared[shared != users], users[shared != users]) for shared, users in edges]
    is_unit, forest = np.ones(len(classes), dtype=bool), Forest(len(classes))
    for shared, users in edges:
        is_unit[shared] = False
        if len(shared) and (shared != shared[0]).any():  # what every unit shares ties none of them together
            forest.union(shared, users)
    whole = class_of(np.concatenate([ids[:0], *(product.ids for product in inner_products(component))]))
    is_unit[whole] = False
    group = forest.find(np.arange(len(classes)))

    # Groups are of one kind if they have the same size, start and ends: heads and neurons may share a fused weight.
    reaches = np.zeros(len(classes), dtype=np.uint64)
    for bit, (_, features) in enumerate(end for product in component for end in product.ends):
        reaches[group[class_of(features)]] |= np.uint64(1 << bit % 64)
    starts = np.searchsorted([product.ids[0] for product in component], classes, side="right")
    traits = np.stack(
        [np.bincount(group, class_sizes, len(classes)).astype(np.uint64), starts.astype(np.uint64), reaches]
    )
    kind = (
        np.unique(traits[:, group], axis=1, return_inverse=True)[1].ravel()
        if (traits[:, group] != traits[:, :1]).any()
        else group * 0
    )

    owners = np.zeros((ranks, len(classes)), dtype=bool)
    for number in np.flatnonzero(np.bincount(kind[is_unit])):
        units = np.flatnonzero(is_unit & (kind == number))
        groups, member_of = np.unique(group[units], return_inverse=True)
        if len(groups) >= ranks:
            owners[_evenly(len(groups), ranks)[member_of], units] = True
        elif np.bincount(member_of).min() >= -(-ranks // len(groups)):
            for index in range(len(groups)):
                members, team = units[member_of == index], np.flatnonzero(_evenly(ranks, len(groups)) == index)
                owners[team[_evenly(len(members), len(team))], members] = True
        elif reaches[groups].any() or not reaches.any():
            raise Refused(f"it has {len(units)} units for {ranks} ranks")
    for _ in range(2):  # a shared class may itself be shared
        for shared, users in edges:
            for row in owners:
                row[shared[row[users]]] = True
    owners[:, ~owners.any(0)] = owners[:, whole] = True

    masks: dict[WeightDim, np.ndarray] = {}
    bound: dict[WeightDim, np.ndarray] = {}
    for binding in (binding for product in component for binding in product.bindings):
        name, dim = binding.weight
        mask = masks.setdefault(binding.weight, np.zeros((ranks, matches.shapes[name][dim]), dtype=bool))
        for row, owns in zip(mask, owners[:, class_of(binding.ids)], strict=True):
            row[binding.indices[owns]] = True
        bound.setdefault(binding.weight, np.zeros_like(is_unit))[class_of(binding.ids)] = True
    cuts: dict[str, Cut] = {}
    for (name, dim), mask in masks.items():
        mask[:, ~mask.any(0)] = True
        if not mask.all() and mask.any(1).all() and cuts.setdefault(name, Cut.from_mask(dim, mask)).dim != dim:
            raise Refused(f"{name} would be split on two dimensions")
    if not cuts:
        raise Refused("no weight can be split to match")

    def units_of(has: np.ndarray) -> Units:
        groups = np.intersect1d(group[has & ~is_unit], group[is_unit])
        return Units(int((has & is_unit).sum()), len(groups), int(np.isin(group[is_unit], groups).sum()))

    return {name: (cut, units_of(bound[name, cut.dim])) for name, cut in cuts.items()}
