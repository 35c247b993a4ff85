"""Who holds what, and how ranks talk: the mesh's axes, layouts, collectives and RNG state."""

from tpcompile.distributed.axes import Axes, Axis, Placement
from tpcompile.distributed.layout import Cut, Layout, Pattern, Split, VocabLayout, name_of, named

__all__ = ["Axes", "Axis", "Cut", "Layout", "Pattern", "Placement", "Split", "VocabLayout", "name_of", "named"]
