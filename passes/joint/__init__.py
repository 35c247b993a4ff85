"""The passes that Inductor runs on each region: on the joint graph of forward and backward, and on its kernels."""
