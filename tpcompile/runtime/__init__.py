"""What `parallelize` sets up, and what then happens in each call of the model."""

from tpcompile.runtime import outputs  # noqa: F401  (it gives split outputs their ops)
