"""The sampler's tile functions in a kernel of one's own, where their results can be held to the exact ones."""

import numpy as np
import pytest
from machines import random
from products import BF16, sampled, slow

import tilewright as tw
from tilewright import ops
from tilewright.kernels.common.types import LOG2_E
from tilewright.kernels.sampling.candidates import Candidates
from tilewright.kernels.sampling.cells import TOP_MASS, read_cells
from tilewright.kernels.sampling.configs import RUN, DrawConfig
from tilewright.kernels.sampling.summaries import Summary, part_layout, summarise
from tilewright.kernels.sampling.top_k import top_k_floor
from tilewright.kernels.sampling.top_p import judge

SMALL = DrawConfig(cells=64, warps=2, blocks_per_sm=1, loads=2)
VOCABULARY = 2 * SMALL.cells * RUN + 1001  # so that a cell has two runs or three


def summary_of(machine, logits):
    summary = tuple(np.zeros((len(logits), tw.cdiv(logits.shape[1], RUN)), np.float32) for _ in range(2))
    layout = part_layout(tw.float32, 4, 256)
    machine(lambda x, both: summarise(x, 1.0, Summary(*both), layout=layout), logits, summary)
    return summary


@tw.kernel(warps=SMALL.warps)
def find_floors(logits, summary, ks, floors):
    cells, _ = read_cells(logits, Summary(*summary), LOG2_E, SMALL)
    floor = top_k_floor(cells, ks[tw.block_index()], cells.least_with_power(-1e38))
    if tw.thread_index() == 0:
        floors[tw.block_index()] = floor


ROWS = {
    "float32": lambda x: x,
    "bfloat16": lambda x: x.astype(BF16),
    "float16, subnormal": lambda x: (x * 1e-5).astype(np.float16),
    "neighbouring floats": lambda x: (100 + x * 1e-4).astype(np.float32),
    "every magnitude": lambda x: x * np.exp(random(len(x), seed=1) * 15),
    "sorted": np.sort,
    "mostly hidden": lambda x: np.where(x > 2.5, x, np.where(x > 0, np.nan, -np.inf)).astype(np.float32),
}


@sampled(["sm_80"], [])
@pytest.mark.parametrize("name", [name if name == "float32" else pytest.param(name, marks=slow) for name in ROWS])
def test_top_k_keeps_the_kth_greatest_and_nothing_less(machine, name):
    row, ks = ROWS[name](random(VOCABULARY)), np.array([1, 2, 20, 64, 65, 9000], np.int32)
    summary, floors = tuple(each[0] for each in summary_of(machine, row[None])), np.zeros(len(ks), np.float32)
    machine(find_floors, row, summary, ks, floors, grid=len(ks))
    shown = np.sort(row[np.isfinite(row)].astype(np.float32))[::-1]
    wanted = [np.sum(shown >= shown[min(k, len(shown)) - 1]) for k in ks]
    assert [np.sum(shown >= floor) for floor in floors] == wanted


@tw.kernel(warps=SMALL.warps)
def judge_given(logits, summary, tokens, limits, found):
    cells, _ = read_cells(logits, Summary(*summary), LOG2_E, SMALL)
    drawn = Candidates(tw.shared(8, tw.float32), tw.shared(8, tw.int32))
    tw.store(drawn.tokens, own := tw.load(tokens.tile(8, 0)))
    tw.store(drawn.logits, logits[own])
    tw.sync()
    token, _ = judge(cells, drawn, limits[tw.block_index()])
    if tw.thread_index() == 0:
        found[tw.block_index()] = token


@sampled(["sm_80"], [])
def test_top_p_takes_the_first_candidate_with_little_enough_above_it(machine):
    row = 2 * random(VOCABULARY)
    order, ranks = np.argsort(-row), [5000, 9000, 5000, 700, 800, 30, 31, 2]
    above = np.cumsum(np.exp(row[order].astype(np.float64) - row.max()))[[4999, 699, 29]] * TOP_MASS
    limits, found = np.outer(above, [1 + 2e-6, 1 - 2e-6]).ravel().astype(np.int64), np.zeros(6, np.int32)
    summary = tuple(each[0] for each in summary_of(machine, row[None]))
    machine(judge_given, row, summary, order[ranks].astype(np.int32), limits, found, grid=6)
    assert found.tolist() == [*order[[5000, 700, 700, 30, 30]], -1]


@sampled([], ["sm_80"])
def test_a_flat_row_is_read_at_most_twice_and_a_peaked_one_about_once(machine):
    if machine.is_gpu:
        pytest.skip("only the simulator counts bytes")
    for spread, settings, most in ((2, {"top_p": 0.9}, 2.1), (6, {"top_p": 0.9}, 1.15), (2, {"top_k": 50}, 1.35)):
        logits = spread * random((4, 128256))
        with tw.simulate(machine.target) as run:
            ops.sample(logits, **settings, seeds=np.arange(4))
        assert logits.nbytes < sum(line.global_bytes for line in run.profile.values()) < most * logits.nbytes
