"""The 128 bytes by which TMA knows a tensor."""

import ctypes
from collections.abc import Callable
from functools import partial

from tilewright.cuda import driver
from tilewright.cuda.driver import pointer_to
from tilewright.dtypes import DType
from tilewright.isa.resources import TensorArgument, TensorMap

MAP_BYTES = 128

# NVIDIA's release notes for driver 595.71.05: on Blackwell, the driver may set bit 85 for a padded or broadcast
# tensor of under 128 KB, and TMA then faults now and then. The bit may mean something else on other chips.
_BLACKWELL = range(100, 130)
_SMALL_BYTES = 128 * 1024
_BIT_85 = 1 << 85 - 64


def enumerators(layout: TensorMap, dtype: DType) -> tuple[str, str]:
    """The driver's names for the element type and the swizzle."""
    element = dtype.name.upper() if layout.reduction else f"UINT{8 * dtype.size}"
    element = "TFLOAT32" if layout.rounds_to_tf32 else element
    swizzle = f"{layout.swizzle}B" if layout.swizzle else "NONE"
    return f"CU_TENSOR_MAP_DATA_TYPE_{element}", f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"


def geometry(layout: TensorMap, tensor: TensorArgument, offset: int) -> list[int]:
    """What changes from call to call: the address, the sizes, and all strides but the first, in bytes."""
    seen = layout.as_seen(tensor)
    return [seen.address + offset, *seen.shape, *(stride * seen.dtype.size for stride in seen.strides[1:])]


def encoder(layout: TensorMap, dtype: DType, device: driver.Device, source: int, place: int) -> Callable[[], int]:
    """Writes the map at the address `place`, from the geometry in the 64-bit words at `source`. Gives the status."""
    cu, rank = driver.library(), len(layout.axes)
    element, swizzle = enumerators(layout, dtype)
    encode = partial(
        driver.entry_point("cuTensorMapEncodeTiled"),
        pointer_to(place),
        int(getattr(cu.CUtensorMapDataType, element)),
        rank,
        ctypes.c_void_p.from_address(source),
        pointer_to(source + 8),
        pointer_to(source + 8 + 8 * rank),
        ctypes.byref((ctypes.c_uint32 * rank)(*layout.box)),
        ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, swizzle)),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if device.capability not in _BLACKWELL:
        return encode
    words, encoded = (ctypes.c_uint64 * (2 * rank)).from_address(source), (ctypes.c_uint64 * 2).from_address(place)

    def encode_without_bit_85() -> int:
        status: int = encode()
        sizes, strides = words[1 : rank + 1], [dtype.size, *words[rank + 1 :]]
        if sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + dtype.size < _SMALL_BYTES:
            encoded[1] &= ~_BIT_85
        return status

    return encode_without_bit_85
