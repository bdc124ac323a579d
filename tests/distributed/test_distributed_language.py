"""Users' kernels on simulated devices, and what the simulator says of wrong ones."""

import numpy as np
import pytest
from products import issued, slow
from rank_kernels import KERNELS, begin, following, write_one
from simulated_ranks import on_devices

import tilewright as tw
from tilewright import distributed
from tilewright.errors import DeadlockError, RaceError, RankError, SimulationError

BY_THE_SWITCH = {
    "store to all": "multimem.st.relaxed.sys.global.v4.f32",
    "store bytes to all": "multimem.st.relaxed.sys.global.v2.f32",
    "store doubles to all": "multimem.st.relaxed.sys.global.v4.f32",
    "add to all": "multimem.red.relaxed.sys.global.add.v4.f32",
    "add halves to all": "multimem.red.relaxed.sys.global.add.v4.bf16x2",
    "raise integers on all": "multimem.red.relaxed.sys.global.max.s64",
    "sum of halves": "multimem.ld_reduce.relaxed.sys.global.add.acc::f32.v4.bf16x2",
    "masked sum": "multimem.ld_reduce.relaxed.sys.global.add.f32",
    "greatest halves": "multimem.ld_reduce.relaxed.sys.global.max.v4.f16x2",
    "least integers": "multimem.ld_reduce.relaxed.sys.global.min.s32",
}


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("devices", "multicast"), [(2, True), pytest.param(3, False, marks=slow), pytest.param(8, True, marks=slow)]
)
@pytest.mark.thinned
def test_kernels(name, devices, multicast):
    run = on_devices(KERNELS[name], devices, multicast=multicast)
    expected = [BY_THE_SWITCH[name]] if multicast and name in BY_THE_SWITCH else []
    assert [opcode for opcode in run.instructions if "multimem" in opcode] == expected
    assert bool(issued(run, "fence.proxy.alias")) == bool(expected)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if "stream" in n else [slow]) for n in KERNELS if "tma" not in n]
)
@pytest.mark.parametrize("target", ["sm_60", "sm_80"])
def test_kernels_on_targets_with_no_switch(name, target):
    assert not issued(on_devices(KERNELS[name], 2, target), "multimem")


def on_two(kernel, *, reads_at_once=False, **keywords):
    def work(rank):
        signals, x, out = distributed.signals(2), distributed.zeros((2, 128), tw.float32), np.zeros(128, np.float32)
        kernel(signals, x, out, **keywords)
        return x.local if reads_at_once else out

    with tw.simulate("sm_90", devices=2, spin_limit=500) as run:
        return run.on_each_device(work)


@tw.kernel
def hand_over(signals, x, out, *, signalled=1, awaited=1, slot=0):
    meeting = tw.meet(signals)
    meeting.signal(0, to=following(x), step=0)
    tw.store(x.on_rank(following(x)).tile(128, (0, 0)), 1 + x.own_rank.astype(tw.float32))
    meeting.signal(0, to=following(x), step=signalled)
    meeting.wait(slot, of=following(x), step=awaited)
    tw.store(out.tile(128, 0), tw.load(x.tile(128, (0, 0))))


def test_a_handover():
    assert [out[0] for out in on_two(hand_over, reads_at_once=False)] == [2, 1]


def test_waiting_for_too_early_a_step_is_a_race_though_the_later_one_has_come():
    with pytest.raises(
        RaceError, match=r"(?s)rank \d's copy of `x`: warp \d of block 0 of rank .*Ranks run in any order"
    ):
        on_two(hand_over, awaited=0)


def test_waiting_in_another_slot_is_a_deadlock_of_both_ranks():
    with pytest.raises(
        DeadlockError, match=r"(?s)of rank 0, .* for rank 1 to signal.*of rank 1, .* for rank 0 to signal"
    ):
        on_two(hand_over, slot=1)


def test_a_step_must_rise():
    with pytest.raises(SimulationError, match=r"step 0 to rank \d, in a slot that has already had step 0"):
        on_two(hand_over, signalled=0)


def test_a_slot_must_exist():
    with pytest.raises(IndexError, match="Index 2 is out of bounds for the signals' slots"):
        on_two(hand_over, slot=2)


@tw.kernel
def leave_early(signals, x, out):
    tw.meet(signals)
    tw.store(x.on_all_ranks().tile(128, (x.own_rank, 0)), 1.0)


def test_the_host_may_not_use_what_a_peer_may_still_write():
    with pytest.raises(RaceError, match=r"(?s)the host of rank \d .*x\.local"):
        on_two(leave_early, reads_at_once=True)


def test_a_peer_may_not_come_before_the_host_is_done():
    def work(rank):
        x = distributed.zeros(1, tw.int32)
        x.local[:] = 7
        write_one(x)

    with tw.simulate("sm_80", devices=2) as run, pytest.raises(RaceError, match="the host of rank 1"):
        run.on_each_device(work)


@tw.kernel(warps=1)
def read_one(x, out):
    out[0] = x[0]


@pytest.mark.parametrize("meets", [False, True])
def test_races_are_found_between_launches(meets):
    def work(rank):
        signals, x, out = distributed.signals(0), distributed.zeros(1, tw.int32), np.zeros(1, np.int32)
        begin(signals)
        write_one(x)
        if meets:
            begin(signals)
        read_one(x, out)
        return out[0]

    with tw.simulate("sm_80", devices=2) as run:
        if meets:
            assert run.on_each_device(work) == [1, 0]
        else:
            with pytest.raises(RaceError, match="copy of `x`"):
                run.on_each_device(work)


@tw.kernel(warps=1)
def by_hand(signals, x, out, *, fences):
    if tw.thread_index() == 0:
        x.on_rank(following(x))[0, 0] = 5.0
        if fences:
            tw.fence()
        tw.atomic_add(x.on_rank(following(x)), (1, 0), 1.0)
        while tw.atomic_add(x, (1, 0), 0.0) == 0:
            pass
        out[0] = x[0, 0]


def test_a_fence_and_atomics_order_ranks_too():
    assert [out[0] for out in on_two(by_hand, fences=True)] == [5, 5]
    with pytest.raises(RaceError):
        on_two(by_hand, fences=False)


def test_keys_must_agree():
    kernel = tw.kernel(lambda signals, x, out: tw.meet(signals, 40 + x.own_rank) and None)
    with pytest.raises(RankError, match=r"Rank (0|1) meets with the key 4\1, and rank"):
        on_two(kernel)


def test_allocations_must_agree():
    with tw.simulate(devices=2) as run, pytest.raises(RankError, match=r"Rank 1 allocates \(2,\) .* rank 0 \(1,\)"):
        run.on_each_device(lambda rank: distributed.zeros(1 + rank, tw.int32))


def test_symmetric_memory_belongs_to_its_rank():
    with tw.simulate("sm_80", devices=2) as run:
        made = run.on_each_device(lambda _: distributed.zeros(1, tw.int32))
        assert [(x.own_rank, x.rank_count, x.has_multicast) for x in made] == [(0, 2, False), (1, 2, False)]
        with pytest.raises(ValueError, match="`x` was made by another rank"):
            run.on_each_device(lambda rank: write_one(made[1 - rank]))


def meets_in_a_branch(signals, x, out):
    if tw.thread_index() == 0:
        tw.meet(signals)


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (lambda signals, x, out: out.on_rank(0), TypeError, "`out` is an ordinary tensor"),
        (lambda signals, x, out: x.on_rank(2), IndexError, "Index 2 is out of bounds for the ranks of `x`"),
        (lambda signals, x, out: x.on_rank(x.own_rank + 1)[0, 0] + out[0], IndexError, "Index 2 is out of bounds"),
        (lambda signals, x, out: x.on_rank(0).on_all_ranks(), ValueError, "already been chosen"),
        (lambda signals, x, out: x.on_all_ranks()[0, 0], ValueError, "This needs one copy of `x`"),
        (lambda signals, x, out: tw.load(x.on_all_ranks().tile(8, (0, 0))), ValueError, "tw.load with reduce="),
        (lambda signals, x, out: tw.load(x.tile(8, (0, 0)), reduce="add"), ValueError, "combines the ranks' copies"),
        (lambda signals, x, out: tw.tma_prefetch(x.on_all_ranks().tile(8, (0, 0))), ValueError, "one rank's copy at a"),
        (lambda signals, x, out: tw.meet(x), TypeError, "what distributed.signals gave"),
        (meets_in_a_branch, NotImplementedError, "every thread is sure to reach it"),
    ],
)
def test_refusals(body, kind, message):
    with pytest.raises(kind, match=message) as caught:
        on_two(tw.kernel(lambda signals, x, out: body(signals, x, out) is None and None))
    assert isinstance(caught.value, tw.Error)


def test_at_most_eight_devices():
    with pytest.raises(ValueError, match="devices is 1 to 8, not 9"), tw.simulate(devices=9):
        pass


@tw.kernel(warps=1)
def number_tasks(out, *, first_block, band):
    for i, j in tw.tasks(out.shape, first_block=first_block, band=band):
        out[i, j] = tw.block_index()


@pytest.mark.parametrize(("sms", "band", "blocks"), [(5, 1, {2, 3, 4}), (5, 16, {2, 3, 4}), (1, 1, {2})])
def test_the_first_blocks_can_be_left_without_tasks(sms, band, blocks):
    out = np.zeros((3, 5), np.int32)
    with tw.simulate("sm_80", sms=sms):
        number_tasks(out, first_block=2, band=band)
        with pytest.raises(ValueError, match="has no block from"):
            number_tasks(out, first_block=2, band=band, grid=2)
    assert set(out.flat) == blocks
