"""What `parallelize` sets up, and what then happens in each call of the model."""
