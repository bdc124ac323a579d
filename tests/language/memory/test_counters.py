"""Blocks that wait for each other."""

import os
import subprocess
import sys

import numpy as np
import pytest
from machines import on, random
from places import SUPPORT

import tilewright as tw
from tilewright.cuda import waits

EVERY_KIND = "sm_60", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"


@tw.kernel
def rotate(x, other, rounds):
    """Each round, every tile moves on by one place, and grows by one."""
    tiles = x.shape[0]
    for _ in range(rounds):
        for i in tw.tasks(tiles):
            tw.store(other.tile(256, ((i + 1) % tiles, 0)), tw.load(x.tile(256, (i, 0))) + 1)
        tw.grid_sync()
        for i in tw.tasks(tiles):
            tw.copy(x.tile(256, (i, 0)), other.tile(256, (i, 0)))
        tw.grid_sync()


def numbered(tiles):
    return np.arange(tiles * 256, dtype=np.int32).reshape(tiles, 256)


@on(*EVERY_KIND)
def test_a_grid_syncs_many_times(machine):
    tiles, rounds = (3001, 2000) if machine.is_gpu else (7, 2)
    x = numbered(tiles)
    machine(rotate, x, np.zeros_like(x), rounds)
    np.testing.assert_equal(x, np.roll(numbered(tiles), rounds, 0) + rounds)


@on("sm_90")
def test_a_grid_of_clusters_with_a_spare_block(machine):
    x = numbered(7)
    machine(rotate, x, np.zeros_like(x), 3, cluster=2)
    np.testing.assert_equal(x, np.roll(numbered(7), 3, 0) + 3)


@tw.kernel
def two_layers(x, up, down, hidden, out):
    """The second product's loads wait for just their rows of the first."""
    ready = tw.counter(count=tw.cdiv(x.shape[0], 64))

    def layer(a, b, c, is_second):
        for i, j in tw.tasks(c.grid(64, 64)):

            def operands(step):
                if is_second:
                    ready[i].wait(hidden.grid(64, 64)[1])
                return a.tile((64, 32), (i, step)), b.tile((32, 64), (step, j))

            total = tw.accumulator((64, 64))
            for left, right in tw.stream(operands, tw.cdiv(a.shape[1], 32), stages=2):
                tw.mma(total, left, right)
            tw.store(c.tile((64, 64), (i, j)), total.astype(c.dtype), once=not is_second)
            if not is_second:
                ready[i].signal()

    layer(x, up, hidden, False)
    layer(hidden, down, out, True)


@on("sm_75", "sm_80", "sm_90", "sm_100")
@pytest.mark.thinned
def test_a_streams_loads_wait_for_a_counter(machine):
    rows, width = (8000, 1024) if machine.is_gpu else (100, 128)
    x, up, down = (np.sign(random(shape)).astype(np.float16) for shape in ((rows, 32), (32, width), (width, 64)))
    hidden, out = np.full((rows, width), np.nan, np.float16), np.zeros((rows, 64), np.float32)
    machine(two_layers, x, up, down, hidden, out)
    np.testing.assert_equal(out, x.astype(np.float32) @ up.astype(np.float32) @ down.astype(np.float32))


@tw.kernel
def last_one_sums(parts, out):
    me, blocks = tw.block_index(), tw.block_count()
    tw.store(parts.tile(128, (me, 0)), me)
    if tw.counter().take_ticket() == blocks - 1:
        total = 0
        for i in range(blocks):
            total += tw.load(parts.tile(128, (i, 0)))
        tw.store(out.tile(128, 0), total)


@on("sm_60", "sm_90")
def test_tickets_need_no_resident_grid(machine):
    blocks, out = 20_000 if machine.is_gpu else 9, np.zeros(128, np.int32)
    machine(last_one_sums, np.zeros((blocks, 128), np.int32), out, grid=blocks)
    assert (out == blocks * (blocks - 1) // 2).all()


@on("sm_90")
def test_each_lane_waits_for_its_own_counter(machine):
    @tw.kernel(warps=1)
    def gather(x, out):
        _, done = tw.counter(count=3), tw.counter(count=4)
        x[tw.block_index()] = tw.block_index() + 5
        done[tw.block_index()].signal(tw.block_index() + 1)
        done[tw.lane_index() % 4].wait(tw.lane_index() % 4 + 1)
        out[tw.block_index()] = x[0] + x[1] + x[2] + x[3]

    out = np.zeros(4, np.int32)
    machine(gather, np.zeros(4, np.int32), out, grid=4)
    assert (out == 26).all()


@on("sm_80", "sm_90")
def test_a_grid_that_cannot_be_resident_is_refused(machine):
    with pytest.raises(tw.ResourceError, match=r"(?s)test_counters.py:\d+: .* wait for each other.* of 100,000 fit"):
        machine(rotate, numbered(2), numbered(2), 1, grid=100_000)


@tw.kernel(blocks_per_sm=2)
def roomy(*, elements):
    tw.store(tw.shared(elements, tw.int32).tile(128, 0), 0)
    tw.grid_sync()


def test_blocks_share_a_simulated_sm_only_if_their_shared_memory_fits():
    with tw.simulate("sm_90", sms=1):
        roomy(elements=28 * 1024, grid=2)
        with pytest.raises(tw.ResourceError, match="only 1 of 2 fit"):
            roomy(elements=29 * 1024, grid=2)


@tw.kernel
def too_few_signals():
    done = tw.counter()
    done.signal()
    done.wait(tw.block_count() + 1)


@tw.kernel
def one_block_stays_away():
    if tw.block_index() > 0:
        tw.grid_sync()


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(too_few_signals, "a counter to reach 4, while it is 3"), (one_block_stays_away, "grid_sync for 1 more of")],
)
def test_the_simulator_names_a_wait_that_never_ends(kernel, words):
    with tw.simulate(), pytest.raises(tw.DeadlockError, match=rf"{words}.*, at test_counters.py:\d+"):
        kernel(grid=3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("too_few_signals", "a counter to reach 4; it is 3"),
        ("one_block_stays_away", "1 of the blocks to reach this grid_sync"),
    ],
)
def test_the_gpu_names_a_wait_that_never_ends(kernel, words):
    program = f"""
import contextlib, torch, test_counters
torch.zeros(1, device="cuda")
test_counters.{kernel}(grid=3)
with contextlib.suppress(RuntimeError):
    torch.cuda.synchronize()
test_counters.{kernel}(grid=3)
"""
    paths = [os.path.dirname(__file__), str(SUPPORT), *sys.path]
    environment = os.environ | {"TILEWRIGHT_WAIT_SECONDS": "0.5", "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=100)
    assert done.stderr.count(f"of {kernel} has waited past the time limit for {words}") == 2  # logged, then raised
    assert "DeadlockError: test_counters.py:" in done.stderr


@pytest.mark.gpu
def test_launches_overlap_on_streams_and_replay_in_graphs():
    import torch

    start = torch.from_numpy(numbered(1000)).cuda()
    states = [(start.clone(), torch.zeros_like(start)) for _ in range(4)]
    streams, graphs = [torch.cuda.Stream() for _ in states], [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, state in zip(graphs, states, strict=False):
        with torch.cuda.graph(graph):
            rotate(*state, 4)
            tw.ops.softmax(state[1].view(torch.float32), -1)  # which starts early
            rotate(*state, 6)
    torch.cuda.synchronize()
    for _ in range(50):
        for number, (stream, state) in enumerate(zip(streams, states, strict=True)):
            with torch.cuda.stream(stream):
                graphs[number].replay() if number < len(graphs) else rotate(*state, 10)
    torch.cuda.synchronize()
    assert all(torch.equal(x, start.roll(500, 0) + 500) for x, _ in states)


def in_a_task(x):
    for _ in tw.tasks(4):
        tw.grid_sync()


def in_a_role(x):
    with tw.role(0):
        tw.grid_sync()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (in_a_task, "cannot stand inside tw.tasks"),
        (in_a_role, "needs the whole block"),
        (lambda x: tw.counter(count=x[0])[0].signal(), "known only on the GPU"),
        (lambda x: tw.counter(count=-1), "must not be negative"),
        (lambda x: tw.counter(count=2.5), "count"),
        (lambda x: tw.counter(count=2)[2], "out of bounds for these counters"),
        (lambda x: tw.counter(count=x.shape[0])[4].signal(), "Index 4 is out of bounds for these counters"),
        (lambda x: tw.counter().signal(-1), "only goes up"),
        (lambda x: tw.counter().signal(x[0] - 1), "the amounts of a signal"),
        (lambda x: tw.counter().wait(1.5), "A counter's value"),
    ],
)
def test_mistakes(function, words):
    with tw.simulate(), pytest.raises(tw.Error, match=words):
        tw.kernel(function)(np.zeros(4, np.int32))


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("TILEWRIGHT_WAIT_SECONDS", text)
    with pytest.raises(tw.Error, match=f"TILEWRIGHT_WAIT_SECONDS .* not '{text}'"):
        waits.time_limit()
