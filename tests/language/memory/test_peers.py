"""Distributed shared memory: what arrives, and the mistakes that the simulator reports."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from machines import on, poisoned, random

import tilewright as tw
from tilewright.errors import DeadlockError, RaceError, SimulationError
from tilewright.isa.barriers import SyncCluster
from tilewright.runtime import variants
from tilewright.simulator.code import Code


def neighbour():
    return (tw.cluster_rank() + 1) % tw.cluster_shape()[0]


def own(x, shape):
    return x.tile(shape, (tw.block_index(), 0, 0))


def by_loading(tile, inbox, barrier):
    tw.cluster_sync()
    tw.store(inbox, tw.load(tile.in_block((tw.cluster_rank() - 1) % tw.cluster_shape()[0])))
    tw.sync()


def by_storing(tile, inbox, barrier):
    tw.store(inbox.in_block(neighbour()), tw.load(tile))
    tw.cluster_sync()


def by_copying(tile, inbox, barrier):
    tw.copy(inbox.in_block(neighbour()), tile)
    tw.cluster_sync()


def by_elements(tile, inbox, barrier):
    for i in range(tw.thread_index(), tile.shape[0] * tile.shape[1], 64):
        inbox.in_block(neighbour())[divmod(i, tile.shape[1])] = tile.in_block(tw.cluster_rank())[
            divmod(i, tile.shape[1])
        ]
    tw.cluster_sync()


def by_sending_registers(tile, inbox, barrier):
    barrier.expect(inbox)
    tw.send(inbox.in_block(neighbour()), tw.load(tile), barrier)
    barrier.wait(0)


def by_sending_memory(tile, inbox, barrier):
    barrier.expect(inbox)
    tw.send(inbox.in_block(neighbour()), tile, barrier)
    barrier.wait(0)


def by_sending_halves(tile, inbox, barrier):
    """Their rows do not lie together, so they pass through registers."""
    half = tile.shape[0], tile.shape[1] // 2
    barrier.expect(inbox)
    for j in range(2):
        tw.send(inbox.in_block(neighbour()).tile(half, (0, j)), tile.tile(half, (0, j)), barrier)
    barrier.wait(0)


@tw.kernel(warps=2)
def pass_round(x, out, *, way, shape, by_tma=False):
    tile, inbox, barrier = tw.shared(shape, x.dtype), tw.shared(shape, x.dtype), tw.barrier()
    tw.copy(tile, own(x, shape))
    tw.sync()
    way(tile, inbox, barrier)
    if by_tma:
        tw.tma_store(own(out, shape), inbox)
        tw.tma_store_wait()
    else:
        tw.copy(own(out, shape), inbox)


WAYS = {
    by_loading: "ld.shared::cluster",
    by_storing: "st.shared::cluster",
    by_copying: "st.shared::cluster",
    by_elements: "st.shared::cluster",
    by_sending_registers: "st.async",
    by_sending_memory: "cp.async.bulk.shared::cluster.shared::cta",
    by_sending_halves: "st.async",
}


@on("sm_90")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("shape", "dtype", "blocks", "by_tma"),
    [
        ((8, 16), np.float16, 3, True),
        pytest.param((16, 64), np.float16, 4, True, marks=pytest.mark.exhaustive),
        pytest.param((3, 24), np.float32, 2, False, marks=pytest.mark.exhaustive),
        pytest.param((24, 48), np.int8, 8, False, marks=pytest.mark.exhaustive),
        pytest.param((5, 8), np.float64, 5, False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_tile_reaches_the_next_block(machine, way, shape, dtype, blocks, by_tma):
    x = (random((2 * blocks, *shape)) * 30).astype(dtype)
    out = np.zeros_like(x)
    machine(pass_round, x, out, way=way, shape=shape, by_tma=by_tma, cluster=blocks, grid=2 * blocks)
    np.testing.assert_array_equal(out, np.roll(x.reshape(2, blocks, -1), 1, 1).reshape(x.shape))


@pytest.mark.parametrize(
    ("way", "target"),
    [
        pytest.param(
            way, target, marks=[] if way is by_sending_memory and target == "sm_90" else pytest.mark.exhaustive
        )
        for way in WAYS
        for target in ("sm_90", "sm_100", "sm_120")
    ],
)
def test_each_way_compiles_to_its_instruction(way, target):
    x = np.zeros((2, 16, 64), np.float16)
    binary = pass_round.build(target, x, x, way=way, shape=(16, 64), cluster=2)
    assert WAYS[way] in binary.source
    assert (binary.spill_bytes, binary.notes) == (0, [])


@on("sm_80")
def test_a_cluster_of_one_is_its_own_peer(machine):
    x, out = random((2, 8, 8)), poisoned((2, 8, 8))
    machine(
        pass_round,
        x,
        out,
        way=lambda tile, inbox, _: (tw.copy(inbox.in_block(0), tile), tw.sync()),
        shape=(8, 8),
        grid=2,
    )
    np.testing.assert_array_equal(out, x)


@on("sm_90")
@pytest.mark.parametrize(
    ("shape", "dtype", "cluster"),
    [
        ((6, 1), ml_dtypes.bfloat16, 3),
        pytest.param((1, 1), np.float32, 8, marks=pytest.mark.exhaustive),
        pytest.param((8, 24), np.float64, (2, 3), marks=pytest.mark.exhaustive),
        pytest.param((4, 16), np.int8, 7, marks=pytest.mark.exhaustive),
        pytest.param((4, 16), np.int64, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_cluster_gather_gives_every_block_every_value_round_after_round(machine, shape, dtype, cluster):
    @tw.kernel(warps=2, cluster=cluster)
    def gathered(x, out, ranks):
        rank = tw.cluster_rank()
        for step in range(x.shape[0]):
            found = tw.cluster_gather((tw.load(x.tile(shape, (step, rank, 0, 0))), rank + step))
            for source, (tile, number) in enumerate(found):
                tw.store(out.tile(shape, (rank, step, source, 0, 0)), tile)
                tw.store(ranks.tile(shape, (rank, step, source, 0, 0)), number)

    blocks = int(np.prod(cluster))
    x = (random((5, blocks, *shape)) * 30).astype(dtype)
    out, ranks = (np.zeros((blocks, *x.shape), each) for each in (dtype, np.int32))
    machine(gathered, x, out, ranks)
    np.testing.assert_array_equal(out, [x] * blocks)
    assert (ranks == (np.arange(5)[:, None] + np.arange(blocks))[..., None, None]).all()


@on("sm_90")
def test_a_sum_over_a_cluster_works_beside_a_stream(machine):
    @tw.kernel(warps=4, cluster=4)
    def totals(x, out):
        rank = tw.cluster_rank()
        for step, tile in enumerate(tw.stream(lambda step: x.tile(256, (step, rank)), x.shape[0])):
            tw.store(out.tile(1, (step, rank)), sum(tw.cluster_gather(tw.load(tile).sum())))

    x, out = np.arange(3 * 1000, dtype=np.int32).reshape(3, 1000), np.zeros((3, 4), np.int32)
    machine(totals, x, out)
    assert (out == x.sum(1, keepdims=True)).all()


@tw.kernel(warps=1, cluster=3)
def pooled(x, out, *, reduce):
    total, visits = tw.shared(64, x.dtype), tw.shared(1, tw.int32)
    tw.store(total, 0)
    tw.store(visits, 0)
    tw.cluster_sync()
    tw.store(total.in_block(0), tw.load(x.tile(64, (tw.cluster_rank(), 0))), reduce=reduce)
    tw.atomic_add(visits.in_block(0), 0, 1)
    tw.cluster_sync()
    if tw.cluster_rank() == 0:
        tw.store(out.tile(64, 0), tw.load(total) + visits[0].astype(x.dtype))


@on("sm_90")
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("reduce", ["add", "max"])
def test_atomics_reach_a_peer(machine, reduce, dtype):
    x, out = abs(random((3, 64)) * 9).round().astype(dtype), poisoned(64, dtype)
    machine(pooled, x, out, reduce=reduce)
    np.testing.assert_array_equal(out, (x.sum(0) if reduce == "add" else x.max(0)) + 96)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
@pytest.mark.parametrize("reduce", ["add", "max"])
def test_atomics_on_a_peer_compile(reduce, dtype):
    binary = pooled.build("sm_90", np.zeros((3, 64), dtype), np.zeros(64, dtype), reduce=reduce)
    assert "atom.shared::cluster.add" in binary.source
    assert binary.notes == []


def reads_too_soon(tile, inbox, barrier):
    tw.store(inbox.in_block(neighbour()), tw.load(tile))
    tw.sync()


def overwrites_what_a_peer_reads(tile, inbox, barrier):
    tw.cluster_sync()
    tw.store(inbox, tw.load(tile.in_block(neighbour())) + tw.load(tile))
    tw.sync()
    tw.store(tile, 0)


def both_write(tile, inbox, barrier):
    tw.store(inbox.in_block(0), tw.load(tile))
    tw.cluster_sync()


def does_not_wait(tile, inbox, barrier):
    barrier.expect(inbox)
    tw.send(inbox.in_block(neighbour()), tw.load(tile), barrier)
    tw.cluster_sync()


def sends_again_unasked(tile, inbox, barrier):
    by_sending_registers(tile, inbox, barrier)
    tw.send(inbox.in_block(neighbour()), tw.load(tile) + 1, tw.barrier())


def reuses_the_source(tile, inbox, barrier):
    by_sending_memory(tile, inbox, barrier)
    tw.store(tile, 0)


def sends_to_itself(tile, inbox, barrier):
    barrier.expect(inbox)
    tw.send(inbox.in_block(tw.cluster_rank()), tile, barrier)
    barrier.wait(0)


def visits_a_block_that_has_exited(tile, inbox, barrier):
    tw.copy(inbox, tile)
    if tw.cluster_rank() == 0:
        tw.cluster_sync()
        tw.store(inbox, tw.load(tile.in_block(1)))
    tw.sync()


def gathers_in_one_block(tile, inbox, barrier):
    tw.copy(inbox, tile)
    if tw.cluster_rank() == 0:
        tw.cluster_gather(1.0)


def run(way):
    with tw.simulate("sm_90"):
        pass_round(random((2, 8, 32)), poisoned((2, 8, 32)), way=way, shape=(8, 32), cluster=2, grid=2)


@pytest.mark.parametrize(
    ("way", "error", "text"),
    [
        (reads_too_soon, SimulationError, "`inbox`.*sync"),
        (overwrites_what_a_peer_reads, RaceError, "Race on shared tile `tile`.*cluster_sync"),
        (both_write, RaceError, "Race on shared tile `inbox`.*also writes.*cluster_sync"),
        (does_not_wait, RaceError, "a send to block . writes.*receiver waits"),
        (sends_again_unasked, RaceError, "a send to block.*receiver waits"),
        (reuses_the_source, RaceError, "Race on shared tile `tile`.*a send to block.*receiver waits"),
        (sends_to_itself, SimulationError, "cannot send a shared tile to itself"),
        (visits_a_block_that_has_exited, SimulationError, "block 1.* exit|Block 1 can exit"),
        (gathers_in_one_block, DeadlockError, "bytes to come"),
    ],
)
def test_mistakes_are_reported(way, error, text):
    with pytest.raises(error, match=f"(?s)test_peers.py:.*({text})"):
        run(way)


@pytest.mark.parametrize(("which", "text"), [(0, "before it has started"), (-1, "exit")])
def test_the_syncs_at_a_kernels_start_and_end_are_what_keeps_a_peer_there(monkeypatch, which, text):
    launch = variants.simulate_launch

    def without_sync(run, code, *others):
        steps = code.steps
        at = [i for i, step in enumerate(steps) if step.kind == "execute" and isinstance(step.instruction, SyncCluster)]
        skip = replace(steps[at[which]], kind="jump", target=at[which] + 2)
        launch(run, Code(code.program, [skip if i == at[which] else step for i, step in enumerate(steps)]), *others)

    monkeypatch.setattr(variants, "simulate_launch", without_sync)
    with pytest.raises(SimulationError, match=text), tw.simulate("sm_90"):
        tw.kernel(lambda: tw.store(tw.shared(128, tw.int32).in_block(neighbour()), 1))(cluster=2)


def in_a_warp(tile, inbox, barrier):
    with tw.warp_scope():
        tw.cluster_gather(1)


@pytest.mark.parametrize(
    ("way", "text"),
    [
        (lambda tile, inbox, barrier: tile.in_block(2), "out of bounds for the blocks of the cluster"),
        (lambda tile, inbox, barrier: tile.in_block(tw.cluster_rank() + 1), "Index 2 is out of bounds"),
        (lambda tile, inbox, barrier: tw.send(inbox, tile, barrier), r"send writes to `tile.in_block\(block\)`"),
        (lambda tile, inbox, barrier: tw.send(inbox.in_block(0), tile.T, barrier), "shapes and types must match"),
        (lambda tile, inbox, barrier: tw.send(inbox.in_block(0), tile, None), "one tw.barrier"),
        (lambda tile, inbox, barrier: tw.print(tile.in_block(0)), "block's own shared memory"),
        (
            lambda *given: tw.send(tw.shared(6, tw.int8).in_block(0), tw.zeros(6, tw.int8), given[2]),
            "do not start and end at multiples of 4 bytes",
        ),
        (lambda *_: tw.cluster_gather(()), "at least one value"),
        (in_a_warp, "needs the whole block"),
    ],
)
def test_misuse_is_refused(way, text):
    with pytest.raises(tw.Error, match=text):
        run(way)


@pytest.mark.parametrize("fill", [tw.copy_async, lambda to, tile: tw.tma_load(to, tile, tw.barrier())])
def test_asynchronous_loads_refuse_a_peers_tile(fill):
    refused = tw.kernel(lambda x: fill(tw.shared((8, 32), x.dtype).in_block(1), x.tile((8, 32), (0, 0))))
    with pytest.raises(tw.Error, match="block's own shared memory"), tw.simulate("sm_90"):
        refused(random((8, 32)), cluster=2)


@on("sm_100")
def test_a_peers_tile_beside_tensor_memory(machine):
    @tw.kernel(cluster=2)
    def both(x, out):
        rank, arrived = tw.cluster_rank(), tw.barrier(4)
        for tile in tw.stream(lambda _: x.tile((64, 64), (rank, 0, 0)), 1):
            total = tw.dot(tile, tile.T)
            arrived.arrive(block=1 - rank)
            arrived.wait(0)
            tw.store(out.tile((64, 64), (rank, 0, 0)), total + tile.in_block(1 - rank))

    x, out = random((2, 64, 64)).round(), poisoned((2, 64, 64))
    machine(both, x.astype(np.float16), out)
    np.testing.assert_array_equal(out, x @ x.swapaxes(1, 2) + x[::-1])
