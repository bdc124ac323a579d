"""`matmul`: checks the arguments, shapes them for the GEMM kernel, and remembers the launch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from math import prod
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.resources import TensorArgument
from tilewright.kernels.gemm import gemm
from tilewright.ops import views
from tilewright.ops.gemm_configs import pick_config
from tilewright.runtime import arrays
from tilewright.runtime.kernel import REMEMBERED_SHAPES
from tilewright.runtime.places import Place, chosen, place_for

OPERAND_TYPES = (dtypes.float16, dtypes.bfloat16)
_RESULT_TYPES = (*OPERAND_TYPES, dtypes.float32)

_Launch = Callable[[tuple[int, ...], int], None]
_repeats: dict[Hashable, tuple[Any, _Launch]] = {}  # a model of the result, and how to launch


def matmul(a: Any, b: Any, *, out_dtype: object = None, out: Any = None) -> Any:
    """`a @ b` as `torch.matmul` does it, for float16 and bfloat16, with the sums in float32.

    The result has the operands' type unless `out_dtype` or `out` gives another; float32 is allowed too.
    """
    torch, key = sys.modules.get("torch"), None
    if torch and isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if (a.requires_grad or b.requires_grad) and torch.is_grad_enabled():
            from tilewright.ops.gradients import matmul_with_gradients  # needs torch

            return matmul_with_gradients(a, b, out_dtype, out)
        # A call like an earlier one skips every check: the host's time is most of a small product's.
        if out is None and a.is_cuda and a.layout is b.layout is torch.strided:
            first, second, device = a.data_ptr(), b.data_ptr(), a.get_device()
            key = (
                a.shape, a.stride(), a.dtype, first & 15, device, a.is_neg(),
                b.shape, b.stride(), b.dtype, second & 15, b.get_device(), b.is_neg(),
                out_dtype, chosen.get(),
            )  # fmt: skip
            if repeat := _repeats.get(key):
                result = torch.empty_like(repeat[0])
                repeat[1]((first, second, result.data_ptr()), torch._C._cuda_getCurrentRawStream(device))
                return result
    return _checked_matmul(a, b, out_dtype, out, key)


def _checked_matmul(a: Any, b: Any, out_dtype: object, out: Any, key: Hashable) -> Any:
    given = {"a": a, "b": b} | ({} if out is None else {"out": out})
    described = {name: arrays.describe(array, name) for name, array in given.items()}
    if len({arrays.is_torch(array) for array in given.values()}) > 1:
        raise InvalidTypeError("matmul takes all torch tensors or all NumPy arrays, not some of each.")
    (left, device), (right, _) = described["a"], described["b"]
    wanted = described["out"].tensor if out is not None else None
    shape, dtype = _result_shape(left.shape, right.shape), _result_type(left, right, out_dtype, wanted)
    place = place_for({name: each.device for name, each in described.items()})
    if wanted:
        _check_output(out, wanted, shape)
    in_place = wanted and not (views.may_overlap(wanted, left) or views.may_overlap(wanted, right))
    result = out if in_place else arrays.empty(a, shape, dtype)
    if 0 not in shape:
        tensors = left, right, arrays.describe(result, "out").tensor
        launch = _prepare(*tensors, place)
        launch(tuple(tensor.address for tensor in tensors), arrays.current_stream(device))
        if key:
            if len(_repeats) >= REMEMBERED_SHAPES:
                _repeats.clear()
            # empty_like is torch's quickest way to allocate. Like a broadcast model, it gives a contiguous result.
            _repeats[key] = result.new_empty(shape if prod(shape) == 1 else ()).expand(shape), launch
    if wanted and not in_place:
        out[...] = result
    return result if out is None else out


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise InvalidValueError(f"matmul needs at least one axis in each operand; the shapes are {a} and {b}.")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise InvalidValueError(f"matmul cannot multiply {a} by {b}: `a` has {a[-1]} columns and `b` has {depth} rows.")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise InvalidValueError(f"The batch axes of {a} and {b} do not broadcast.") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _result_type(a: TensorArgument, b: TensorArgument, out_dtype: object, out: TensorArgument | None) -> DType:
    if a.dtype is not b.dtype or a.dtype not in OPERAND_TYPES:
        raise InvalidTypeError(f"matmul takes two float16 or two bfloat16 operands, not {a.dtype} and {b.dtype}.")
    dtype = (out or a).dtype if out_dtype is None else as_dtype(out_dtype)
    if out and out.dtype is not dtype:
        raise InvalidTypeError(f"`out` is {out.dtype}, but out_dtype is {dtype}.")
    if dtype not in _RESULT_TYPES:
        raise InvalidTypeError(f"matmul gives float16, bfloat16 or float32, not {dtype}.")
    return dtype


def _check_output(out: Any, tensor: TensorArgument, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise InvalidValueError(f"`out` has shape {tensor.shape}, but the product has {shape}.")
    if 0 not in shape and views.repeats_elements(tensor):
        raise InvalidValueError("`out` is a broadcast view: several of its elements lie at one address.")
    if getattr(out, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise InvalidValueError("`out` requires a gradient, and matmul with out= records none.")
    arrays.note_write(out, "out")


def _as_batches(a: TensorArgument, b: TensorArgument, c: TensorArgument) -> list[TensorArgument]:
    """Matrices over the same batch axes, and as few of those as the strides allow."""
    if len(b.shape) == 1:
        b, c = views.with_axis(b, 1), views.with_axis(c, len(c.shape))
    if len(a.shape) == 1:
        a, c = views.with_axis(a, 0), views.with_axis(c, len(c.shape) - 1)
    a, b = (views.broadcast_to(x, (*c.shape[:-2], *x.shape[-2:])) for x in (a, b))
    for axis in reversed(range(len(c.shape) - 2)):
        if not (views.can_merge(a, axis) and views.can_merge(c, axis)):
            continue
        fits = c.shape[axis] * c.shape[axis + 1] <= arrays.LONGEST_AXIS
        if fits and axis == len(c.shape) - 3 and b.strides[axis] == 0:
            a, b, c = views.merged(a, axis), views.without_axis(b, axis), views.merged(c, axis)  # more rows, one B
        elif fits and axis < len(c.shape) - 3 and views.can_merge(b, axis):
            a, b, c = (views.merged(x, axis) for x in (a, b, c))
    return [a, b, c]


def _prepare(a: TensorArgument, b: TensorArgument, c: TensorArgument, place: Place) -> _Launch:
    tensors = _as_batches(a, b, c)
    *batch, m, n = tensors[2].shape
    config = pick_config(place.target, a.dtype, place.sms, prod(batch), m, n)
    return gemm.prepare(list(tensors), place, **config.keywords()).launch
