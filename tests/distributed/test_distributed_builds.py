"""The distributed kernels compile without spills, at the sizes of real models."""

import numpy as np
import pytest
from building import BUILDABLE, compiled, launched

import tilewright as tw
from tilewright import distributed
from tilewright.cuda import nvrtc
from tilewright.distributed.sequence_parallel import ring_backward, ring_forward
from tilewright.kernels.attention.configs import relays_weights


def large(*shape, dtype=np.float16):
    """Never touched, so it takes no memory."""
    return np.empty(shape, dtype)


def ring(size):
    q, settings = large(1, 8, 4096, size), (True, None, False, True, False)
    out, statistics = ring_forward(q, q, q, settings, None)
    ring_backward(q, q, q, out, statistics, out, settings, None)


CALLS = {
    "all_reduce": lambda: distributed.all_reduce(large(2048, 4096)),
    "all_reduce of odd float32": lambda: distributed.all_reduce(large(100_001, dtype=np.float32)[1:]),
    "small all_reduce": lambda: distributed.all_reduce(large(4096)),
    "all_gather of odd bytes": lambda: distributed.all_gather(large(100, 1001, dtype=np.int8), 1),
    "reduce_scatter of odd halves": lambda: distributed.reduce_scatter(large(800, 1001)),
    "all_to_all": lambda: distributed.all_to_all(large(2, 32, 512, 128), 1, 2),
    "reduce_scatter": lambda: distributed.reduce_scatter(large(2048, 4096, dtype=np.float64)),
    "all_gather_matmul": lambda: distributed.all_gather_matmul(large(1024, 4096), large(3584, 4096).T),
    "matmul_reduce_scatter": lambda: distributed.matmul_reduce_scatter(large(4096, 1792), large(4096, 1792).T),
    "matmul_all_reduce": lambda: distributed.matmul_all_reduce(large(4096, 1792), large(1792, 4096)),
    "decoding": lambda: distributed.matmul_all_reduce(large(8, 1792), large(4096, 1792).T),
    "ring 64": lambda: ring(64),
    "ring 128": lambda: ring(128),
}
QUICK = "sm_90", "matmul_all_reduce", 8, True


def relays_by_design(target, name):
    """With little shared memory a tile has few keys, so warps divide its queries too, and exchange their weights."""
    return relays_weights(target, tw.float16) or (name == "ring 128" and target.shared_bytes < 128 * 1024)


def cases():
    for name in CALLS:
        yield from ((target, name, 8, True) for target in BUILDABLE)
        yield from (("sm_90", name, devices, False) for devices in (2, 8))


@pytest.mark.parametrize(
    ("target", "name", "devices", "multicast"),
    [pytest.param(*case, marks=[] if case == QUICK else pytest.mark.exhaustive) for case in cases()],
)
def test_no_spills_and_no_needless_notes(target, name, devices, multicast):
    with launched() as programs, tw.simulate(target, devices=devices, multicast=multicast, sms=132, check=False) as run:
        run.on_each_device(lambda rank: rank or CALLS[name]())
    binaries = compiled(programs)
    assert len(binaries) >= 2
    may_relay = "ring" in name and relays_by_design(programs[0].target, name)
    assert all(may_relay and "passes through shared memory" in note for binary in binaries for note in binary.notes)
    assert max(binary.spill_bytes for binary in binaries) <= nvrtc.HARMLESS_SPILL_BYTES * (
        "ring" in name or "odd" in name
    )
