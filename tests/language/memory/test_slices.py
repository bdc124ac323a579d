from contextlib import nullcontext

import numpy as np
import pytest
from machines import on, poisoned, random

import tilewright as tw

BOUNDS = [(0, 100), (5, 37), (70, 71), (40, 40), (60, 20), (-30, -3), (-500, 500), (99, 2**40)]


@tw.kernel
def stream_slice(x, out, start, stop):
    for i, tile in enumerate(tw.stream(lambda step: x[1, start:stop].tile((32, 64), (step - 1, 0)), 6)):
        tw.copy(out.tile((32, 64), (i, 0)), tile)


@on("sm_75", "sm_80", "sm_90")
def test_a_slice_loads_zeros_past_its_ends(machine):
    x = random((2, 100, 64), np.float16)
    for start, stop in BOUNDS:
        out, expected = poisoned((192, 64), np.float16), np.zeros((192, 64), np.float16)
        machine(stream_slice, x, out, np.int64(start), np.int64(stop))
        expected[32 : 32 + len(x[1, start:stop])] = x[1, start:stop]
        np.testing.assert_array_equal(out, expected)


@tw.kernel
def fill_slice(out, start, stop):
    for i in tw.loop(2):
        tw.store(out[10:][start:stop].tile((64, 64), (i, 0)), (tw.accumulator((64, 64)) + 1).astype(out.dtype))


@on("sm_80", "sm_90")
def test_a_slice_of_a_slice_stores_nothing_past_its_ends(machine):
    for start, stop in BOUNDS:
        out, expected = np.zeros((2, 100, 64), np.float16)
        machine(fill_slice, out, np.int64(start), np.int64(stop))
        expected[10:][start:stop] = 1
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("writes_there", "by_tma"), [(False, 6), (True, 2)])
def test_tma_reads_past_a_slices_ends_unless_the_kernel_writes_to_that_tensor(writes_there, by_tma):
    x = random((4, 100, 64), np.float16)
    with tw.simulate("sm_90") as run:
        stream_slice(x, x.reshape(-1, 64)[208:] if writes_there else poisoned((192, 64), np.float16), 5, 75)
    assert sum(count for opcode, count in run.instructions.items() if "bulk.tensor" in opcode) == by_tma


@on("sm_90", "sm_100")
@pytest.mark.parametrize(("shape", "dtype"), [((320, 16), np.float16), ((24, 96), np.float16), ((40, 64), np.float32)])
@pytest.mark.parametrize("by_groups", [False, True])
@pytest.mark.thinned
def test_rows_past_both_ends_are_zeroed_in_every_box(machine, shape, dtype, by_groups):
    @tw.kernel(warps=8)
    def both_ways(x, bounds, out, transposed):
        with tw.warpgroup_scope() if by_groups else nullcontext():
            for i in tw.tasks(out.shape[0], among="groups" if by_groups else "blocks"):
                tile = x[bounds[i, 0] : bounds[i, 1]].tile(shape, at=(-3, 0))
                for rows, columns in tw.stream(lambda _: (tile, tile.T), 1, stages=1):
                    tw.copy(out.tile(shape, (i, 0, 0)), rows)
                    tw.copy(transposed.tile(shape[::-1], (i, 0, 0)), columns)

    x, bounds = random((400, shape[1]), dtype), np.int32([[9, 10], [1, 21], [7, 7], [50, 390], [390, 400]] * 3)
    out, transposed = poisoned((15, *shape), dtype), poisoned((15, *shape[::-1]), dtype)
    machine(both_ways, x, bounds, out, transposed)
    expected = [np.pad(x[start:stop], ((3, shape[0]), (0, 0)))[: shape[0]] for start, stop in bounds]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(transposed.swapaxes(1, 2), expected)


@on("sm_80", "sm_90")
def test_slices_along_both_axes(machine):
    @tw.kernel
    def corner(x, out):
        for tile in tw.stream(lambda _: x[3:-2, 5:20].T.tile((32, 32), (0, 0)), 1):
            tw.copy(out.tile((32, 32), (0, 0)), tile)

    x, out = random((24, 64)), poisoned((32, 32))
    machine(corner, x, out)
    np.testing.assert_array_equal(out, np.pad(x[3:-2, 5:20].T, ((0, 17), (0, 13))))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x[::2], "cannot have a step"),
        (lambda x: x[:1.5], "must be an integer"),
        (lambda x: x[:, :, 1:], "has 2 axes"),
        (lambda x: x[1:][3, 0], "Index 3 is out of bounds"),
        (lambda x: tw.stream(lambda _: x[tw.thread_index() :].tile((8, 8), (0, 0)), 1).take(), "same in all threads"),
        (lambda x: x.aligned_part(), "takes a vector whose stride is 1"),
        (lambda x: x[:, 0].aligned_part(), "takes a vector whose stride is 1"),
        (lambda x: x[0].aligned_part(8), "a power of two, 16 or more"),
        (lambda x: x[0].aligned_part(48), "a power of two, 16 or more"),
    ],
)
def test_bad_slices(body, message):
    @tw.kernel
    def kernel(x):
        body(x)

    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        kernel(np.zeros((4, 8), np.float32))


@tw.kernel
def double_aligned_parts(x, out, places, stop):
    row = tw.block_index(0)
    start, part = x[row, 1:stop].aligned_part()
    _, same_part = out[row, 1:stop].aligned_part()
    for i, tile in enumerate(tw.stream(lambda step: part.tile(128, step), 3)):
        tw.store(same_part.tile(128, i), tw.load(tile) * 2)
    if tw.thread_index() == 0:
        places[row, 0], places[row, 1] = start, part.shape[0]


@on("sm_75", "sm_90")
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 301), (np.float32, 304)])
@pytest.mark.thinned
def test_the_aligned_part_of_a_vector(machine, dtype, width):
    x, size = random((4, width), dtype), np.dtype(dtype).itemsize
    for stop in (width, 20, 3, 0):
        out, places = np.zeros_like(x), np.zeros((4, 2), np.int32)
        machine(double_aligned_parts, x, out, places, stop, grid=4)
        for row, (start, length) in enumerate(places):
            ends = [i for i in range(1, stop + 1) if (row * width + i) * size % 16 == 0] or [max(stop, 1)]
            assert (1 + start, 1 + start + length) == (ends[0], ends[-1])
            inside = (np.arange(width) >= ends[0]) & (np.arange(width) < ends[-1])
            np.testing.assert_array_equal(out[row], np.where(inside, 2 * x[row], 0))
