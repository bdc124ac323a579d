"""Loads a compiled kernel on a device."""

from functools import cache
from typing import Any, NamedTuple

from tilewright.cuda import driver, waits
from tilewright.cuda.driver import Device
from tilewright.errors import ResourceError, UnsupportedError
from tilewright.ir.launch_facts import LaunchFacts
from tilewright.ir.nodes import ops
from tilewright.ir.program import Program
from tilewright.targets import Feature, nearest_target


class Built(NamedTuple):
    facts: LaunchFacts
    symbol: str
    cubin: bytes


class LoadedKernel:
    """It does not keep the program, which is large."""

    def __init__(self, built: Built, device: Device) -> None:
        self.facts = facts = built.facts
        self.device = device
        if facts.shared_bytes > device.shared_bytes:
            needs = f"{facts.name} needs {facts.shared_bytes:,} bytes of shared memory"
            raise ResourceError(f"{needs}; {_named(device)} has {device.shared_bytes:,}.", line=facts.line)
        self.first_wait = waits.numbered(facts.name, facts.waits)
        with device.current():
            self.function = driver.call("cuModuleGetFunction", _module(built.cubin, device), built.symbol.encode())
            # A kernel's shared memory never changes, so no other thread's launch can lower this.
            limit = driver.library().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self.function, limit, facts.shared_bytes)
            self.resident_clusters = self._resident_clusters()
        if not self.resident_clusters:
            raise ResourceError(f"{device.name} cannot hold one cluster of {facts.name}.", line=facts.line)

    def _resident_clusters(self) -> int:
        facts = self.facts
        if facts.cluster_size == 1:
            arguments = self.function, facts.threads, facts.shared_bytes
            return self.device.sms * int(driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *arguments))
        config = driver.library().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *facts.cluster, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = facts.threads, 1, 1
        config.sharedMemBytes = facts.shared_bytes
        return int(driver.call("cuOccupancyMaxActiveClusters", self.function, config))


@cache
def _module(cubin: bytes, device: Device) -> Any:
    """Modules stay loaded: a captured graph may launch one long after its kernel object is gone."""
    return driver.call("cuModuleLoadData", cubin)


def _named(device: Device) -> str:
    return f"this GPU ({device.name}, sm_{device.capability})"


def check_has_features(program: Program, device: Device) -> None:
    features = nearest_target(device.capability).features
    if device.capability // 10 != 12:
        features &= ~Feature.MMA_F8F6F4  # other chips borrow sm_120's programs, but not its own instructions
    for op in ops(program.body):
        if op.instruction.traits.needs not in features:
            what = op.instruction.opcode or "clusters"
            message = f"The {program.target} program uses {what}, which {_named(device)} lacks."
            raise UnsupportedError(message, line=op.line)
    if program.cluster_size > 1 and Feature.CLUSTERS not in features:
        raise UnsupportedError(f"{program.name} uses clusters, which {_named(device)} lacks.", line=program.line)
