"""Packing the tensors of one layer as GPTQ, AWQ and compressed-tensors save them."""

from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.kernels.quantized_gemm.packing import Source, matrix_shape, pack, shape_of
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning.arguments import check_choice, listed

_COMPRESSED_NAMES = "weight_scale", "weight_zero_point", "weight_g_idx", "weight_global_scale"


def pack_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, checkpoint_format: str = "gptq",
    group_size: int | None = None, check: bool = True,
) -> PackedWeights:  # fmt: skip
    """`pack_weights` for a layer of a GPTQ checkpoint, of four or eight bits, with or without act-order.

    `checkpoint_format` and `group_size` are those of its config. "gptq" stores each zero point less 1, and "gptq_v2"
    as it is.
    """
    check_choice("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))
    (words, n), (groups, zero_words) = _words_shape("qweight", qweight), _words_shape("qzeros", qzeros)
    bits = _bits_of("qzeros", zero_words, n)
    k = words * 32 // bits if g_idx is None else prod(shape_of("g_idx", g_idx))
    source, size = (
        Source(checkpoint_format, "qweight", "scales", "qzeros", "g_idx"),
        _group_size(group_size, k, groups, g_idx is not None),
    )
    return pack(source, f"int{bits}", (n, k), qweight, scales, qzeros, size, g_idx, None, check)


def pack_awq(
    qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None, check: bool = True
) -> PackedWeights:
    """`pack_weights` for a layer of an AWQ checkpoint whose version is "gemm", as nearly all are."""
    (k, words), (groups, zero_words) = _words_shape("qweight", qweight), _words_shape("qzeros", qzeros)
    if words != zero_words or matrix_shape("scales", scales) != (groups, 8 * words):
        raise InvalidValueError(
            f"AWQ's qweight is [k, n / 8], its qzeros [groups, n / 8] and its scales [groups, n]. These are "
            f"{(k, words)}, {(groups, zero_words)} and {tuple(scales.shape)}.",
            'Its "gemv" and "marlin" versions are stored otherwise, and are not read.',
        )
    source, size = Source("awq", "qweight", "scales", "qzeros"), None if group_size == -1 else group_size
    return pack(source, "int4", (8 * words, k), qweight, scales, qzeros, size, None, None, check)


def pack_compressed_tensors(
    *, weight_scale: Any, weight_packed: Any = None, weight: Any = None, weight_shape: Any = None,
    weight_zero_point: Any = None, weight_g_idx: Any = None, weight_global_scale: Any = None,
    group_size: int | None = None, block_structure: tuple[int, int] = (128, 128), check: bool = True,
) -> PackedWeights:  # fmt: skip
    """`pack_weights` for a layer of a compressed-tensors checkpoint. The tensors' types tell the format.

    `group_size` and `block_structure` are those of its config. The first is needed only if the last group is short,
    and the second counts only if `weight_scale` has fewer rows than the weights.
    """
    if (weight is None) == (weight_packed is None):
        raise InvalidTypeError("A layer of compressed-tensors has either `weight_packed` or `weight`.")
    name, codes = ("weight", weight) if weight_packed is None else ("weight_packed", weight_packed)
    (n, k), scales_shape = matrix_shape(name, codes), shape_of("weight_scale", weight_scale)
    if weight_packed is None:
        form = {dtypes.int8: "int8", dtypes.float8_e4m3fn: "e4m3"}[
            _checked_type(name, codes, dtypes.int8, dtypes.float8_e4m3fn)
        ]
    elif _checked_type(name, codes, dtypes.int32, dtypes.uint8) is dtypes.uint8:
        form, k = "nvfp4" if as_dtype(weight_scale.dtype) is dtypes.float8_e4m3fn else "mxfp4", 2 * k
    elif weight_shape is None:
        raise InvalidTypeError("An int32 `weight_packed` needs its `weight_shape`, which tells its codes' bits.")
    else:
        words, (n, k) = k, _sizes_in(weight_shape)
        form = f"int{_bits_of(name, words, k)}"
    if form == "nvfp4" and weight_global_scale is None:
        raise InvalidTypeError("NVFP4 weights need their `weight_global_scale`.")
    is_in_blocks = len(scales_shape) == 2 and scales_shape[0] != n and prod(scales_shape) > 1
    source = Source("plain" if weight_packed is None else "packed", name, *_COMPRESSED_NAMES, divides=True)
    tensors = codes, weight_scale, weight_zero_point
    size = tuple(block_structure) if is_in_blocks else None if group_size == -1 else group_size
    return pack(source, form, (n, k), *tensors, size, weight_g_idx, weight_global_scale, check)


def _checked_type(name: str, array: Any, *allowed: DType) -> DType:
    if (dtype := as_dtype(array.dtype)) not in allowed:
        raise InvalidTypeError(f"`{name}` is {listed(allowed)}, not {dtype}.")
    return dtype


def _words_shape(name: str, array: Any) -> tuple[int, ...]:
    shape = matrix_shape(name, array)
    _checked_type(name, array, dtypes.int32)
    return shape


def _sizes_in(weight_shape: Any) -> tuple[int, ...]:
    sizes = weight_shape.tolist() if hasattr(weight_shape, "tolist") else weight_shape
    if not (isinstance(sizes, tuple | list) and len(sizes) == 2 and all(isinstance(size, int) for size in sizes)):
        raise InvalidValueError(f"`weight_shape` has two whole numbers, not {sizes!r}.")
    return tuple(sizes)


def _bits_of(name: str, words: int, numbers: int) -> int:
    for bits in (4, 8):
        if cdiv(numbers * bits, 32) == words:
            return bits
    raise UnsupportedError(
        f"`{name}` has {words} words for {numbers} numbers, which is {32 * words / max(numbers, 1):.3g} bits for each.",
        "Only codes of 4 or 8 bits are read.",
    )


def _group_size(given: int | None, k: int, groups: int, is_checked: bool) -> int | None:
    """GPTQ lets the last group be short, and its groups are all but always a power of two."""
    if given is not None:
        return max(k, 1) if given == -1 else given
    size = power_of_two(cdiv(k, max(groups, 1)))
    if not cdiv(k, size) == groups > 1:
        return None
    if not is_checked and k % (16 * groups) == 0 and k // groups != size:
        raise InvalidValueError(
            f"{groups} groups of {k} columns may have {k // groups} each, or {size} with a short last one.",
            "Give the config's group_size.",
        )
    return size
