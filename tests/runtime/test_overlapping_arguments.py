"""Tensors that share memory, with each other or within themselves, and tensors that have none."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from machines import on, random
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tilewright import ops
from tilewright.isa.resources import TensorArgument
from tilewright.runtime.overlaps import overlaps_itself, share_memory


@tw.kernel
def count_up(source, destination):
    for i in range(source.shape[0] // 32 - 1):
        for tile in tw.stream(lambda _: source.tile((32, 32), (i, 0)), 1):
            values = tw.load(tile)
            for _ in tw.loop(200):  # time for the producer to run ahead
                values = values * 1.0
            tw.store(destination.tile((32, 32), (i + 1, 0)), values + 1)
        tw.fence()
        tw.sync()


@on("sm_80", "sm_90", "sm_100")
def test_a_stream_sees_what_was_written_under_another_name(machine):
    x, y = np.zeros((2, 256, 32), np.float32)
    machine(count_up, x, y)
    assert y[::32, 0].tolist() == [0] + [1] * 7
    machine(count_up, x, x)
    assert x[::32, 0].tolist() == list(range(8))


@on("sm_80", "sm_90")
def test_an_accumulators_store_is_read_back_under_another_name(machine):
    @tw.kernel
    def there_and_back(written, read, out):
        total = tw.accumulator((64, 64))
        total += 3
        tw.store(written.tile((64, 64), (0, 0)), total)
        tw.sync()
        tw.store(out.tile((64, 64), (0, 0)), tw.load(read.tile((64, 64), (0, 0))))

    x, out = np.zeros((64, 64), np.float32), np.zeros((64, 64), np.float32)
    machine(there_and_back, x, x[:], out)
    assert (out == 3).all()


@on("sm_90")
def test_a_tile_with_copies_is_updated_in_place(machine):
    @tw.kernel
    def doubled(x, out):
        tw.store(out.tile(3, 0), tw.load(x.tile(3, 0)) * 2)

    x = np.ones(3, np.float32)
    machine(doubled, x, x)
    assert x.tolist() == [2] * 3


def test_columns_side_by_side_do_not_overlap(monkeypatch):
    monkeypatch.setattr(count_up, "_specialisations", traces := {})
    both = np.zeros((64, 64), np.float32)
    with tw.simulate():
        count_up(both[:, :32], both[:, 32:])
    assert [each.program.overlaps for each in traces.values()] == [()]


AXES = st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3)


def described(address, axes, dtype=tw.uint8):
    tensor = TensorArgument(address, tuple(n for n, _ in axes), tuple(step for _, step in axes), dtype)
    starts = [address + int(np.dot(index, tensor.strides)) * dtype.size for index in np.ndindex(tensor.shape)]
    return tensor, [start + byte for start in starts for byte in range(dtype.size)]


@given(AXES, AXES, st.integers(-20, 20))
def test_overlap_is_found_exactly(axes, other_axes, distance):
    (a, a_bytes), (b, b_bytes) = described(1000, axes, tw.float16), described(1000 + distance, other_axes)
    assert share_memory(a, b) == bool(set(a_bytes) & set(b_bytes))
    assert overlaps_itself(a) == (len(set(a_bytes)) < len(a_bytes))


def test_an_out_that_overlaps_itself_is_refused():
    a, memory = random((8, 8)), np.zeros(200, np.float32)
    with tw.simulate():
        for call in (lambda out: ops.matmul(a, a, out=out), lambda out: ops.syrk(a, out)):
            with pytest.raises(tw.Error, match="overlaps itself"):
                call(as_strided(memory, (8, 8), (16, 4)))
        interleaved = as_strided(memory, (8, 8), (4 * 8, 4 * 9))
        np.testing.assert_allclose(ops.matmul(a, a, out=interleaved), a @ a, atol=1e-5)


@tw.kernel(warps=1)
def first_of(x, out):
    out[0] = x[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("offset", [0, 64])
def test_a_tensor_whose_memory_was_freed_is_refused(device, offset):
    x, weight = torch.ones(32, device=device), torch.ones(96, device=device)[offset : offset + 32]
    with tw.target("sm_80") if device == "cuda" else tw.simulate("sm_80"):
        calls = lambda: ops.rms_norm(x, [32], weight), lambda: first_of(weight, x)
        for call in calls:
            call()
        weight.untyped_storage().resize_(0)
        for call in calls:
            with pytest.raises(tw.Error, match="no memory for its elements"):
                call()


def test_a_dtensor_is_refused_by_a_kernel_and_by_an_op_that_cannot_be_split(one_rank):
    from torch.distributed.tensor import DeviceMesh, Replicate, distribute_tensor

    x = distribute_tensor(torch.ones(32), DeviceMesh("cpu", [0]), [Replicate()])
    with tw.simulate():
        for call in (lambda: ops.quantize(x), lambda: first_of(x, torch.ones(1))):
            with pytest.raises(tw.Error, match="to_local"):
                call()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_an_op_does_not_write_to_a_jax_array(platform):
    jax = pytest.importorskip("jax")
    x = jax.device_put(np.ones((8, 8), np.float32), jax.devices(platform)[0])
    for call in (lambda: ops.matmul(x, x, out=x + 1), lambda: ops.syrk(x, x + 1)):
        with pytest.raises(tw.Error, match="JAX relies on its arrays never changing"):
            call()
