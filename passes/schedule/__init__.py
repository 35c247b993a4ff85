"""Passes that order the work: blocks, FSDP-style gathers, recomputation and compiled regions."""
