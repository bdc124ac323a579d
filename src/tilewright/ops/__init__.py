"""Ready-made operations on torch tensors, or under `tw.simulate` on NumPy arrays too."""

from tilewright.ops.attention_op import attention
from tilewright.ops.convolution import fft_conv
from tilewright.ops.hugging_face import register_with_transformers
from tilewright.ops.linear_op import linear_attention
from tilewright.ops.matrix_product import matmul
from tilewright.ops.norms import layer_norm, rms_norm
from tilewright.ops.quantization import quantize
from tilewright.ops.rotary_op import rotary
from tilewright.ops.scaled_product import scaled_matmul
from tilewright.ops.softmax_op import softmax
from tilewright.ops.symmetric_product import syrk

__all__ = [
    "attention",
    "fft_conv",
    "layer_norm",
    "linear_attention",
    "matmul",
    "quantize",
    "register_with_transformers",
    "rms_norm",
    "rotary",
    "scaled_matmul",
    "softmax",
    "syrk",
]
