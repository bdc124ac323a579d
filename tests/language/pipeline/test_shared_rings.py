"""Several streams that use one ring in turn."""

import numpy as np
import pytest
from machines import on, random, relative_error

import tilewright as tw

TARGETS = "sm_75", "sm_80", "sm_90", "sm_100"


def column_sums(x, shape, ring, **how):
    total = tw.zeros(shape)
    for tile in tw.stream(lambda step: x.tile(shape, (step, 0)), x.grid(*shape)[0], ring=ring, **how):
        total += tile.astype(tw.float32)
    return total.sum(0)


@on(*TARGETS)
@pytest.mark.parametrize(("stages", "in_flight"), [(1, 2), (3, None), (4, 2)])
def test_streams_of_any_tiles_and_lengths_take_turns(machine, stages, in_flight):
    @tw.kernel
    def three_streams(wide, narrow, unaligned, out):
        ring = tw.shared_ring(stages, 2048, in_flight=in_flight)
        for turn in range(out.shape[0]):
            tw.store(out.tile(64, (turn, 0, 0)), column_sums(wide, (16, 64), ring))
            if turn != 1:
                tw.store(out.tile(16, (turn, 1, 0)), column_sums(narrow, (8, 16), ring))
            tw.store(out.tile(32, (turn, 2, 0)), column_sums(unaligned[: 20 * turn], (16, 32), ring))

    wide, narrow = np.rint(random((64, 64), np.float16) * 9), np.rint(random((16, 16)) * 9)
    unaligned, out = np.rint(random((40, 31)) * 9), np.zeros((3, 3, 64), np.float32)
    machine(three_streams, wide, narrow, unaligned, out)
    assert (out[:, 0] == wide.sum(0)).all()
    assert (out[::2, 1, :16] == narrow.sum(0)).all()
    assert (out[:, 2, :31] == [unaligned[: 20 * turn].sum(0) for turn in range(3)]).all()


@on(*TARGETS)
def test_products_and_plain_reads_share_a_ring_that_shares_its_memory(machine):
    @tw.kernel
    def product_then_sums(a, b, c, sums):
        for _ in range(2):
            with tw.shared_scope():
                ring, total = tw.shared_ring(3, 8192), tw.accumulator((64, 64))
                for x, y in tw.stream(lambda s: (a.tile((64, 32), (0, s)), b.tile((32, 64), (s, 0))), 4, ring=ring):
                    tw.mma(total, x, y)
                tw.store(c.tile((64, 64), (0, 0)), total)
                tw.store(sums.tile(64, 0), column_sums(b, (64, 64), ring))

    a, b = random((64, 128), np.float16), random((128, 64), np.float16, 1)
    c, sums = np.zeros((64, 64), np.float32), np.zeros(64, np.float32)
    machine(product_then_sums, a, b, c, sums)
    assert relative_error(c, a.astype(np.float64) @ b) < 1e-5
    assert relative_error(sums, b.sum(0, np.float64)) < 1e-5


@on("sm_80", "sm_90")
def test_each_warp_has_a_ring_of_its_own(machine):
    @tw.kernel
    def by_warps(x, out):
        with tw.warp_scope() as warp:
            ring = tw.shared_ring(2, 1024)
            for i, rows in enumerate((4, 8)):
                tw.store(out.tile(32, (i, warp, 0)), column_sums(x[warp], (rows, 32), ring))

    x, out = np.rint(random((4, 24, 32)) * 9), np.zeros((2, 4, 32), np.float32)
    machine(by_warps, x, out)
    assert (out == x.sum(1)).all()


@tw.kernel
def write_then_stream(x, out, *, row, early):
    ring = tw.shared_ring(2, 1024)
    tw.store(x.tile((8, 32), (row, 0)), 5.0)
    tw.sync()
    stream = tw.stream(lambda _: x.tile((8, 32), (0, 0)), 1, ring=ring, early=early)
    tw.copy(out.tile((8, 32), (0, 0)), stream.take())
    stream.release()


def test_a_stream_sees_its_blocks_writes_unless_it_is_early():
    out = np.zeros((8, 32), np.float32)
    with tw.simulate("sm_90"):
        write_then_stream(np.ones((16, 32), np.float32), out, row=0, early=False)
        assert (out == 5).all()
        write_then_stream(np.ones((16, 32), np.float32), out, row=1, early=True)
        assert (out == 1).all()
        with pytest.raises(tw.RaceError):
            write_then_stream(np.ones((16, 32), np.float32), out, row=0, early=True)


def test_the_next_streams_loads_do_not_wait_for_the_consumers():
    @tw.kernel
    def loads_before_its_consumers_go_on(x, out):
        ring, has_loaded = tw.shared_ring(4, 1024), tw.counter()

        def load(step):
            if step == 2:
                has_loaded.signal()
            return x.tile((8, 32), (step, 0))

        has_loaded.wait()
        total = column_sums(x[0:8], (8, 32), ring)
        for tile in tw.stream(load, 3, ring=ring):
            total += tile.sum(0)
        tw.store(out.tile(32, 0), total)

    out = np.zeros(32, np.float32)
    with tw.simulate("sm_90"):
        loads_before_its_consumers_go_on(np.ones((24, 32), np.float32), out)
    assert (out == 32).all()


@pytest.mark.parametrize(("in_flight", "waits"), [(None, 0), (4, 0), (2, 6)])
def test_with_a_limit_in_flight_the_producer_waits_for_its_own_loads(in_flight, waits):
    @tw.kernel
    def sums(x, out):
        tw.store(out.tile(32, 0), column_sums(x, (8, 32), tw.shared_ring(4, 1024, in_flight=in_flight)))

    with tw.simulate("sm_90"), tw.profile() as run:
        sums(np.ones((48, 32), np.float32), np.zeros(32, np.float32))
    assert [event.name for event in run.kernels[0].roles[-1].events].count("loads") == waits


def new(x, ring, **how):
    return tw.stream(lambda _: x.tile((8, 32), (0, 0)), 4, ring=ring, **how)


def uses_an_old_stream(x, ring):
    first = new(x, ring)
    new(x, ring)
    first.take()


def still_holds_a_stage(x, ring):
    new(x, ring).take()
    new(x, ring)


def goes_back_to_a_stream_in_a_loop(x, ring):
    first = new(x, ring)
    for _ in range(x.shape[0]):
        first.take()
        first.release()
        new(x, ring)


def in_a_smaller_scope(x, ring):
    with tw.warp_scope():
        new(x, ring)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (uses_an_old_stream, "has taken over this ring"),
        (still_holds_a_stage, "is still using this ring"),
        (goes_back_to_a_stream_in_a_loop, "is still using this ring"),
        (in_a_smaller_scope, "in the scope of its shared ring"),
        (lambda x, ring: new(x, ring, stages=2), "stages= or ring="),
        (lambda x, _: tw.shared_ring(2, 1024, in_flight=0), "in_flight"),
        (lambda x, _: new(x, 4), "takes a tw.shared_ring"),
        (lambda x, _: new(x, tw.shared_ring(2, 512)).take(), "takes 1,024 bytes, and a stage of its ring has 512"),
    ],
)
def test_misuse_is_refused(target, misuse, message):
    @tw.kernel
    def kernel(x):
        misuse(x, tw.shared_ring(2, 1024))

    with tw.simulate(target), pytest.raises(tw.Error, match=message):
        kernel(np.zeros((8, 32), np.float32))
