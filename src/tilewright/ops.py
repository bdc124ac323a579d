"""Ready-made operations on torch tensors, or under `tw.simulate` on NumPy arrays too."""

import tilewright.kernels.sharding  # noqa: F401 (it tells the ops how to take DTensors)
from tilewright.harness.precompiling import precompile
from tilewright.kernels.attention.block_masks import block_mask
from tilewright.kernels.attention.op import attention
from tilewright.kernels.cross_entropy.op import linear_cross_entropy
from tilewright.kernels.delta_rule.op import gated_delta_rule
from tilewright.kernels.fft_conv.op import fft_conv
from tilewright.kernels.fp8_linear.op import fp8_linear
from tilewright.kernels.gated_mlp.activation_op import gated_activation
from tilewright.kernels.gated_mlp.op import gated_mlp
from tilewright.kernels.gemm.op import matmul
from tilewright.kernels.grouped_gemm.op import grouped_matmul
from tilewright.kernels.linear_attention.op import linear_attention
from tilewright.kernels.moe.op import moe
from tilewright.kernels.moe.router_op import moe_router
from tilewright.kernels.paged_attention.append_op import append_paged_kv
from tilewright.kernels.paged_attention.op import paged_attention
from tilewright.kernels.quantize.op import quantize
from tilewright.kernels.quantized_gemm.checkpoints import pack_awq, pack_compressed_tensors, pack_gptq
from tilewright.kernels.quantized_gemm.op import quantized_matmul
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.kernels.quantized_gemm.packing import pack_weights
from tilewright.kernels.rows.norm_op import layer_norm, rms_norm
from tilewright.kernels.rows.rotary_op import rotary
from tilewright.kernels.rows.softmax_op import softmax
from tilewright.kernels.sampling.op import sample
from tilewright.kernels.scaled_gemm.op import scaled_matmul
from tilewright.kernels.syrk.op import syrk
from tilewright.models.attention_backend import register_with_transformers

__all__ = [
    "PackedWeights",
    "append_paged_kv",
    "attention",
    "block_mask",
    "fft_conv",
    "fp8_linear",
    "gated_activation",
    "gated_delta_rule",
    "gated_mlp",
    "grouped_matmul",
    "layer_norm",
    "linear_attention",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "moe_router",
    "pack_awq",
    "pack_compressed_tensors",
    "pack_gptq",
    "pack_weights",
    "paged_attention",
    "precompile",
    "quantize",
    "quantized_matmul",
    "register_with_transformers",
    "rms_norm",
    "rotary",
    "sample",
    "scaled_matmul",
    "softmax",
    "syrk",
]
