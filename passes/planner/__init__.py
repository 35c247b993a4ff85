"""Choosing how each weight is split: find MLPs, heads and vocabularies, and assign them to ranks."""
