"""Losses that are taken outside a rewritten graph."""
