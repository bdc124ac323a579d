"""Ready-made operations on torch tensors, or under `tw.simulate` on NumPy arrays too."""

from tilewright.ops.matrix_product import matmul
from tilewright.ops.scaled_product import scaled_matmul
from tilewright.ops.symmetric_product import syrk

__all__ = ["matmul", "scaled_matmul", "syrk"]
