"""Fills the cache with the prompts' keys and values, by the ordinary ops."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

import tilewright as tw
from tilewright.kernels.decoder.arguments import PAGE, ModelShape
from tilewright.kernels.gemm.op import matmul
from tilewright.kernels.paged_attention.append_op import append_paged_kv
from tilewright.kernels.paged_attention.op import paged_attention
from tilewright.kernels.rows.norm_op import rms_norm
from tilewright.models.decoder.support import NO_WINDOW
from tilewright.models.decoder.weights import matrix_of

CHUNK = 4096  # tokens of all the prompts in one pass, which bounds the activations' memory


def _plus(total: tw.Value, residual: tw.Value) -> tw.Value:
    return total + residual


def _times(total: tw.Value, up: tw.Value) -> tw.Value:
    return total * up


def _product(x: Any, linear: Any, layer: int, rows: slice = slice(None), matrix: Any = None, **epilogue: Any) -> Any:
    matrix = matrix_of(linear, layer, x.shape[1]) if matrix is None else matrix
    return matmul(x, matrix[rows].T, bias=None if linear.bias is None else linear.bias[layer, rows], **epilogue)


def fill_cache(model: Any, shape: ModelShape, windows: list[int], request: Any, prompts: Sequence[Any]) -> None:
    each = CHUNK // len(prompts)
    for start in range(0, max(map(len, prompts)), each):
        lengths = [min(len(prompt), start + each) for prompt in prompts]
        _add_chunk(model, shape, windows, request, [prompt[start : start + each] for prompt in prompts], lengths)


def _add_chunk(
    model: Any, shape: ModelShape, windows: list[int], request: Any, parts: list[Any], lengths: list[int]
) -> None:
    def on_device(numbers: Any) -> Any:
        return torch.tensor(numbers, dtype=torch.int32, device=request.cache.device)

    def normed(x: Any, norm: Any, layer: int) -> Any:
        return rms_norm(x, shape.hidden, norm.weights[layer].float() * norm.gains[layer], shape.eps)

    pages = request.cache.flatten(2, 3).unflatten(2, (-1, PAGE)).movedim(1, 3)  # [layer, page, position, head, column]
    table, counts = on_device(range(pages.shape[1])).view(len(parts), -1), on_device(lengths)
    offsets = on_device(list(accumulate(map(len, parts), initial=0)))
    x, inner = model.embedding[torch.cat(parts).to(offsets.device)], shape.inner
    for layer, window in enumerate(windows):
        heads = _product(normed(x, model.attention_norm, layer), model.qkv, layer).view(len(x), -1, shape.head_size)
        q, k, v = heads.split([shape.heads, shape.key_heads, shape.key_heads], 1)
        if model.qk_norms is not None:
            q, k = (rms_norm(y, shape.head_size, model.qk_norms[layer, i], shape.eps) for i, y in enumerate((q, k)))
        paged = pages[layer, :, :, ::2], pages[layer, :, :, 1::2], table, counts
        q = append_paged_kv(k, v, *paged, query_offsets=offsets, cos=request.cos, sin=request.sin, q=q)
        if layer == len(windows) - 1:
            return
        seen = None if window == NO_WINDOW else window - 1
        attended = paged_attention(q, *paged, query_offsets=offsets, window=seen).view(len(x), -1)
        x = _product(attended, model.out, layer, epilogue=_plus, epilogue_inputs=[x])
        y, both = normed(x, model.mlp_norm, layer), matrix_of(model.gate_up, layer, shape.hidden)
        up = _product(y, model.gate_up, layer, slice(inner, None), both)
        gated = _product(
            y, model.gate_up, layer, slice(inner), both, activation="silu", epilogue=_times, epilogue_inputs=[up]
        )
        x = _product(gated, model.down, layer, epilogue=_plus, epilogue_inputs=[x])
