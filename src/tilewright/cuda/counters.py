"""Launching a kernel that has counters.

Each launch takes its own from a pool, in its stream's order, and zeroes them. So launches on several streams share
nothing, and a captured graph has the allocation and the zeroing as nodes.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from tilewright.cuda import driver, waits
from tilewright.cuda.driver import Device
from tilewright.cuda.modules import LoadedKernel
from tilewright.isa.counters import COUNTER_BYTES

_Report = ctypes.c_int32 * 4


@cache
def _pool(index: int) -> Any:
    """The default pool gives its memory back at every synchronisation."""
    cu = driver.library()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, index
    pool = driver.call("cuMemPoolCreate", properties)
    attributes = cu.CUmemPool_attribute
    driver.call("cuMemPoolSetAttribute", pool, attributes.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(2**64 - 1))
    # Otherwise one stream could be made to wait for another's launch, to reuse its memory.
    driver.call("cuMemPoolSetAttribute", pool, attributes.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)
    return pool


@cache
def _report_address(device: Device) -> int:
    address = int(driver.call("cuMemAllocHost", ctypes.sizeof(_Report)))
    ctypes.memset(address, 0, ctypes.sizeof(_Report))
    waits.watch(_Report.from_address(address))
    return address


def of_waits(kernel: LoadedKernel) -> dict[str, int]:
    """The parameters by which a wait fails and says so."""
    with kernel.device.current(), driver.even_while_capturing():
        report = _report_address(kernel.device)
    return {"report": report, "time_limit": waits.time_limit(), "first_wait": kernel.first_wait}


def pool_of(device: Device) -> Any:
    with device.current(), driver.even_while_capturing():
        return _pool(device.index)


def launch_with(
    pool: Any, launch: Callable[..., None], runs: list[int], stream_at: int, count: int, *given: Any
) -> None:
    """At each index in `runs`, the launch's numbers say where a run of counters starts among all `count`."""
    numbers, stream, count = list(given), given[stream_at], max(count, 1)
    memory = driver.call("cuMemAllocFromPoolAsync", count * COUNTER_BYTES, pool, stream)
    try:
        driver.call("cuMemsetD32Async", memory, 0, count, stream)
        for index in runs:
            numbers[index] = int(memory) + numbers[index] * COUNTER_BYTES
        launch(*numbers)
    finally:
        driver.call("cuMemFreeAsync", memory, stream)
