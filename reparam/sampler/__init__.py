"""The one driver of NumPyro's kernels, over chains and devices."""
