"""The CUDA driver: devices and their contexts. Nothing here runs until a GPU is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.errors import CudaError

_NO_GPU_HINT = 'Without a GPU, run kernels on the CPU inside `with tw.simulate("sm_90"):`.'


@cache
def library() -> Any:
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise CudaError("No NVIDIA driver was found: libcuda could not be loaded.", _NO_GPU_HINT) from error
    if status:
        raise CudaError(f"The NVIDIA driver found no usable GPU ({status.name}).", _NO_GPU_HINT)
    return driver


def call(name: str, *arguments: object) -> Any:
    status, *results = getattr(library(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else tuple(results)


def failure(name: str, status: Any) -> CudaError:
    return CudaError(f"{name} failed with {status.name}: {library().cuGetErrorString(status)[1].decode()}.")


def version() -> tuple[int, int]:
    """The newest CUDA release that the driver supports."""
    number = call("cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


@dataclass(frozen=True, eq=False)
class Device:
    index: int
    name: str
    capability: int
    sms: int
    shared_bytes: int
    handle: Any

    @property
    def context(self) -> Any:
        """The primary context, which is the one that torch uses."""
        return _primary_context(self)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this device's context current, and puts back whichever was."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


@cache
def _primary_context(device: Device) -> Any:
    return call("cuDevicePrimaryCtxRetain", device.handle)


@cache
def device(index: int) -> Device:
    handle = call("cuDeviceGet", index)

    def attribute(name: str) -> int:
        return int(
            call("cuDeviceGetAttribute", getattr(library().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        )

    return Device(
        index,
        call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        handle,
    )
