"""Launches a loaded kernel, with as little work on the host as possible.

All that a launch needs is one list of numbers, which may be symbols when it is made. One `struct` call packs them.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.cuda import counters, driver, tensor_maps
from tilewright.cuda.modules import LoadedKernel
from tilewright.cuda.tensor_maps import MAP_BYTES
from tilewright.dtypes import DType
from tilewright.ir.grid import Grid
from tilewright.isa.resources import NO_ARGUMENT, Argument, Parameter, TensorArgument
from tilewright.symbols import calculated

_CONFIG = "7IQQI"  # CUlaunchConfig: the grid, the block, shared memory; the stream; the attributes and their count
_STREAM, _ATTRIBUTE_COUNT = 7, 9
_REMEMBERED_LAUNCHES = 512  # of each kernel that has tensor maps, which take a microsecond each to encode
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


class Launch(NamedTuple):
    function: Callable[..., None]
    numbers: Sequence[Any]  # its arguments


class _Room(NamedTuple):
    """The memory that the driver reads during one launch."""

    memory: memoryview
    encoders: list[Callable[[], int]]
    launch: Callable[[], int]


class Launcher:
    """For arguments of the types of these. `own` has the parameters that no argument gives, by their kind."""

    def __init__(self, kernel: LoadedKernel, arguments: list[Argument], own: Mapping[str, int]) -> None:
        self.kernel, self._own, self._free = kernel, own, list[_Room]()
        self._parameters = parameters = kernel.facts.parameters
        self._maps = [
            (number, copy, parameter.tensor_map, tensor.dtype)
            for number, parameter in enumerate(parameters)
            if parameter.tensor_map and isinstance(tensor := arguments[parameter.argument], TensorArgument)
            for copy in range(max(parameter.ranks, 1))
        ]
        self._scalars = [number for number, parameter in enumerate(parameters) if not parameter.tensor_map]
        self._codes = [_CONFIG, *(f"{2 * len(layout.axes)}Q" for _, _, layout, _ in self._maps)]
        self._codes += [_code_of(parameters[number].dtype) for number in self._scalars]
        self._pack = struct.Struct("".join(self._codes)).pack_into
        self._seen: list[tuple[object, bytes]] = [(None, b"")] * _REMEMBERED_LAUNCHES  # by their numbers' hash

    def launch(
        self,
        arguments: list[Argument],
        grid: Grid,
        counts: list[int],
        stream: int,
        starts_early: bool,
        is_current: bool,
    ) -> Launch:
        """`counts` has the length of each run of counters. `is_current` says that the kernel's context will be."""
        kernel, facts, function = self.kernel, self.kernel.facts, self._launch
        # Blocks that wait for each other must all start at once, whatever other streams are running.
        attribute = _attribute(is_cooperative=bool(facts.waits)).getPtr()
        starts_early = starts_early and not counts
        numbers = [*grid, facts.threads, 1, 1, facts.shared_bytes, stream, attribute]
        numbers.append(int(starts_early or bool(facts.waits)))
        for number, copy, layout, _ in self._maps:
            tensor = arguments[self._parameters[number].argument]
            assert isinstance(tensor, TensorArgument)
            offset = tensor.peers.offsets[copy] if tensor.peers and self._parameters[number].ranks else 0
            numbers += tensor_maps.geometry(layout, tensor, offset)
        own = {**self._own, **counters.of_waits(kernel)} if counts else self._own
        scalars = [self._parameters[number] for number in self._scalars]
        runs = [len(numbers) + i for i, parameter in enumerate(scalars) if parameter.kind == "counters"]
        numbers += [_number_for(parameter, arguments, own, counts) for parameter in scalars]
        if counts:
            function = partial(counters.launch_with, counters.pool_of(kernel.device), function, runs, _STREAM)
            numbers.insert(0, sum(counts))
        elif starts_early and driver.version() < (12, 3):  # a graph has had programmatic edges only since then
            function = self._launch_early_unless_captured
        return Launch(function if is_current else partial(self._in_its_context, function), numbers)

    def _launch(self, *numbers: Any) -> None:
        try:
            room = self._free.pop()  # so no two threads share one
        except IndexError:
            room = self._new_room()
        memory, encoders, launch = room
        if not encoders:
            self._pack(memory, 0, *numbers)
        elif (seen := self._seen[slot := hash(numbers) % _REMEMBERED_LAUNCHES])[0] == numbers:
            memory[:] = seen[1]
        else:
            self._pack(memory, 0, *numbers)
            for encode in encoders:
                if status := encode():
                    raise driver.failure("cuTensorMapEncodeTiled", status)
            self._seen[slot] = numbers, memory.tobytes()
        if status := launch():
            raise driver.failure(f"Launching {self.kernel.facts.name}", status)
        self._free.append(room)

    def _launch_early_unless_captured(self, *numbers: Any) -> None:
        is_early = not driver.call("cuStreamIsCapturing", numbers[_STREAM])
        self._launch(*numbers[:_ATTRIBUTE_COUNT], is_early, *numbers[_ATTRIBUTE_COUNT + 1 :])

    def _in_its_context(self, function: Callable[..., None], *numbers: Any) -> None:
        with self.kernel.device.current():
            function(*numbers)

    def _new_room(self) -> _Room:
        codes, maps = self._codes, self._maps
        ends = [struct.calcsize("".join(codes[: i + 1])) for i in range(len(codes))]
        size = (ends[-1] // MAP_BYTES + 1 + len(maps)) * MAP_BYTES
        whole = ctypes.create_string_buffer(size + MAP_BYTES)
        skipped = -ctypes.addressof(whole) % MAP_BYTES
        memory, start = memoryview(whole).cast("B")[skipped : skipped + size], ctypes.addressof(whole) + skipped
        places = [start + end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)][1:]
        first_map = start + size - len(maps) * MAP_BYTES
        pointers, encoders = (ctypes.c_void_p * max(len(self._parameters), 1))(), []
        for i, (number, copy, layout, dtype) in enumerate(maps):
            place = first_map + i * MAP_BYTES
            pointers[number] = place - copy * MAP_BYTES
            encoders.append(tensor_maps.encoder(layout, dtype, self.kernel.device, places[i], place))
        for number, place in zip(self._scalars, places[len(maps) :], strict=True):
            pointers[number] = place
        given = driver.pointer_to(start), driver.pointer_to(int(self.kernel.function)), ctypes.byref(pointers), None
        return _Room(memory, encoders, partial(driver.entry_point("cuLaunchKernelEx"), *given))


@cache
def _attribute(*, is_cooperative: bool) -> Any:
    """Or else the one that lets a kernel start early."""
    cu = driver.library()
    attribute, kinds = cu.CUlaunchAttribute(), cu.CUlaunchAttributeID
    if is_cooperative:
        attribute.id, attribute.value.cooperative = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    else:
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _code_of(dtype: DType) -> str:
    """As `struct` has it. A float goes as its bits, which tell 0.0 from -0.0."""
    code = _INTEGER_CODES[dtype.size]
    return "?" if dtype is dtypes.bool_ else code if dtypes.is_signed(dtype) else code.upper()


def _number_for(parameter: Parameter, arguments: list[Argument], own: Mapping[str, int], counts: list[int]) -> Any:
    if parameter.kind == "counters":
        return sum(counts[: parameter.axis])
    number = own[parameter.kind] if parameter.argument == NO_ARGUMENT else parameter.value(arguments)
    return calculated(_bits_of, number, parameter.dtype) if parameter.dtype.is_float else number


def _bits_of(number: Any, dtype: DType) -> int:
    """C's conversion overflows to infinity, where NumPy's would warn."""
    is_wider = dtype is dtypes.float32 and isinstance(number, float)
    return int.from_bytes(ctypes.c_float(number) if is_wider else number.tobytes(), "little")
