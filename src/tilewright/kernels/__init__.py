"""The library's kernels, written in the public language alone."""
