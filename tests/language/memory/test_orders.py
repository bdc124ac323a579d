"""Orders and scopes as an author writes them, and inline PTX that takes an address."""

import re

import numpy as np
import pytest
from machines import on

import tilewright as tw


def source(function, target="sm_90", dtype=np.int32):
    return tw.kernel(function).build(target, np.zeros(4, dtype)).source


def test_an_atomic_acquires_only_if_its_result_is_used():
    def counts(x):
        unused = tw.atomic_add(x, 0, 1) + 1  # noqa: F841

    def polls(x):
        x[1] = tw.atomic_add(x, 0, 1)

    assert re.findall(r"atom\S+|membar\S+;", source(counts)) == ["atom.global.add.s32"]
    assert re.findall(r"atom\S+|membar\S+;", source(polls)) == ["atom.acquire.gpu.global.add.s32"]


@on("sm_60", "sm_70", "sm_90")
@pytest.mark.parametrize("scope", ["block", "cluster", "gpu", "system"])
@pytest.mark.thinned
def test_every_order_builds_and_gives_the_value(machine, scope):
    @tw.kernel(warps=1)
    def every(x, halves, out):
        lane, tile = tw.lane_index(), tw.shared(32, x.dtype)
        for memory in (x, tile):
            for order in ("relaxed", "release"):
                tw.atomic_store(memory, lane, lane, order=order, scope=scope)
                tw.store(memory.tile(32, 0), 1, reduce="add", order=order, scope=scope)
            for order in ("relaxed", "acquire", "release", "acq_rel"):
                tw.atomic_add(memory, lane, 1, order=order, scope=scope)
                tw.atomic_max(halves, lane, lane, order=order, scope=scope)
            for order in ("seq_cst", "acq_rel"):
                tw.fence(order=order, scope=scope)
            for order in ("relaxed", "acquire"):
                out[lane] += tw.atomic_load(memory, lane, order=order, scope=scope)

    arrays = np.zeros(32, np.int32), np.zeros(32, np.float16), np.zeros(32, np.int32)
    every.build("sm_75" if machine.target < "sm_75" else machine.target, *arrays)
    machine(every, *arrays)
    np.testing.assert_equal(arrays[1:], (np.arange(32), 4 * (np.arange(32) + 5)))


@on("sm_80", "sm_90")
def test_a_tile_of_flags(machine):
    @tw.kernel(warps=2)
    def handed_over(data, flags, out):
        if tw.block_index() == 0:
            tw.store(data.tile(64, 0), tw.indices(tw.zeros(64))[0] + 1)
            tw.store(flags.tile(64, 0), 1, order="release")
        else:
            while tw.load(flags.tile(64, 0), order="acquire", fill=1).min() == 0:
                pass
            tw.copy(out.tile(64, 0), data.tile(64, 0))

    out = np.zeros(50, np.int32)
    machine(handed_over, np.zeros(50, np.int32), np.zeros(50, np.int32), out, grid=2)
    np.testing.assert_equal(out, np.arange(50) + 1)


@on("sm_60", "sm_90")
def test_all_threads_fence_and_then_one_raises_the_flag(machine):
    @tw.kernel
    def mailbox(data, flags, wrong):
        pair, is_reader, thread = tw.block_index() // 2, tw.block_index() % 2, tw.thread_index()
        for i in range(wrong.shape[0]):
            if thread == 0:
                while tw.atomic_add(flags, (pair, 0), 0) < 2 * i + is_reader:
                    pass
            tw.sync()
            if is_reader:
                tw.atomic_add(wrong, i, data[pair, 127 - thread] != i + 1)
            else:
                data[pair, thread] = i + 1
            tw.fence()
            tw.sync()
            if thread == 0:
                tw.atomic_add(flags, (pair, 0), 1)

    pairs, rounds = (60, 2000) if machine.is_gpu else (1, 2)
    wrong = np.zeros(rounds, np.int32)
    machine(mailbox, *np.zeros((2, pairs, 128), np.int32), wrong, grid=2 * pairs)
    assert not wrong.any()


def leaves_by_test(flag):
    if tw.thread_index() == 0:
        while tw.atomic_load(flag, 0) == 0:
            pass


def leaves_by_break(flag):
    while True:
        if tw.broadcast(tw.atomic_max(flag, 0, 0) if tw.thread_index() == 0 else 0) > 0:
            break


def leaves_by_shared_memory(flag):
    seen, is_done = tw.shared(1, tw.int32), False
    while not is_done:
        if tw.thread_index() == 0:
            seen[0] = tw.atomic_or(flag, 0, 0)
        tw.sync()
        is_done = seen[0] > 0
        tw.sync()


def leaves_by_a_tile(flag):
    while tw.load(flag.tile(128, 0), order="relaxed", fill=1).min() == 0:
        pass


@on("sm_90")
@pytest.mark.parametrize("wait", [leaves_by_test, leaves_by_break, leaves_by_shared_memory, leaves_by_a_tile])
def test_a_block_without_a_task_does_not_poll(machine, wait):
    @tw.kernel(cluster=2)
    def after_flag(flag, out):
        for i in tw.tasks(out.shape[0]):
            for j in range(out.shape[1]):
                wait(flag)
                tw.sync()
                tw.store(out.tile(128, (i, j, 0)), 1)

    out = np.zeros((3, 2, 128), np.int32)
    machine(after_flag, np.ones(1, np.int32), out)
    assert out.all()


def increment(words, limit):
    before = words.copy()
    words[:] = np.where(words >= limit, 0, words + 1)
    return before


def put(words, first, second):
    words[:] = np.hstack([first, second])


@on("sm_80", "sm_90")
def test_inline_ptx_reads_writes_and_updates_at_an_address(machine):
    @tw.kernel(warps=2)
    def swapped_pairs(x, tickets, out):
        thread, tile = tw.thread_index(), tw.shared(128, tw.int32)
        at = tw.address(x, 2 * thread, reads=2)
        a, b = tw.ptx(
            "ld.global.nc.v2.b32 {$0, $1}, [$2];", at, returns=(tw.int32,) * 2, meaning=lambda x: (x[:, :1], x[:, 1:])
        )
        tw.ptx("st.shared.v2.b32 [$0], {$1, $2};", tw.address(tile, 2 * thread, writes=2), b, a, meaning=put)
        tw.sync()
        tw.copy(out.tile(128, 0), tile)
        at = tw.address(tickets, 0, reads=1, writes=1, order="relaxed")
        tw.ptx("atom.global.inc.u32 $0, [$1], $2;", at, 9, returns=tw.int32, meaning=increment)

    x, tickets, out = np.arange(128, dtype=np.int32), np.zeros(1, np.int32), np.zeros(128, np.int32)
    machine(swapped_pairs, x, tickets, out)
    np.testing.assert_equal((out, tickets), (x ^ 1, [64 % 10]))


def test_the_checker_sees_what_inline_ptx_touches():
    @tw.kernel(warps=1)
    def stores(x, stride):
        tw.ptx("st.global.v2.b32 [$0], {$1, $2};", tw.address(x, stride * tw.lane_index(), writes=2), 1, 2, meaning=put)

    with tw.simulate():
        with pytest.raises(tw.RaceError, match="Race on `x`"):
            stores(np.zeros(64, np.int32), 1)
        with pytest.raises(IndexError, match="outside `x`"):
            stores(np.zeros(63, np.int32), 2)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: tw.atomic_add(x, 0, 1, order="seq_cst"), '"release" or "acq_rel", not \'seq_cst\''),
        (lambda x: tw.atomic_load(x, 0, order="release"), '"relaxed" or "acquire", not'),
        (lambda x: tw.atomic_store(x, 0, 1, order=None), '"relaxed" or "release", not None'),
        (lambda x: tw.atomic_add(x, 0, 1, scope="grid"), '"gpu" or "system", not \'grid\''),
        (lambda x: tw.fence(order="release"), '"seq_cst" or "acq_rel"'),
        (lambda x: tw.load(x.tile(4, 0), scope="gpu"), "needs an order="),
        (lambda x: tw.store(x.tile(4, 0), 1, order="acquire"), '"relaxed" or "release"'),
        (lambda x: tw.atomic_load(3, 0), "atomic_load takes a tensor or a shared tile"),
        (lambda x: tw.address(x, 0, reads=1, writes=2), "alike if both"),
        (lambda x: tw.address(x, 0, order="relaxed"), "needs reads= or writes="),
        (lambda x: tw.ptx("ld $0;", tw.address(x, 0, reads=1), pure=True), "is not pure"),
        (lambda x: tw.ptx("ld $0;", tw.address(x, 0, reads=1), tw.address(x, 1, reads=1)), "reads at one address"),
    ],
)
def test_mistakes(function, words):
    with tw.simulate(), pytest.raises(tw.Error, match=words):
        tw.kernel(function)(np.zeros(4, np.int32))
