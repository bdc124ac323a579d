"""Ready-made operations on torch tensors, or under `tw.simulate` on NumPy arrays too."""

from tilewright.ops.matrix_product import matmul

__all__ = ["matmul"]
