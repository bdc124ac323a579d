"""Compiles a program with NVRTC, through the disk cache. Needs no GPU and no driver."""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.cuda import cache as disk, driver
from tilewright.cuda.printer import cuda_source, entry_name
from tilewright.cuda.releases import LAST_OF_CUDA_12, how_to_build_for, install_command
from tilewright.errors import CudaError, PerformanceWarning, SourceLine, describe
from tilewright.ir.nodes import ops
from tilewright.ir.program import Program
from tilewright.isa.inline import InlinePtx
from tilewright.isa.machine import Unit
from tilewright.targets import OLDEST_CUDA, CudaVersion, architecture

HARMLESS_SPILL_BYTES = 128  # a few scalars put by while a full-sized loop runs: faster than smaller tiles would be


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what ptxas said of it."""

    name: str
    """The kernel's symbol in the cubin."""
    source: str
    """The CUDA C++."""
    cubin: bytes
    log: str
    """All that NVRTC and ptxas printed."""
    shared_bytes: int
    _own_notes: tuple[str, ...] = ()

    @property
    def registers(self) -> int:
        """Of each thread, at the launch."""
        return sum(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def spill_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def notes(self) -> list[str]:
        """Slower ways that the compiler took, such as mma.sync for wgmma, with their reasons; then ptxas's own."""
        return [*self._own_notes, *self._ptxas_notes]

    @property
    def _is_slow(self) -> bool:
        return self.spill_bytes > HARMLESS_SPILL_BYTES or bool(self._ptxas_notes)

    @property
    def _ptxas_notes(self) -> list[str]:
        """Where it gave up on keeping wgmma asynchronous, or ignored a register split."""
        return re.findall(r"\(C75\d\d\).*", self.log)


@cache
def _library() -> Any:
    import cuda.bindings
    from cuda.bindings import nvrtc

    try:
        nvrtc.nvrtcVersion()
    except RuntimeError as error:
        install = install_command((int(cuda.bindings.__version__.partition(".")[0]), 0))
        raise CudaError("NVRTC, the CUDA compiler library, was not found.", f"Install it with: {install}") from error
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_library(), name)(*arguments)
    if status:
        raise CudaError(f"{name} failed with {status.name}.")
    return results[0] if len(results) == 1 else tuple(results)


def version() -> CudaVersion:
    major, minor = _call("nvrtcVersion")
    return major, minor


def supported_capabilities() -> list[int]:
    if version() < OLDEST_CUDA:
        raise _too_old("Tilewright", OLDEST_CUDA)
    return list(_call("nvrtcGetSupportedArchs"))


def _too_old(what: str, least: CudaVersion, line: SourceLine | None = None) -> CudaError:
    message = "{} needs NVRTC {}.{} or later, and this is {}.{}.".format(what, *least, *version())
    return CudaError(message, f"Install one with: {install_command(least)}", line)


def check_supported(capability: int) -> None:
    if capability not in supported_capabilities():
        raise CudaError(
            "NVRTC {}.{} cannot compile for sm_{}.".format(*version(), capability),
            f"Install one that can with: {how_to_build_for(capability, version())}",
        )


def _check_knows_instructions(program: Program) -> None:
    for op in ops(program.body):
        if version() < op.instruction.traits.first_cuda:
            raise _too_old(op.instruction.opcode, op.instruction.traits.first_cuda, op.line)
    if version() < program.target.first_cuda:  # it is being built for an older chip
        raise _too_old(f"A program for {program.target}", program.target.first_cuda, program.line)


def check_suits(device: driver.Device) -> None:
    """A cubin loads under any driver of its compiler's major version, or of a later one."""
    check_supported(device.capability)
    if version()[0] > driver.version()[0]:
        raise CudaError(
            "NVRTC {}.{} makes code that this driver, for CUDA {}.{}, cannot load.".format(
                *version(), *driver.version()
            ),
            f"Update the driver, or: {install_command(LAST_OF_CUDA_12)}",
        )


def _run_compiler(program: Program, source: str, options: list[str]) -> bytes:
    """The log, a zero byte, and the cubin."""
    handle = _call("nvrtcCreateProgram", source.encode(), f"{entry_name(program)}.cu".encode(), 0, [], [])
    try:
        (failed,) = _library().nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        buffer = bytearray(_call("nvrtcGetProgramLogSize", handle))
        _call("nvrtcGetProgramLog", handle, buffer)
        log = bytes(buffer).rstrip(b"\0")
        if failed:
            inline = (op.line for op in ops(program.body) if isinstance(op.instruction, InlinePtx))
            raise CudaError(f"NVRTC could not compile {program.name}.", log.decode(), next(inline, program.line))
        cubin = bytearray(_call("nvrtcGetCUBINSize", handle))
        _call("nvrtcGetCUBIN", handle, cubin)
        return log + b"\0" + cubin
    finally:
        _call("nvrtcDestroyProgram", handle)


def compile_program(program: Program, capability: int) -> Binary:
    """Builds the program for a chip of `capability`, which may be newer than the program's target."""
    binary = compile_quietly(program, capability)
    _warn_of_slow_code(program, binary)
    return binary


def compile_quietly(program: Program, capability: int) -> Binary:
    check_supported(capability)
    _check_knows_instructions(program)
    source = cuda_source(program)
    options = [f"--gpu-architecture={architecture(capability)}", "--std=c++17", "-lineinfo", "--ptxas-options=-v"]
    options.append("--diag-suppress=177,186,550")  # unused variables and idle comparisons, which would bury an error
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache would leave us without ptxas's report
    path = disk.path_for(source, str(version()), *options)
    entry = disk.read(path)
    if entry is None:
        entry = _run_compiler(program, source, options)
        disk.write(path, entry)
    log, _, cubin = entry.partition(b"\0")
    return Binary(entry_name(program), source, cubin, log.decode(), program.shared_bytes, tuple(program.notes))


def _warn_of_slow_code(program: Program, binary: Binary) -> None:
    if binary.spill_bytes > HARMLESS_SPILL_BYTES:
        message = f"{program.name} spills {binary.spill_bytes} bytes of registers to memory on {program.target}."
        hint = "Smaller tiles, or more warps, need fewer registers in each thread."
        warnings.warn(describe(message, program.line, hint), PerformanceWarning, stacklevel=1)
    for note in binary._ptxas_notes:
        first_mma = (op.line for op in ops(program.body) if op.instruction.traits.unit is Unit.WGMMA)
        text = describe(f"ptxas made {program.name} slower.", next(first_mma, program.line), note)
        warnings.warn(text, PerformanceWarning, stacklevel=1)
