"""Kernels of the library that are built in another process, or were built by an earlier one."""
