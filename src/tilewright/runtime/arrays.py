"""The callers' arrays, as kernels see them. torch is used only if the caller has imported it."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.isa.resources import TensorArgument
from tilewright.language.memory.sources import TensorType
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import dlpack
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.symmetric import Symmetric

LONGEST_AXIS = 2**31 - 2**16  # positions are 32-bit, and a tile may stick out past the end
LARGEST_OFFSET = 2**38  # the address of a view whose storage has been freed is its offset, which is below this
_ALIGNED_STRIDES = 2**40 - CHUNK  # the bits that one may have, in bytes


class Described(NamedTuple):
    tensor: TensorArgument
    device: int | None  # the GPU's index


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def is_foreign(array: object) -> bool:
    """Whether it is read through DLPack."""
    return not is_torch(array) and not isinstance(array, np.ndarray) and hasattr(array, "__dlpack__")


def held(array: Any, name: str) -> Any:
    """What to keep of an array while a call lasts."""
    return dlpack.borrow(array, name) if is_foreign(array) else array


def _library_of(array: object) -> str:
    array = array.array if isinstance(array, Borrowed) else own_copy(array)
    return "torch" if is_torch(array) else "NumPy" if isinstance(array, np.ndarray) else dlpack.library_of(array)


def check_one_library(taker: str, given: Iterable[object]) -> None:
    if len(libraries := set(map(_library_of, given))) > 1:
        raise InvalidTypeError(
            f"{taker} takes arrays of one library, and these are of {' and '.join(sorted(libraries))}.",
            "Each orders its work on streams of its own. Its from_dlpack takes another's array with no copy.",
        )


def own_copy(array: Any) -> Any:
    return array._array if isinstance(array, Symmetric) else array


def no_array(name: str, given: object) -> InvalidTypeError:
    return InvalidTypeError(
        f"`{name}` must be a torch tensor or a NumPy array, not {given.__class__.__name__}.",
        "Other libraries' arrays are taken if they have __dlpack__.",
    )


def describe(array: Any, name: str, *, needs_data: bool = True) -> Described:
    if isinstance(array, Symmetric):
        tensor, device = describe(own_copy(array), name)
        return Described(replace(tensor, peers=array._peers), device)
    if isinstance(array, np.ndarray):
        dtype, device = as_dtype(array.dtype), None
        if not array.flags.aligned or any(stride % dtype.size for stride in array.strides):
            raise InvalidValueError(f"The elements of `{name}` are not aligned to their size, {dtype.size} bytes.")
        address, strides = array.ctypes.data, tuple(stride // dtype.size for stride in array.strides)
    elif is_torch(array):
        if array.layout is not sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise InvalidTypeError(f"`{name}` is sparse, nested or lazily negated; kernels take plain strided tensors.")
        if not (array.is_cuda or array.is_cpu or (array.is_meta and not needs_data)):
            raise InvalidValueError(
                f"`{name}` is on {array.device}; kernels take CUDA tensors, or CPU ones to simulate."
            )
        dtype, device = as_dtype(array.dtype), array.get_device() if array.is_cuda else None
        address, strides = address_of(array), array.stride()
        if address <= LARGEST_OFFSET and needs_data and not has_memory(array):
            raise no_memory(name, array)
    elif isinstance(borrowed := held(array, name), Borrowed):
        return _within_limits(Described(borrowed.tensor, borrowed.device), name)
    else:
        raise no_array(name, array)
    return _within_limits(Described(TensorArgument(address, tuple(array.shape), strides, dtype), device), name)


def address_of(tensor: Any) -> int:
    try:
        return tensor.data_ptr()  # type: ignore[no-any-return]
    except RuntimeError:  # it has no storage, as with those that torch.vmap makes
        return 0


def has_memory(tensor: Any) -> bool:
    return address_of(tensor) not in (0, tensor.storage_offset() * tensor.itemsize) or not tensor.numel()


def no_memory(name: str, tensor: Any) -> InvalidValueError:
    return InvalidValueError(
        f"`{name}` is a {type(tensor).__name__} of shape {tuple(tensor.shape)} with no memory for its elements.",
        "FSDP frees a weight's storage between its uses. Of a DTensor, pass .to_local() or .full_tensor().",
    )


def _within_limits(described: Described, name: str) -> Described:
    check_limits(described.tensor.shape, name)
    return described


def check_limits(shape: tuple[int, ...], name: str) -> None:
    for size in shape:
        if size > LONGEST_AXIS:
            raise InvalidValueError(f"`{name}` has shape {shape}; an axis may have {LONGEST_AXIS:,} elements at most.")


def type_of(tensor: TensorArgument) -> TensorType:
    """The stride of an axis of size 1 means nothing, so it is read in whichever way gives the usual type."""
    shape, strides, axes = tensor.shape, tensor.strides, range(len(tensor.shape))[::-1]
    # Lazily, since each comparison of a symbol is a guard.
    unit = next(chain((a for a in axes if strides[a] == 1 and shape[a] > 1), (a for a in axes if shape[a] == 1)), None)
    others = [strides[a] * tensor.dtype.size for a in axes if a != unit and shape[a] > 1]
    aligned = tensor.may_be_aligned and tensor.address % CHUNK == 0 and 0 not in shape
    aligned = aligned and all(s & ~_ALIGNED_STRIDES == 0 for s in others)
    ends_aligned = aligned and unit is not None and shape[unit] * tensor.dtype.size % CHUNK == 0
    copies = (len(tensor.peers.offsets), tensor.peers.multicast is not None) if tensor.peers else (0, False)
    return TensorType(tensor.dtype, len(shape), unit, aligned, ends_aligned, *copies)


def empty(like: Any, shape: tuple[int, ...], dtype: DType) -> Any:
    """A new array of the same kind, on the same device."""
    if is_torch(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    return held(like, "like").empty(shape, dtype).array if is_foreign(like) else np.empty(shape, dtype.numpy)


def broadcast_to(array: Any, shape: tuple[int, ...]) -> Any:
    """A view, for a kernel to read."""
    if not is_foreign(array):
        return array.expand(shape) if is_torch(array) else np.broadcast_to(array, shape)
    borrowed = dlpack.borrow(array, "array")
    return replace(borrowed, tensor=borrowed.tensor.broadcast_to(shape))


def note_write(array: Any, name: str) -> None:
    """Refuses a read-only array, and tells autograd that a tensor is about to change."""
    array = own_copy(array)
    if is_torch(array):
        sys.modules["torch"].autograd.graph.increment_version(array)
    elif array.is_read_only if isinstance(array, Borrowed) else not array.flags.writeable:
        raise InvalidValueError(f"`{name}` is written to, but it is read-only.")


def current_stream(device: int | None) -> int:
    """torch's, if it is in use. Its public getter takes fifty times as long as this one."""
    torch = sys.modules.get("torch")
    return 0 if device is None or torch is None else int(torch._C._cuda_getCurrentRawStream(device))
