import re

import numpy as np
import pytest
from machines import on, poisoned, random, relative_error

import tilewright as tw
from tilewright.kernels.gemm.kernel import gemm

LOWERINGS = ["sm_75", "sm_80", "sm_90"]


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape) + shape[0]).integers(-4, 5, shape).astype(dtype)


@tw.kernel
def sum_steps(x, out, steps, *, stages):
    for task in tw.tasks(x.shape[0]):
        total = 0.0
        for tile in tw.stream(lambda step: x.tile((8, 32), (task, step, 0)), steps, stages=stages):
            total = 2 * total + tw.load(tile)
        tw.store(out.tile((8, 32), (task, 0, 0)), total)


@on(*LOWERINGS)
@pytest.mark.parametrize("stages", [None, 1, 2, 3, 4])
@pytest.mark.thinned
def test_any_trip_count_and_positions_last_across_tasks(machine, stages):
    x = integers(9, 40, 32)
    for steps in (-1, 0, 1, 2, 5):
        out = poisoned((9, 8, 32))
        machine(sum_steps, x, out, steps, stages=stages, grid=2)
        expected = sum(x[:, 8 * step : 8 * step + 8] * 2 ** (steps - 1 - step) for step in range(steps))
        np.testing.assert_array_equal(out, expected + np.zeros_like(out))


@on("sm_80", "sm_90")
@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("depth", [0, 32, 64, 160])
@pytest.mark.thinned
def test_mmas_in_flight_with_any_number_of_stages(machine, stages, depth):
    a, b = integers(192, 160, dtype=np.float16), integers(160, 128, dtype=np.float16)
    c = poisoned((192, 128))
    machine(gemm, a[:, :depth], b[:depth], c, m=64, n=64, k=32, stages=stages, warps=4, grid=2)
    np.testing.assert_array_equal(c, a[:, :depth].astype(np.float32) @ b[:depth].astype(np.float32))


@tw.kernel(warps=1)
def count_visits(visits, *, band):
    for place in tw.tasks(visits.shape, band=band):
        if tw.thread_index() == 0:
            tw.atomic_add(visits, place, 1)


@on("sm_90")
@pytest.mark.parametrize("shape", [(4, 9), (19, 3), (2, 3, 5, 3), (7,), (0, 3)])
@pytest.mark.parametrize("cluster", [1, 2, (2, 2), (1, 4)])
def test_each_task_runs_once(machine, shape, cluster):
    cluster = cluster if len(shape) > 1 else 2
    visits = np.zeros(shape, np.int32)
    machine(count_visits, visits, band=8, cluster=cluster)
    assert (visits == 1).all()


@on("sm_90")
@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (2, 2), (4, 1)])
@pytest.mark.thinned
def test_clusters_with_spare_blocks(machine, cluster):
    a, b, c = integers(3 * 64, 200, dtype=np.float16), integers(200, 3 * 64, dtype=np.float16), poisoned((192, 192))
    machine(gemm, a, b, c, m=64, n=64, k=64, stages=2, warps=4, cluster=cluster)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@tw.kernel(cluster=2)
def shared_rows(x, out, *, steps_differ):
    for task in tw.tasks(out.shape[0]):
        total = 0.0
        for tile in tw.stream(lambda step: x.tile((16, 32), (step, 0)), 1 + task if steps_differ else 4, stages=2):
            total += tw.load(tile)
        tw.store(out.tile((16, 32), (task, 0, 0)), total)


@pytest.mark.parametrize("steps_differ", [False, True])
def test_multicast_needs_equal_trip_counts(steps_differ):
    x, out = integers(64, 32), poisoned((4, 16, 32))
    with tw.simulate("sm_90") as run:
        shared_rows(x, out, steps_differ=steps_differ)
    sums = x.reshape(4, 16, 32).cumsum(0)
    np.testing.assert_array_equal(out, sums if steps_differ else [sums[-1]] * 4)
    assert any("multicast" in opcode for opcode in run.instructions) != steps_differ


@on(*LOWERINGS)
def test_break_on_loaded_data_drains_the_stream(machine):
    @tw.kernel
    def first_negative(x, out):
        for task in tw.tasks(x.shape[0]):
            count = 0
            for vector in tw.stream(lambda step: x.tile(32, (task, step)), 6, stages=3):
                if vector[0] < 0:
                    break
                count += 1
            else:
                count = 100
            out[task] = count

    x, out = np.ones((7, 6 * 32), np.float16), np.zeros(7, np.int32)
    x[np.arange(6), np.arange(6) * 32] = -1
    machine(first_negative, x, out, grid=2)
    assert out.tolist() == [0, 1, 2, 3, 4, 5, 100]


@on(*LOWERINGS)
def test_return_from_inside_a_stream(machine):
    def partial_product(a, limit):
        total, step = tw.accumulator((64, 64)), 0
        for tile in tw.stream(lambda step: a.tile((64, 32), (0, step)), 6, stages=2):
            if step == limit:
                return total + 0
            tw.mma(total, tile, tile.T)
            step = step + 1
        return total - 1

    @tw.kernel
    def prefixes(a, out):
        for task in tw.tasks(out.shape[0]):
            if task == 7:
                return
            tw.store(out.tile((64, 64), (task, 0, 0)), partial_product(a, task))

    a, out = integers(64, 192, dtype=np.float16), poisoned((9, 64, 64))
    machine(prefixes, a, out, grid=1)
    parts = [a[:, : 32 * steps].astype(np.float32) for steps in range(7)]
    np.testing.assert_array_equal(out[:7], [part @ part.T - (part.shape[1] == 192) for part in parts])
    assert np.isnan(out[7:]).all()


@on(*LOWERINGS)
def test_an_atomic_ticket_is_drawn_once_and_reaches_the_producer(machine):
    @tw.kernel
    def by_ticket(x, counter, lengths, out):
        while True:
            ticket = tw.broadcast(tw.atomic_add(counter, 0, 1) if tw.thread_index() == 0 else 0)
            if ticket >= x.shape[0]:
                break
            total = 0.0
            for tile in tw.stream(lambda step: x.tile(128, (ticket, step)), lengths[ticket], stages=2):
                total += tw.load(tile)
            tw.store(out.tile(128, (ticket, 0)), total)

    x, counter, out = integers(7, 512), np.zeros(1, np.int32), poisoned((7, 128))
    lengths = np.array([4, 0, 1, 3, 2, 4, 1], np.int32)
    machine(by_ticket, x, counter, lengths, out, grid=3)
    assert counter[0] == 7 + 3
    np.testing.assert_array_equal(out, [row.reshape(4, 128)[:n].sum(0) for row, n in zip(x, lengths, strict=True)])


@on(*LOWERINGS)
@pytest.mark.parametrize("stages", [2, 3])
def test_holding_two_stages(machine, stages):
    @tw.kernel
    def differences(x, out, *, stages):
        rows = tw.stream(lambda step: x.tile(128, (step, 0)), x.shape[0], stages=stages)
        previous = rows.take()
        for i in range(out.shape[0]):
            row = rows.take()
            tw.store(out.tile(128, (i, 0)), tw.load(row) - tw.load(previous))
            rows.release()
            previous = row

    x, out = integers(9, 128), poisoned((8, 128))
    machine(differences, x, out, stages=stages)
    np.testing.assert_array_equal(out, np.diff(x, axis=0))


@tw.kernel(warps=8)
def attention(q, k, v, out, *, m=128, n=64, d=64):
    """Two streams a step apart, with the softmax under the second product, as FlashAttention-3 has them."""
    for i in tw.tasks(q.grid(m, d)[0]):
        queries, steps = tw.shared((m, d), q.dtype), k.shape[0] // n
        tw.sync()
        tw.copy(queries, q.tile((m, d), (i, 0)))
        tw.sync()
        keys = tw.stream(lambda step: k.tile((n, d), (step, 0)), steps, stages=2)
        values = tw.stream(lambda step: v.tile((n, d), (step, 0)), steps, stages=2)
        scores, total = tw.accumulator((m, n)), tw.accumulator((m, d))
        tw.mma(scores, queries, keys.take().T)
        keys.release()
        top = scores.max(1, keepdims=True)
        weights = tw.exp(scores - top)
        norm, weights = weights.sum(1, keepdims=True), weights.astype(q.dtype)
        for _ in range(steps - 1):
            tw.mma(scores, queries, keys.take().T, overwrite=True)
            tw.mma(total, weights, values.take())
            new_top = tw.maximum(top, scores.max(1, keepdims=True))
            fresh, scale = tw.exp(scores - new_top), tw.exp(top - new_top)
            keys.release()
            total *= scale
            values.release()
            top, norm, weights = new_top, norm * scale + fresh.sum(1, keepdims=True), fresh.astype(q.dtype)
        tw.mma(total, weights, values.take())
        values.release()
        tw.store(out.tile((m, d), (i, 0)), total / norm)


@on("sm_70", *LOWERINGS)
def test_two_streams_feed_chained_products(machine):
    q, k, v = (random((length, 64), np.float16, seed) / 2 for seed, length in enumerate((200, 256, 256)))
    out = poisoned((200, 64))
    machine(attention, q, k, v, out, grid=1)
    weights = np.exp(q.astype(np.float64) @ k.T)
    assert relative_error(out, weights / weights.sum(1, keepdims=True) @ v) < 1e-3


def test_chained_products_stay_asynchronous():
    q = np.zeros((128, 64), np.float16)
    binary = attention.build("sm_90", q, q, q, q.astype(np.float32))
    assert not binary.notes
    assert "wgmma.wait_group.sync.aligned 1" in binary.source


@tw.kernel
def doubled_products(a, b, out):
    total = tw.accumulator((64, 256))
    for x, y in tw.stream(lambda step: (a.tile((64, 64), (0, step)), b.tile((64, 256), (step, 0))), a.shape[1] // 64):
        doubled = tw.load(x, like=tw.accumulator(x.shape)) * 2
        tw.mma(total, doubled, y)
    tw.store(out.tile(total.shape, (0, 0)), total)


@on("sm_90")
def test_a_register_operand_is_not_remade_while_an_mma_reads_it(machine):
    a, b, out = integers(64, 1024, dtype=np.float16), integers(1024, 256, dtype=np.float16), poisoned((64, 256))
    machine(doubled_products, a, b, out)
    np.testing.assert_array_equal(out, 2 * a.astype(np.float32) @ b.astype(np.float32))
    steps = re.findall(
        r"wgmma\.(?:wait_group|commit_group)|ldmatrix", doubled_products.build("sm_90", a, b, out).source
    )
    assert steps == ["ldmatrix", "wgmma.commit_group", "wgmma.wait_group"]


@on("sm_90")
def test_one_stream_mixes_tma_with_plain_loads(machine):
    a, b = integers(64, 200, dtype=np.float16), integers(200, 67, dtype=np.float16)
    c = poisoned((64, 67))
    machine(gemm, a, b, c, m=64, n=64, warps=4, cluster=(1, 2))
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@on(*LOWERINGS)
@pytest.mark.parametrize("columns", [64, 67])
def test_streaming_what_the_kernel_has_just_written(machine, columns):
    @tw.kernel
    def fourth_power(a, between, out):
        for source, result in ((a, between), (between, out)):
            total = tw.accumulator((64, 64))
            for tile in tw.stream(lambda step: source.tile((64, 32), (0, step)), 2):
                tw.mma(total, tile, tile.T)
            tw.store(result.tile((64, 64), (0, 0)), total.astype(result.dtype))
            tw.sync()

    a, between, out = integers(64, 64, dtype=np.float16), poisoned((64, columns), np.float16), poisoned((64, 64))
    machine(fourth_power, a, between, out)
    np.testing.assert_array_equal(out, np.linalg.matrix_power(a.astype(np.float64) @ a.T, 2))


@on(*LOWERINGS)
def test_load_function_reads_a_table_in_shared_memory(machine):
    @tw.kernel
    def paged(x, table, out):
        pages = tw.shared(4, table.dtype)
        for task in tw.tasks(table.shape[0]):
            tw.sync()
            tw.copy(pages, table.tile(4, (task, 0)))
            tw.sync()
            total = 0.0
            for row in tw.stream(lambda step: x.tile(128, (pages[step], 0)), 4):
                total += tw.load(row)
            tw.store(out.tile(128, (task, 0)), total)

    x, table, out = integers(12, 128), np.random.default_rng(0).integers(0, 12, (5, 4), np.uint8), poisoned((5, 128))
    machine(paged, x, table, out, grid=1)
    np.testing.assert_array_equal(out, x[table].sum(1))


@on("sm_90")
def test_a_spare_block_adds_nothing_to_a_running_total(machine):
    @tw.kernel(warps=1, cluster=2)
    def summed(x, out):
        total = 0
        for task in tw.tasks(x.shape[0]):
            total += x[task]
            if x[task] == 100:
                break
        if tw.thread_index() == 0:
            tw.atomic_add(out, 0, total)

    out = np.zeros(1, np.int32)
    machine(summed, np.array([1, 10, 100], np.int32), out)
    assert out[0] == 111


@on("sm_80", "sm_90")
def test_warpgroups_take_turns_also_after_a_jump(machine):
    @tw.kernel(warps=12)
    def queue(tickets, order):
        for turn in tw.loop(3):
            with tw.in_turns():
                if turn == 1:
                    continue
                if tw.thread_index() % 128 == 0:
                    order[tw.atomic_add(tickets, 0, 1)] = tw.warp_index() // 4

    tickets, order = np.zeros(1, np.int32), np.full(6, -1, np.int32)
    machine(queue, tickets, order)
    assert sorted(order) == [0, 0, 1, 1, 2, 2]
    assert machine.target != "sm_90" or machine.is_gpu or order.tolist() == [0, 1, 2] * 2


@on("sm_80")
@pytest.mark.parametrize("blocks", [1, 7, 31, 200])
def test_tasks_in_plain_order_are_each_done_once(machine, blocks):
    @tw.kernel(warps=1)
    def count(visits):
        for place in tw.tasks(visits.shape, band=1):
            if tw.thread_index() == 0:
                tw.atomic_add(visits, place, 1)

    visits = np.zeros((3, 1, 5, 6), np.int32)
    machine(count, visits, grid=blocks)
    assert (visits == 1).all()


@tw.kernel
def with_names_used_twice(x, out):
    def tiles_at(step):
        def tile(i):
            return x.tile((16, 16), (step, i))

        return [tile(j) for j in (0, 1)]

    total = tw.zeros((16, 16))
    for i in (0, 1):
        j = i
    for tiles in tw.stream(tiles_at, 2):
        for i in (1, 0):
            j = i + 1
            total += j * tw.load(tiles[i], like=total)
    tw.store(out.tile((16, 16), (0, 0)), total)


def test_a_load_functions_own_variables_are_not_taken_for_the_kernels():
    out = np.zeros((16, 16), np.float32)
    with tw.simulate("sm_80"):
        with_names_used_twice(np.ones((32, 32), np.float32), out)
    assert (out == 6).all()
