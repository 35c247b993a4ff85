"""The provenance of values on their way through one graph, so that a graph break changes nothing about a mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tpcompile.compat.dispatch import tree_leaves
from tpcompile.tensors import provenance
from tpcompile.tensors.provenance import Provenance, Rows


@dataclass
class Lineage:
    #: The inputs' when the graph was compiled, and the results' that follow. Both are empty if no mean is joined.
    inputs: list[Provenance] = field(default_factory=list)
    results: list[Provenance] = field(default_factory=list)
    #: Whether each input that may hold labels was picked out of the batch, if the graph takes a mean. By place.
    picks: dict[int, bool] = field(default_factory=dict)

    @staticmethod
    def of(values: Sequence[Any], is_outermost: bool) -> "Lineage":
        """Begin with a graph's real inputs. Outside a model, only logits know that they were picked."""
        inputs = list(map(provenance.of, values))
        if is_outermost and any(map(provenance.is_picked, values)):
            inputs = [each if each.is_weight else Provenance(Rows.PICKED, widths=each.widths) for each in inputs]
        return Lineage(inputs)

    def note_mean(self, values: Sequence[Any]) -> None:
        data = (at for at, value in enumerate(values) if isinstance(value, Tensor) and not self.inputs[at].is_weight)
        self.picks = {at: provenance.is_picked(values[at]) for at in data}

    def require_same_picks(self, values: Sequence[Any]) -> None:
        """Dynamo has no guard on provenance."""
        if any(self.picks.values()) != any(provenance.is_picked(values[at]) for at in self.picks):
            raise ValueError(
                "One compiled function takes a mean cross-entropy both of a whole batch and of examples picked from "
                "it, and only the first is joined over dp. Use two functions, or joined_loss=False."
            )

    def mark(self, results: Any) -> None:
        for value, each in zip(tree_leaves(results), self.results, strict=False) if self.results else ():
            provenance.mark(value, each)
