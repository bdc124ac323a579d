"""Right kernels that look wrong, beside the wrong ones that are nearest to them."""

import re

import numpy as np
import pytest
from machines import on

import tilewright as tw


def ints(*shape):
    return np.zeros(shape, np.int32)


def report(kernel, *arguments, target="sm_90", **options):
    with tw.simulate(target), pytest.raises(tw.SimulationError) as caught:
        kernel(*arguments, **options)
    return str(caught.value)


@tw.kernel(warps=1)
def resets_its_counter(tickets, *, how):
    if tw.thread_index() == 0:
        ticket, last = tw.atomic_add(tickets, 0, 1), tw.block_count() - 1
        if how == "poll" and tw.block_index() == 0:
            while tw.atomic_load(tickets, 0, order="relaxed") <= last:
                pass
        if {"ticket": ticket == last, "early": ticket == last - 1, "poll": tw.block_index() == 0}[how]:
            tickets[0] = 0


@on("sm_90")
@pytest.mark.parametrize("how", ["ticket", "poll"])
def test_whoever_has_seen_every_ticket_may_reset_the_counter(machine, how):
    tickets = ints(1)
    machine(resets_its_counter, tickets, how=how, grid=4)
    assert tickets == 0


def test_the_last_but_one_may_not():
    assert "Only one of the two is atomic" in report(resets_its_counter, ints(1), how="early", grid=4)


def test_a_loop_that_only_computes_has_no_limit():
    @tw.kernel(warps=1)
    def collatz(x):
        n, steps = x[0], 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        x[1] = steps

    x = np.int32([77031, 0])
    with tw.simulate(spin_limit=10):
        collatz(x)
    assert x[1] == 350
    assert "no warp can go on" in report(collatz, np.int32([-17, 0]))  # which comes round after 18 steps


@tw.kernel(warps=1)
def locks_lane_by_lane(lock, total, *, unlocks=True):
    for _ in tw.loop(2):
        while tw.atomic_compare_and_swap(lock, 0, 0, 1) != 0:
            pass
        total[0] += 1
        if unlocks:
            tw.atomic_store(lock, 0, 0)
    tw.sync()


@on("sm_70", "sm_90")
@pytest.mark.thinned
def test_a_lock_is_taken_lane_by_lane(machine):
    total, blocks = ints(1), 64 if machine.is_gpu else 1 + (machine.target == "sm_90")
    machine(locks_lane_by_lane, ints(1), total, grid=blocks)
    assert total == 64 * blocks


def test_but_not_on_pascal_nor_if_it_is_never_given_back():
    assert "Before sm_70, lanes that spin" in report(locks_lane_by_lane, ints(1), ints(1), target="sm_60")
    assert "no warp can go on" in report(locks_lane_by_lane, ints(1), ints(1), unlocks=False)


@tw.kernel(warps=4)
def some_warps_return(out, staying, *, reads):
    tile, thread = tw.shared(128, tw.int32), tw.thread_index()
    tile[thread] = thread
    if tw.warp_index() >= staying:
        return
    tw.sync()
    out[thread] = tile[(thread + 32) % (32 * staying if reads == "own" else 128)]


@on("sm_60", "sm_90")
def test_a_sync_does_not_wait_for_warps_that_have_returned(machine):
    out = ints(128)
    machine(some_warps_return, out, 3, reads="own")
    np.testing.assert_equal(out[:96], np.roll(np.arange(96), -32))


def test_but_the_sync_of_a_role_does():
    @tw.kernel(warps=4)
    def one_of_two_returns():
        with tw.role(range(2)):
            if tw.warp_index() == 0:
                tw.sync()

    assert "waiting in bar.sync" in report(one_of_two_returns)


def test_nor_does_it_order_their_writes():
    assert "warp 3 of block 0 writes it" in report(some_warps_return, ints(128), 3, reads="theirs")


@tw.kernel
def partly_written(out, rows, *, then, dtype):
    tile = tw.shared((64, 64), dtype)
    row, column = tw.indices(ones := tw.full((64, 64), 1, dtype))
    tw.store(tile, ones, mask=(row < rows) & (column < 61))
    tw.sync()
    values = tw.load(tile, like=tw.accumulator((64, 64))).astype(tw.float32) * 2  # reported
    row, column = tw.indices(values)
    then(out, values, (row < 40) & (column < 61))


USES = {
    "where": lambda out, values, wanted: tw.store(out.tile(64, 0), tw.where(wanted, values, 0).sum(0)),
    "and": lambda out, values, wanted: tw.store(out.tile(64, 0), 2.0 * ((values > 0) & wanted).sum(0)),
}


@pytest.mark.parametrize("dtype", [tw.float16, tw.float32])
@pytest.mark.parametrize("use", ["where", "and"])
def test_garbage_is_a_mistake_only_if_it_is_used(use, dtype):
    out = np.zeros(64, np.float32)
    with tw.simulate():
        partly_written(out, 40, then=USES[use], dtype=dtype)
    assert out.tolist() == [80] * 61 + [0] * 3
    assert re.search(
        r"(?s)Nothing has written .* # reported", report(partly_written, out, 39, then=USES[use], dtype=dtype)
    )


@pytest.mark.parametrize("how", ["alone", "with a sync", "counting its tries"])
def test_a_poll_that_never_ends_is_reported_long_before_the_limit(how):
    @tw.kernel
    def waits(flag, tries):
        is_set = False
        while not is_set:
            is_set = tw.atomic_load(flag, 0) > 0
            if how == "with a sync":
                is_set = tw.broadcast(is_set)
            if how == "counting its tries":
                tw.atomic_add(tries, 0, 1)

    with tw.simulate() as run, pytest.raises(tw.DeadlockError, match="no warp can go on"):
        waits(ints(1), ints(1), grid=4)
    assert run.instructions["ld.acquire.gpu.global.b32"] < 2000


def test_no_reader_is_forgotten():
    @tw.kernel(warps=1)
    def one_reader_is_not_awaited(x, out, *, hasty):
        me, done = tw.block_index(), tw.counter()
        out[me] = x[0]
        if me != hasty:
            done.signal()
        if me == 0:
            done.wait(3 if hasty < 4 else 4)
            x[0] = 5

    for hasty in (1, 2, 3):
        assert f"warp 0 of block {hasty} reads it" in report(
            one_reader_is_not_awaited, ints(1), ints(4), hasty=hasty, grid=4
        )
    with tw.simulate():
        one_reader_is_not_awaited(ints(1), ints(4), hasty=4, grid=4)


def test_a_warps_atomics_race_with_its_plain_accesses():
    @tw.kernel(warps=1)
    def counts(x):
        tw.atomic_add(x, 0, 1)
        x[1 + tw.lane_index()] = x[0]

    assert "another lane of that warp writes it" in report(counts, ints(33))


def test_a_seed_repeats_a_report_and_the_first_schedule_gives_the_results(capsys):
    @tw.kernel(warps=1)
    def first_come(tickets, order, *, trusts):
        if tw.thread_index() == 0:
            ticket = tw.atomic_add(tickets, 0, 1)
            order[ticket if ticket == tw.block_index() or not trusts else 99] = tw.block_index()
            tw.print(ticket)

    tickets, order = ints(1), ints(3)
    with tw.simulate() as run:
        first_come(tickets, order, trusts=False, grid=3)
    assert (tickets.tolist(), order.tolist(), capsys.readouterr().out.count("\n")) == ([3], [0, 1, 2], 3)
    assert run.instructions["atom.acquire.gpu.global.add.s32"] == 3
    assert "tw.simulate(seed=1) repeats it" in report(first_come, ints(1), order, trusts=True, grid=3)
    with tw.simulate(seed=1), pytest.raises(IndexError):
        first_come(ints(1), order, trusts=True, grid=3)
    with tw.simulate(schedules=1):
        first_come(ints(1), order, trusts=True, grid=3)


@pytest.mark.parametrize("options", [{"schedules": 0}, {"seed": -1}, {"seed": 1.5}])
def test_bad_schedules(options):
    with pytest.raises(tw.Error, match="schedules is an int"), tw.simulate(**options):
        pass
