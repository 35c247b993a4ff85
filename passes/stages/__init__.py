"""Pipeline parallelism: cutting a batch into micro-batches, and one rank's graph into the chunks of its stages."""
