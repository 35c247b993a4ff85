"""What `parallelize` does once: refusing what cannot be trained, planning, and sharding the weights."""
