"""Seeing and proving what the compiler did: `explain`, `verify`, and their views."""
