"""Ready-made operations on torch tensors, or under `tw.simulate` on NumPy arrays too."""

from tilewright.ops.attention_op import attention
from tilewright.ops.convolution import fft_conv
from tilewright.ops.hugging_face import register_with_transformers
from tilewright.ops.linear_op import linear_attention
from tilewright.ops.matrix_product import matmul
from tilewright.ops.quantisation import quantise
from tilewright.ops.scaled_product import scaled_matmul
from tilewright.ops.symmetric_product import syrk

__all__ = [
    "attention",
    "fft_conv",
    "linear_attention",
    "matmul",
    "quantise",
    "register_with_transformers",
    "scaled_matmul",
    "syrk",
]
