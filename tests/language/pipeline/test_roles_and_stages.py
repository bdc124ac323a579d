"""Streams and tasks of single groups, rings that give their memory back, dynamic tasks, and pages."""

import numpy as np
import pytest
from machines import Machine, on, random, relative_error
from pipelines import dynamic_product, paged, ping_pong, staged, two_roles

import tilewright as tw

TARGETS = "sm_75", "sm_80", "sm_90", "sm_100"


def operands(m, n, k):
    return random((m, k), np.float16), random((n, k), np.float16, 1), np.zeros((m, n), np.float32)


def check_product(a, b, c):
    assert relative_error(c, a.astype(np.float64) @ b.T) < 4e-6


@on(*TARGETS)
@pytest.mark.parametrize(("m", "k", "grid"), [(192, 136, 1), (320, 640, 2), (64, 64, 3), (128, 0, 1)])
@pytest.mark.thinned
def test_warpgroups_take_tasks_and_streams_in_turns(machine, m, k, grid):
    a, b, c = operands(m, 64, k)
    machine(ping_pong, a, b, c, m=64, n=64, k=32, grid=grid, rounds=2)
    check_product(a, b, c) if k else np.testing.assert_array_equal(c, 0)


@on("sm_90")
@pytest.mark.parametrize(("how", "k"), [({"warps": 12}, 128), ({"cluster": 2}, 256), ({}, 100)])
def test_ping_pong_with_three_groups_or_multicast_or_no_tma(machine, how, k):
    a, b, c = operands(448, 128, k)
    machine(ping_pong, a, b, c, m=64, n=64, k=32, grid=2, **how)
    check_product(a, b, c)


@on(*TARGETS)
@pytest.mark.parametrize(("scope", "warps"), [(tw.warpgroup_scope, 8), (tw.warpgroup_scope, 4), (tw.warp_scope, 8)])
def test_each_group_has_a_stream_of_its_own_length(machine, scope, warps):
    @tw.kernel(warps=warps)
    def sums(x, out):
        for i in tw.tasks(3):
            with scope() as group:
                total = tw.zeros((8, 32))
                for tile in tw.stream(lambda step: x.tile((8, 32), (group, step)), group + i, stages=2):
                    total += tw.load(tile)
                tw.store(out.tile((8, 32), (group, i)), total)

    x, out = np.rint(random((64, 320)) * 9), np.zeros((64, 96), np.float32)
    machine(sums, x, out, grid=2)
    for group in range(warps // 4 if scope is tw.warpgroup_scope else warps):
        rows = slice(8 * group, 8 * group + 8)
        expected = [x[rows].reshape(8, 10, 32)[:, : group + i].sum(1) for i in range(3)]
        np.testing.assert_array_equal(out[rows], np.hstack(expected))


@on(*TARGETS)
def test_a_role_streams_what_it_wrote_beside_another_role(machine):
    x, middle, out = random((16, 256)), np.zeros((16, 256), np.float32), np.zeros((32, 256), np.float32)
    machine(two_roles, x, middle, out)
    np.testing.assert_array_equal(out, np.vstack([x, 2 * x]))


@on(*TARGETS)
@pytest.mark.parametrize("vector", [0, 64, 4096])
@pytest.mark.exhaustive
def test_scopes_give_their_rings_back(machine, vector):
    a, b, _ = operands(128, 64, 160)
    c = np.zeros((3, 128, 64), np.float32)
    machine(staged, a, b, c, vector=vector)
    for product in c:
        check_product(a, b, product)
    assert staged.build(machine.target, a, b, c, vector=vector).shared_bytes < 68 * 1024 + 4 * vector


@on("sm_90", "sm_100")
def test_a_ring_that_threads_fill_follows_one_that_tma_does(machine):
    @tw.kernel
    def sums(aligned, unaligned, out):
        total = 0.0
        for x in (aligned, unaligned):
            with tw.shared_scope():
                for tile in tw.stream(lambda step: x.tile((16, 32), (step, 0)), x.shape[0] // 16, stages=2):
                    total += tile
        tw.store(out.tile((16, 32), (0, 0)), total)

    a, b, out = np.rint(random((128, 32)) * 9), np.rint(random((128, 33), seed=1) * 9)[:, :32], random((16, 32))
    machine(sums, a, b, out)
    np.testing.assert_array_equal(out, (a + b).reshape(8, 16, 32).sum(0))


@on("sm_80", "sm_90", "sm_100")
def test_indices_on_the_chip_outlast_the_loads_that_they_steer(machine):
    @tw.kernel
    def gathered(a, b, c, rows):
        total = tw.accumulator((128, 64))
        for part in range(rows.shape[0] // 128):
            chosen = a[tw.load(rows.tile(128, part))]
            for x, y in tw.stream(lambda s: (chosen.tile((128, 32), (0, s)), b.tile((64, 32), (0, s))), 4):
                tw.mma(total, x, y.T)
        tw.store(c.tile((128, 64), (0, 0)), total)

    (a, b, c), rows = operands(128, 64, 128), np.random.default_rng(0).integers(0, 128, 384, np.int32)
    machine(gathered, a, b, c, rows)
    check_product(a.astype(np.float64)[rows].reshape(3, 128, 128).sum(0), b, c)


def test_the_next_stage_loads_early_unless_it_overlaps_a_plain_tile():
    a, b, _ = operands(128, 64, 160)

    def syncs(vector):
        with tw.simulate("sm_90") as run:
            staged(a, b, np.zeros((3, 128, 64), np.float32), vector=vector)
        return run.instructions["bar.sync"]

    assert syncs(0) < syncs(4096)


@on(*TARGETS)
@pytest.mark.parametrize(
    "how", [{}, {"grid": 2}, pytest.param({"grid": 20}, marks=pytest.mark.exhaustive), {"cluster": 2}]
)
@pytest.mark.exhaustive
def test_dynamic_tasks_are_each_done_once(machine, how):
    if "cluster" in how and machine.target < "sm_90" and machine.target != "sm_100":
        pytest.skip("no clusters")
    a, b, c = operands(640, 192, 64)
    counts = np.zeros((5, 3), np.int32)
    machine(dynamic_product, a, b, c, counts, **how)
    check_product(a, b, c)
    np.testing.assert_array_equal(counts, 1)


@on("sm_60", "sm_90")
def test_a_block_with_a_long_task_gets_fewer(machine):
    @tw.kernel(warps=2)
    def work(owners, done):
        for i in tw.tasks(owners.shape[0], dynamic=True):
            if tw.thread_index() == 0:
                owners[i] = tw.block_index()
                while i == 0 and tw.atomic_load(done, 0) < owners.shape[0] - 2:
                    pass
                tw.atomic_add(done, 0, 1)

    owners = np.full(12, -1, np.int32)
    machine(work, owners, np.zeros(1, np.int32), grid=2)
    assert np.bincount(owners)[0] <= 2


def test_blackwell_cancels_clusters_in_place_of_a_counter():
    arguments = *operands(640, 192, 64), np.zeros((5, 3), np.int32)
    with tw.simulate("sm_100", sms=2) as run:
        dynamic_product(*arguments)
    assert sum(count for opcode, count in run.instructions.items() if "try_cancel" in opcode) == 15
    assert dynamic_product.build("sm_100", *arguments).cubin


@on(*TARGETS)
@pytest.mark.parametrize("page", [16, 4, 1])
@pytest.mark.thinned
def test_pages_fill_one_tile(machine, page):
    cache, table = random((70, page, 128), np.float16), np.random.default_rng(0).permutation(70).astype(np.int32)
    query, out = random((64, 128), np.float16), np.zeros((64, 64), np.float32)
    machine(paged, query, cache, table, out, page=page)
    check_product(query, cache[table[: 64 // page]].reshape(64, 128), out)


def test_pages_of_eight_rows_go_by_tma():
    arguments = random((64, 128), np.float16), random((8, 8, 128), np.float16), np.arange(8, dtype=np.int32)
    source = paged.build("sm_90", *arguments, np.zeros((64, 64), np.float32), page=8).source
    assert source.count("cp.async.bulk.tensor.3d") == 4 * 2


def leaves_dynamic_tasks(x):
    for i in tw.tasks(8, dynamic=True):
        if x[i] > 0:
            break


def repeats_dynamic_tasks(x):
    for _ in tw.loop(2):
        for i in tw.tasks(8, dynamic=True):
            x[i] = 0


def takes_several_turns_in_a_task(x):
    with tw.warpgroup_scope():
        for i in tw.tasks(8, among="groups"):
            for _ in range(i):
                with tw.in_turns():
                    pass


def skips_a_turn(x):
    with tw.warpgroup_scope():
        for i in tw.tasks(8, among="groups"):
            if i == 0:
                continue
            with tw.in_turns():
                pass


def leaves_after_a_turn(x):
    with tw.warpgroup_scope():
        for i in tw.tasks(8, among="groups"):
            with tw.in_turns():
                pass
            if i == 0:
                break


def gathers_by_registers_as_it_loads(x):
    tw.stream(lambda _: x[tw.zeros(8, tw.int32), :].tile((8, 8), (0, 0)), 1).take()


def takes_after_its_turn(x):
    with tw.warpgroup_scope():
        with tw.in_turns():
            tiles = tw.stream(lambda step: x.tile(8, step), 1)
        tiles.take()


def takes_after_its_scope(x):
    with tw.shared_scope():
        tiles = tw.stream(lambda step: x.tile(8, step), 2)
        tiles.take()
    tw.load(tiles.take())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (leaves_dynamic_tasks, "cannot leave dynamic tasks early"),
        (repeats_dynamic_tasks, "sure to reach them, once"),
        (takes_several_turns_in_a_task, "just once"),
        (skips_a_turn, "just once"),
        (leaves_after_a_turn, "just once"),
        (gathers_by_registers_as_it_loads, "Gather before the stream"),
        (takes_after_its_turn, "in that turn"),
        (takes_after_its_scope, "after the scope that made it has ended"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(tw.Error, match=message):
        Machine("sm_90", False)(tw.kernel(function), random((8, 8) if "gathers" in function.__name__ else 8), warps=8)
