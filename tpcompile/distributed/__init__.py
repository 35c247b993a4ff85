"""Who holds what, and how ranks talk: the mesh's axes, layouts, collectives and RNG state."""
