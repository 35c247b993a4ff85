"""Keeping ranks in step: the checks between peers, the state that they share, and serving other data ranks."""
