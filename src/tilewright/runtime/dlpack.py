"""Arrays of libraries other than torch and NumPy, such as CuPy and JAX, read through DLPack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.cuda import driver
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.resources import TensorArgument, row_major_strides

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13
_LEGACY_STREAM = 1  # CUDA's own name for stream 0, which DLPack forbids as ambiguous
_READ_ONLY = 1
_DTYPES = {  # by code and bits
    **{(0, 8 * size): dtype for size, dtype in dtypes.SIGNED.items()},
    **{(1, 8 * size): dtype for size, dtype in dtypes.UNSIGNED.items()},
    **{(2, 8 * dtype.size): dtype for dtype in (dtypes.float16, dtypes.float32, dtypes.float64)},
    (4, 16): dtypes.bfloat16,
    (6, 8): dtypes.bool_,
    (10, 8): dtypes.float8_e4m3fn,
    (12, 8): dtypes.float8_e5m2,
    (14, 8): dtypes.float8_e8m0fnu,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_content_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class Borrowed:
    """Such an array, for the length of one call."""

    array: Any
    tensor: TensorArgument
    device: int | None
    is_read_only: bool
    capsule: object  # which gives the memory back when it is dropped
    axes: tuple[int, ...] | None = None  # of a result: `tensor` is the array transposed like this

    def data_ptr(self) -> int:
        return self.tensor.address

    def returned(self) -> Any:
        """Once the kernels have run: JAX transposes by copying, and by default has 32 bits in place of 64."""
        array = self.array
        if self.tensor.dtype.size == 8 and is_immutable(array):
            array = array.astype(sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype))
        return array if self.axes is None else array.transpose(self.axes)

    @property
    def stream(self) -> int:
        return _LEGACY_STREAM if self.device is None else _stream_of(self.array, self.device)

    def run(self, launches: Callable[[int], None]) -> None:
        """Gives `launches` a stream."""
        launches(self.stream)
        self.hand_back()

    def hand_back(self) -> None:
        """A library that hides its own stream could not wait for `stream`, so the host does."""
        if self.device is not None and not _cupy_of(self.array):
            with driver.device_for(self.device, _LEGACY_STREAM).current():
                driver.call("cuStreamSynchronize", _LEGACY_STREAM)

    def empty(self, shape: tuple[int, ...], dtype: DType, axes: tuple[int, ...] | None = None) -> Borrowed:
        """A new array of the same library, seen with its axes in the order `axes`."""
        is_wide_for_jax = dtype.size == 8 and is_immutable(self.array)
        with sys.modules["jax"].enable_x64(True) if is_wide_for_jax else nullcontext():
            new = borrow(self._made("empty", shape, dtype=dtype.numpy), "a result")
        if new.tensor.dtype.numpy != dtype.numpy:
            raise InvalidTypeError(f"A result is {dtype}, and {library_of(self.array)} made it {new.tensor.dtype}.")
        tensor = replace(new.tensor, dtype=dtype)
        return replace(new, tensor=tensor.permuted(*axes) if axes else tensor, axes=axes)

    def holding(self, vector: np.ndarray[Any, Any]) -> Borrowed:
        """A copy of a NumPy vector beside this array. To the library it is bytes: JAX has no 64 bits by default."""
        new = borrow(self._made("asarray", vector.view(np.uint8)), "a vector")
        return replace(new, tensor=replace(new.tensor, shape=vector.shape, dtype=dtypes.as_dtype(vector.dtype)))

    def _made(self, function: str, *arguments: Any, **keywords: Any) -> Any:
        if cupy := _cupy_of(self.array):
            with self.array.device:
                return getattr(cupy, function)(*arguments, **keywords)
        if not hasattr(self.array, "__array_namespace__"):
            raise InvalidTypeError(
                f"This needs a new array, and {library_of(self.array)}'s have no __array_namespace__ to make one."
            )
        return getattr(self.array.__array_namespace__(), function)(*arguments, **keywords, device=self.array.device)


def library_of(array: object) -> str:
    return type(array).__module__.partition(".")[0]


def is_immutable(array: object) -> bool:
    """DLPack does not say so of JAX's."""
    return isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))


def _cupy_of(array: object) -> ModuleType | None:
    cupy = sys.modules.get("cupy")
    return cupy if cupy and isinstance(array, cupy.ndarray) else None


def _stream_of(array: object, device: int | None) -> int:
    cupy = _cupy_of(array)
    return (cupy and cupy.cuda.get_current_stream(device).ptr) or _LEGACY_STREAM


def _exported(array: Any, stream: int | None) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 1), copy=False)
    except TypeError:  # the protocol's own way to find a library from before its version 1
        return array.__dlpack__(stream=stream)


def borrow(array: Any, name: str) -> Borrowed:
    """The stream of `Borrowed.run` then waits for whatever is computing the array."""
    try:
        kind, index = array.__dlpack_device__()
        if kind not in (_CPU, _CUDA, _CUDA_MANAGED):
            raise BufferError(f"it is on a device of type {int(kind)}, which is neither the CPU nor a CUDA GPU")
        device = None if kind == _CPU else int(index)
        stream = None if device is None else _stream_of(array, device)
        capsule = _exported(array, stream)
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:  # the first from jax.jit's tracers
        raise InvalidValueError(f"`{name}` cannot be read through DLPack: {error}") from error
    label = _name_of(capsule)
    versioned = _Versioned.from_address(_content_of(capsule, label)) if label == b"dltensor_versioned" else None
    found = versioned.tensor if versioned else _Tensor.from_address(_content_of(capsule, label))
    if found.lanes != 1 or (found.code, found.bits) not in _DTYPES:
        raise InvalidTypeError(f"`{name}` is {getattr(array, 'dtype', 'of a type')}, which Tilewright does not have.")
    dtype, shape = _DTYPES[found.code, found.bits], tuple(found.shape[: found.ndim])
    # CuPy 14.2 divides a negative stride by the element's size as an unsigned number.
    given = found.strides[: found.ndim] if found.strides else row_major_strides(shape)
    strides = tuple(ctypes.c_int64(stride * dtype.size).value // dtype.size for stride in given)
    tensor = TensorArgument(found.data + found.byte_offset, shape, strides, dtype)
    if tensor.address % dtype.size:
        raise InvalidValueError(f"The elements of `{name}` are not aligned to their size, {dtype.size} bytes.")
    return Borrowed(array, tensor, device, bool(versioned and versioned.flags & _READ_ONLY), capsule)
