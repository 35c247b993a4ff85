"""A call of a parallelized model: compiling its graphs, and running them."""

from tpcompile.runtime.call import outputs  # noqa: F401  (it gives split outputs their ops)
