"""What rewritten graphs call: the collective pairs, the losses, and FSDP-style gathering and averaging."""
