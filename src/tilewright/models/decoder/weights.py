"""A model's weights as the kernel takes them: each kind in one tensor, with an axis for the layers."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from tilewright.dtypes import as_dtype
from tilewright.kernels.decoder.arguments import Linear, Model, Norm
from tilewright.kernels.decoder.configs import INT4_GROUP
from tilewright.kernels.decoder.int4 import round_to_int4
from tilewright.kernels.quantized_gemm.formats import CHUNK_WORDS
from tilewright.kernels.quantized_gemm.packed_views import Description
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.kernels.quantized_gemm.packing import pack_weights
from tilewright.language.core.elementwise import cdiv
from tilewright.models.decoder.support import windows_of

LINEARS = {
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
}

Layers = Sequence[Sequence[Any]]  # for each layer, the pieces that lie one below another


# By address, so that a second Decoder of a model shares the weights of the first.
_stacks: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _places_in(stack: Any, layers: Layers) -> list[tuple[Any, Any]]:
    """Each piece, and its view of the stack."""
    sizes = [len(piece) for piece in layers[0]]
    return [
        pair for rows, pieces in zip(stack, layers, strict=True) for pair in zip(pieces, rows.split(sizes), strict=True)
    ]


def _stacked(layers: Layers, device: torch.device) -> Any:
    """A parameter that is on that device moves into the result, so its own memory is freed."""
    first = layers[0][0]
    shape, stack = (len(layers), sum(map(len, layers[0])), *first.shape[1:]), _stacks.get(first.data_ptr())
    if stack is not None and (stack.shape, stack.dtype, stack.device) == (shape, first.dtype, device):
        places = _places_in(stack, layers)
        if all(piece.data_ptr() == view.data_ptr() and piece.is_contiguous() for piece, view in places):
            return stack
    with torch.inference_mode(first.is_inference()), torch.no_grad():  # a parameter must stay of the kind that it is
        stack = torch.empty(shape, dtype=first.dtype, device=device)
        for piece, view in _places_in(stack, layers):
            view.copy_(piece)
            if piece.device == device and piece.is_inference() == stack.is_inference():
                # This gives it a storage of just its own extent, which safetensors needs.
                piece.data = torch.from_dlpack(torch.to_dlpack(view))  # type: ignore[attr-defined]
    _stacks[stack.data_ptr()] = stack
    return stack


def _packed(matrix: Any) -> tuple[Any, ...]:
    """Words, scales, zero points and factors, each in the type that it really holds."""
    codes, groups = torch.empty_like(matrix, dtype=torch.uint8), (len(matrix), cdiv(matrix.shape[1], INT4_GROUP))
    scales, zeros = matrix.new_empty(groups), codes.new_empty(groups)
    round_to_int4(matrix, codes, scales, zeros)
    words, *others, _ = pack_weights(codes, scales, zeros, group_size=INT4_GROUP, check=False)._arrays
    kinds = matrix.dtype, torch.uint8, torch.float32
    return words.view(torch.uint32).unflatten(1, (-1, CHUNK_WORDS)), *map(torch.Tensor.view, others, kinds)


def _rounded(layers: Layers, device: torch.device) -> list[Any]:
    """A layer at a time, so that none is held twice."""
    stacks: list[Any] = []
    for layer, pieces in enumerate(layers):
        arrays = _packed(torch.cat([piece.to(device) for piece in pieces]))
        stacks = stacks or [each.new_empty(len(layers), *each.shape) for each in arrays]
        for stack, each in zip(stacks, arrays, strict=True):
            stack[layer] = each
    return stacks


def _linear(layers: Layers, device: torch.device, *, is_int4: bool) -> Linear:
    weights = [[module.weight for module in modules] for modules in layers]
    bias = None
    if any(module.bias is not None for modules in layers for module in modules):
        biases = [[m.weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in each] for each in layers]
        bias = _stacked(biases, device)
    if not is_int4:
        return Linear(_stacked(weights, device), bias)
    words, *others = _rounded(weights, device)
    return Linear(words, bias, *others)


def _norm(modules: Sequence[Any], device: torch.device) -> Norm:
    weights = torch.stack([module.weight for module in modules]).to(device)
    gains = torch.ones(len(modules), device=device)
    if weights.dtype == torch.float16:
        gains = torch.ldexp(gains, torch.frexp(weights.abs().amax(1).float()).exponent)
    return Norm((weights / gains[:, None]).to(weights.dtype), gains)  # type: ignore[arg-type]


@torch.no_grad()
def weights_of(model: Any, device: torch.device, *, is_int4: bool) -> Model:
    layers, embedding = model.model.layers, model.model.embed_tokens.weight
    given: dict[str, Any] = {
        name: _linear([list(map(layer.get_submodule, paths)) for layer in layers], device, is_int4=is_int4)
        for name, paths in LINEARS.items()
    }
    given["qk_norms"], head = None, _linear([[model.lm_head]], device, is_int4=False)
    if hasattr(layers[0].self_attn, "q_norm"):
        norms = [[layer.self_attn.q_norm.weight, layer.self_attn.k_norm.weight] for layer in layers]
        given["qk_norms"] = _stacked(norms, device).view(len(layers), 2, -1)
    given["windows"] = torch.tensor(windows_of(model), dtype=torch.int32, device=device)
    return Model(
        embedding=head.weights[0] if embedding is model.lm_head.weight else embedding.detach().to(device).contiguous(),
        attention_norm=_norm([layer.input_layernorm for layer in layers], device),
        mlp_norm=_norm([layer.post_attention_layernorm for layer in layers], device),
        head_norm=_norm([model.model.norm], device),
        head=head,
        **given,
    )


def matrix_of(linear: Any, layer: int, columns: int) -> Any:
    """One layer's weights in 16 bits."""
    if linear.scales is None:
        return linear.weights[layer]
    dtype, arrays = linear.scales.dtype, (linear.weights.flatten(2), linear.scales, linear.zeros, linear.factors)
    described = Description("int4", as_dtype(dtype).name, "uint8", linear.factors.shape[2], columns, INT4_GROUP)
    held = (each[layer].view(getattr(torch, f"int{8 * each.itemsize}")) for each in arrays)
    return PackedWeights((*held, None), tuple(described)).dequantize(dtype)
