"""A driver with no GPU behind it. Its devices' memory is the host's."""

import ctypes
import functools
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as bindings

from tilewright.cuda import driver


class TwoGpus:
    """As much of the driver as loading and launching use. Like the real one, it ties a kernel to its context.

    GPU i's primary context is 100 + i, and 200 + i is a green one with 4 of its 10 SMs.
    """

    def __init__(self, capability=(8, 0), cuda=13000):
        self.stack, self.launches, self.limits, self.refuse = [100], [], {}, False
        self.attributes = {"MAJOR": capability[0], "MINOR": capability[1], "COUNT": 10, "OPTIN": 99 * 1024}
        self.attributes["SIZE"] = 4096  # of the L2
        self.attributes |= {"RATE": 1_000_000, "WIDTH": 256}  # of the memory's clock and bus
        self.waits, self.capturing, self.stream_contexts = [], False, {}
        self.clock, self.events, self.on_launch = 0.0, [], lambda config: None  # in milliseconds
        self.callbacks, self.on_map = [], lambda *arguments: None
        answers = {
            "cuDriverGetVersion": lambda: cuda,
            "cuDeviceGet": lambda index: index,
            "cuDeviceGetName": lambda length, handle: b"Stand-in\0",
            "cuDeviceGetAttribute": lambda attribute, handle: self.attributes[attribute.name.rsplit("_")[-1]],
            "cuDevicePrimaryCtxRetain": lambda handle: 100 + handle,
            "cuCtxGetCurrent": lambda: self.stack[-1],
            "cuCtxGetId": lambda context: context or self.stack[-1],
            "cuCtxGetDevice": lambda: self.stack[-1] % 100,
            "cuStreamGetCtx": lambda stream: self.stream_contexts.get(stream, 0),
            "cuCtxGetDevResource": lambda context, kind: SimpleNamespace(sm=SimpleNamespace(smCount=4)),
            "cuCtxPushCurrent": self.stack.append,
            "cuCtxPopCurrent": self.stack.pop,
            "cuModuleLoadData": lambda cubin: self.stack[-1],
            "cuModuleGetFunction": lambda module, name: module,
            "cuFuncSetAttribute": lambda function, attribute, size: self.limits.update(
                {function: max(size, self.limits.get(function, 0))}
            ),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *arguments: 1,
            "cuGetErrorString": lambda status: b"refused",
            "cuStreamSynchronize": self.waits.append,
            "cuStreamIsCapturing": lambda stream: self.capturing,
            "cuMemcpyDtoDAsync": lambda destination, source, size, stream: ctypes.memmove(destination, source, size),
            "cuMemsetD8Async": lambda address, value, size, stream: ctypes.memset(address, value, size),
            "cuEventCreate": lambda flags: None,
            "cuEventDestroy": lambda event: None,
            "cuEventRecord": lambda event, stream: self.events.append(self.clock),
            "cuEventSynchronize": lambda event: None,
            "cuEventElapsedTime": lambda start, end: self.events[-1] - self.events[-2],
        }
        for name, answer in answers.items():
            setattr(self, name, lambda *arguments, answer=answer: (0, answer(*arguments)))

    def __getattr__(self, name):
        return getattr(bindings, name)

    def entry_point(self, name):
        """Through C, so that the arguments arrive as the driver would get them."""
        pointer, number = ctypes.c_void_p, ctypes.c_uint
        kinds = (
            [pointer] * 4 if name == "cuLaunchKernelEx" else [pointer, number, number, *[pointer] * 5, *[number] * 4]
        )
        self.callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(getattr(self, name)))
        return ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.cast(self.callbacks[-1], pointer).value)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config = bindings.CUlaunchConfig(_ptr=config)
        shared_bytes, stream = config.sharedMemBytes, int(config.hStream)
        if self.refuse or function != self.stack[-1] or shared_bytes > self.limits.get(function, 48 * 1024):
            return bindings.CUresult.CUDA_ERROR_INVALID_VALUE
        self.parameters, self.launch_attributes = parameters, config.numAttrs
        self.launches.append((function, stream, self.address_in_parameter(0)))
        self.on_launch(config)
        return 0

    def cuTensorMapEncodeTiled(self, place, element, rank, address, sizes, strides, box, steps, *settings):
        """At its worst, it sets every bit but the address's."""
        sizes, strides = ((ctypes.c_uint64 * n).from_address(at)[:] for at, n in ((sizes, rank), (strides, rank - 1)))
        self.on_map(element, address, sizes, strides, (ctypes.c_uint32 * rank).from_address(box)[:], *settings)
        ctypes.memset(place, 0xFF, 128)
        ctypes.c_uint64.from_address(place).value = address
        return place % 64

    def address_in_parameter(self, index):
        return ctypes.c_uint64.from_address(ctypes.c_void_p.from_address(self.parameters + 8 * index).value).value

    def bits_of_parameter(self, index):
        return int.from_bytes(
            ctypes.string_at(ctypes.c_void_p.from_address(self.parameters + 8 * index), 128), "little"
        )


@pytest.fixture
def install(monkeypatch):
    uncached = driver.device.__wrapped__

    def install(**options):
        stand_in = TwoGpus(**options)
        monkeypatch.setattr(driver, "library", lambda: stand_in)
        monkeypatch.setattr(driver, "entry_point", stand_in.entry_point)
        monkeypatch.setattr(driver, "device", functools.cache(uncached))
        monkeypatch.setattr(driver, "_in_own_contexts", {})
        monkeypatch.setattr(driver, "_contexts_of_streams", {})
        return stand_in

    return install
