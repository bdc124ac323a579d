"""Where a kernel lets the next one start."""

import numpy as np
import pytest
from machines import on, poisoned, random

import tilewright as tw

SIGNAL, WAIT = "griddepcontrol.launch_dependents", "griddepcontrol.wait"
WARPS = 4


def summed(x):
    total = tw.zeros((64, 64), tw.float32)
    for tile in tw.stream(lambda step: x.tile((64, 64), (step, 0)), tw.cdiv(x.shape[0], 64)):
        total += tw.load(tile)
    return total


def streams(x, out):
    tw.store(out.tile((64, 64), (0, 0)), summed(x))


def works_on_after_its_stream(x, out):
    total = summed(x)
    for _ in range(x.shape[0]):
        total = tw.exp2(total)
    tw.store(out.tile((64, 64), (0, 0)), total)


def loads(x, out):
    tw.store(out.tile((64, 64), (0, 0)), tw.load(x.tile((64, 64), (0, 0))) + tw.load(x.tile((64, 64), (1, 0))))


def one_warp_loops(x, out):
    with tw.role(range(1)):
        for i in range(x.shape[0]):
            out[0, 0] = x[i, 0]


def lanes_loop_unevenly(x, out):
    total = 0.0
    for i in range(tw.thread_index()):
        total += x[i, 0]
    out[tw.thread_index() // 64, tw.thread_index() % 64] = total


def by_hand(x, out):
    tw.allow_next_kernel()
    streams(x, out)


def by_hand_in_a_branch(x, out):
    if tw.warp_index() == 1:
        tw.allow_next_kernel()
    streams(x, out)


def source_of(body, target="sm_90"):
    return tw.kernel(body, warps=WARPS).build(target, *np.zeros((2, 128, 64), np.float32)).source


@pytest.mark.parametrize(
    ("body", "warps"),
    [
        (streams, 1),
        (works_on_after_its_stream, WARPS),
        (loads, WARPS),
        (one_warp_loops, 0),
        (lanes_loop_unevenly, 0),
        (by_hand, WARPS),
        (by_hand_in_a_branch, 1),
    ],
)
def test_how_many_warps_signal(body, warps):
    with tw.simulate("sm_90") as run:
        tw.kernel(body, warps=WARPS)(-np.ones((128, 64), np.float32), poisoned((64, 64)))
    assert run.instructions[SIGNAL] == warps


def test_a_producer_signals_after_its_last_load_and_waits_even_if_it_had_none():
    before, after = source_of(streams).split(SIGNAL)
    assert "cp.async.bulk.tensor.2d.shared" not in after
    assert WAIT in before.split("cp.async.bulk.tensor.2d.shared")[-1]


@pytest.mark.parametrize(("body", "last"), [(works_on_after_its_stream, "exp2"), (loads, "ld.global")])
def test_only_the_last_stores_follow_the_signal(body, last):
    before, after = source_of(body).split("__global__")[-1].split(SIGNAL)
    assert last in before
    assert last not in after
    assert "st.global" in after


def test_a_signal_by_hand_stands_where_it_was_put():
    before, after = source_of(by_hand).split(SIGNAL)
    assert WAIT in before
    assert "st.global" in after
    assert "griddepcontrol" not in source_of(by_hand, "sm_80")


@on("sm_80", "sm_90")
@pytest.mark.parametrize("body", [streams, by_hand])
def test_the_next_kernel_sees_all_results(machine, body):
    kernel = tw.kernel(body)

    def chain(x, y, z):
        kernel(x, y)
        for _ in range(3):
            kernel(y, z)
            kernel(z, y)

    x, y = random((256, 64)), poisoned((64, 64))
    machine(chain, x, y, poisoned((64, 64)))
    np.testing.assert_allclose(y, x.reshape(4, 64, 64).sum(0), atol=1e-5)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_signal_before_the_wait_is_refused(target):
    @tw.kernel
    def too_soon(x):
        tw.allow_next_kernel()
        tw.wait_for_previous_kernel()

    with tw.simulate(target), pytest.raises(tw.Error, match="allow_next_kernel before wait_for_previous_kernel"):
        too_soon(np.zeros(1))
