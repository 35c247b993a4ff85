"""Passes on the dense graph: they remove in-place ops and causal masks, and make each loss one op."""
