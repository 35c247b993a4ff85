"""Passes that split the work: Megatron-style tensor and sequence parallelism."""
