"""The CUDA driver: devices and their contexts. Nothing here runs until a GPU is asked for."""

import ctypes
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tilewright.caches import BoundedCache
from tilewright.cuda import waits
from tilewright.errors import CudaError, Error

_LAST_DEFAULT_STREAM = 2  # 0, 1 and 2 stand for streams of whichever context is current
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


@cache
def entry_point(name: str) -> Any:
    """For what each launch calls. With arguments that are made once, it takes a fraction of the bindings' time."""
    library()
    return ctypes.CDLL("libcuda.so.1")[name]


def pointer_to(address: int) -> Any:
    """In the form that such a call takes soonest."""
    return ctypes.byref(ctypes.c_char.from_address(address))


def call(name: str, *arguments: object) -> Any:
    status, *results = getattr(library(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else tuple(results)


def failure(name: str, code: int) -> Error:
    status = library().CUresult(code)
    return waits.failure() or CudaError(
        f"{name} failed with {status.name}: {library().cuGetErrorString(status)[1].decode()}."
    )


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
    own_context: Any = None  # a green context, with some of the SMs, or one that the caller has made
    memory_rate: float | None = None  # bytes in a microsecond, from the memory's clock and the width of its bus

    @property
    def context(self) -> Any:
        """By default the primary context, which is the one that torch uses."""
        return _primary_context(self) if self.own_context is None else self.own_context

    @property
    def is_current(self) -> bool:
        return int(call("cuCtxGetCurrent")) == int(self.context)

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
        # The clock is in kHz, and each cycle has two transfers. A GPU that shares the host's memory may give 0.
        memory_rate=attribute("MEMORY_CLOCK_RATE") / 1000 * 2 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 or None,
    )


_in_own_contexts: BoundedCache[Device] = BoundedCache(64)
_contexts_of_streams: BoundedCache[int] = BoundedCache(1024)


def context_key(stream: int) -> Hashable:
    """Equal while `device_for` gives the same, and the same context is current. Unlike handles, ids are not reused."""
    current: int | None = library().cuCtxGetId(0)[1]
    if stream <= _LAST_DEFAULT_STREAM:
        return current
    # Were a stream's handle reused in a green context, launches would only count on too many SMs.
    if stream not in _contexts_of_streams:
        _contexts_of_streams[stream] = call("cuCtxGetId", call("cuStreamGetCtx", stream))
    return current, _contexts_of_streams.get(stream)


def device_for(index: int, stream: int) -> Device:
    """That GPU in the stream's context. Another context's default stream is not ordered with the caller's work."""
    primary = device(index)
    context = call("cuCtxGetCurrent") if stream <= _LAST_DEFAULT_STREAM else call("cuStreamGetCtx", stream)
    if int(context) in (0, int(primary.context)):
        return primary
    key = index, call("cuCtxGetId", context)
    if key not in _in_own_contexts:
        own = replace(primary, own_context=context)
        with own.current():
            is_of_this_gpu = int(call("cuCtxGetDevice")) == int(primary.handle)
        _in_own_contexts[key] = replace(own, sms=_sms_of(context, primary)) if is_of_this_gpu else primary
    return _in_own_contexts[key]


def _sms_of(context: Any, whole: Device) -> int:
    if version() < (12, 4):  # which brought green contexts
        return whole.sms
    return int(call("cuCtxGetDevResource", context, library().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM).sm.smCount)


@contextmanager
def even_while_capturing() -> Iterator[None]:
    before = call("cuThreadExchangeStreamCaptureMode", library().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)
