"""The one pass that reads every logit. It leaves two numbers for each run, and any SM can take any run."""

from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOWEST
from tilewright.kernels.sampling.configs import RUN
from tilewright.kernels.sampling.settings import PerRow, Settings
from tilewright.layouts import Factor, ThreadLayout

_LANES_IN_A_RUN, _RUNS_IN_A_WARP, _VECTOR_BYTES = 8, 4, 16


class Summary(NamedTuple):
    """Tensors whose last axis has an entry for each run."""

    tops: tw.Tensor  # the greatest logit
    masses: tw.Tensor  # the sum of the weights, if that logit's is 1; NaN if the run holds a NaN or +inf


def summarised(runs: tw.Value, scale: tw.Value) -> tuple[tw.Value, tw.Value]:
    """The tops and masses of a float32 tile that has a run in each row."""
    tops = tw.maximum(runs.max(1), -inf)
    return tops, tw.exp2((runs - tw.maximum(tops, LOWEST[tw.float32])[:, None]) * scale, fast=True).sum(1)


def part_layout(dtype: tw.DType, warps: int, thread_bytes: int) -> ThreadLayout:
    """Of the runs that a block takes at once. It ignores alignment, so that a sum's order does not depend on that."""
    vector, in_thread = _VECTOR_BYTES // dtype.size, RUN // _LANES_IN_A_RUN
    line, stride = vector * _LANES_IN_A_RUN, warps * _RUNS_IN_A_WARP * RUN
    repeats = max(thread_bytes // (in_thread * dtype.size), 1)
    registers = Factor(vector, 0, 1), Factor(RUN // line, 0, line), Factor(repeats, 0, stride)
    lanes = Factor(_LANES_IN_A_RUN, 0, vector), Factor(_RUNS_IN_A_WARP, 0, RUN)
    return ThreadLayout((repeats * stride,), registers, lanes, (Factor(warps, 0, _RUNS_IN_A_WARP * RUN),))


@tw.kernel
def summarise(logits: tw.Tensor, temperature: PerRow, summary: Summary, *, layout: ThreadLayout) -> None:
    (length,) = layout.shape
    for row, part in tw.tasks(logits.grid(length), band=1):
        values = tw.load(logits.tile(length, (row, part)), like=layout, fill=-inf).astype(tw.float32)
        rule, _ = Settings(temperature).rule(row)
        found = summarised(tw.reshape(values, (length // RUN, RUN)), rule.scale)
        for tensor, numbers in zip(summary, found, strict=True):
            tw.store(tensor.tile(length // RUN, (row, part)), numbers)
