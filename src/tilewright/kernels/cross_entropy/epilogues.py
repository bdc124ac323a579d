"""The epilogues of the logits' product, and of the weight's gradient."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.common.types import LOG2_E, LOWEST, Shape, corner_of
from tilewright.kernels.gemm.epilogues import part_of, parts
from tilewright.kernels.gemm.tile_scheduler import Place

# A tile's exponentials are taken against the label's logit, unless one of its logits is this much above that.
HEADROOM = 32.0
_FLOAT16_GAIN_BITS = 14


def gain_bits(dtype: tw.DType) -> int:
    """float16 is too short of range for one reference in each row. Its values are raised to the top of that range."""
    return _FLOAT16_GAIN_BITS if dtype is tw.float16 else 0


def capped(logits: tw.Value, softcap: tw.Value | None) -> tw.Value:
    return logits if softcap is None else softcap * tw.tanh(logits * (1 / softcap))


def slope_of_cap(capped_logits: tw.Value, softcap: tw.Value) -> tw.Value:
    share = capped_logits * (1 / softcap)
    return tw.maximum(1 - share * share, 0)


class Labels(NamedTuple):
    columns: tw.Tensor  # [tokens, 1]; negative where the token is ignored
    logits: tw.Tensor  # [tokens, 1]; inf where it is ignored, and NaN where the label is out of range


class TileSums(NamedTuple):
    """Each is `[tokens, tiles]`."""

    references: tw.Tensor
    exponentials: tw.Tensor  # of `logit - reference`, without the label's
    logits: tw.Tensor | None  # for label smoothing


class Exponentials(NamedTuple):
    """Each is `[tokens, tiles * tile width]`."""

    values: tw.Tensor  # times the cap's slope
    slopes: tw.Tensor | None  # for label smoothing under a cap


class Softmax(NamedTuple):
    labels: Labels
    sums: TileSums
    kept: Exponentials | None
    softcap: tw.Value | None


@dataclass(frozen=True)
class SoftmaxEpilogue:
    part: Shape
    dtype: tw.DType

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Softmax) -> None:
        for of_labels in inputs.labels:
            tw.prefetch(of_labels.tile((shape[0], 1), (place[0], 0)), into="L1")

    def store(self, c: tw.Tensor, place: Place, total: tw.Value, inputs: Softmax) -> None:
        (top, j), n = corner_of((total.shape[0], 1), place), total.shape[1]
        for rows, columns in parts(total.shape, (self.part[0], n)):
            self._store_rows(c.shape[1], top + rows.start, j, part_of(total, rows, columns), inputs)

    def _store_rows(self, vocabulary: tw.Value, top: tw.Value, j: tw.Value, total: tw.Value, inputs: Softmax) -> None:
        (height, n), (labels, sums, kept, softcap), bits = total.shape, inputs, gain_bits(self.dtype)
        label, of_label = (tw.load(each.tile((height, 1), at=(top, 0)), like=total) for each in labels)
        left, column, logits = j.astype(tw.int32) * n, tw.indices(total)[1], capped(+total, softcap)
        label, width = label - left, vocabulary - left

        def store_column(out: tw.Tensor, values: tw.Value) -> None:
            tw.store(out.tile((height, 1), at=(top, j)), values, once=True)

        if sums.logits:
            store_column(sums.logits, tw.where(column < width, logits, 0).sum(1, keepdims=True))
        if tw.any_in_warp((label >= 0) & (label < n)) | (width < n):
            logits = tw.where((column == label) | (column >= width), -inf, logits)
        peak = logits.max(1, keepdims=True)
        reference = peak if bits else tw.where(peak > of_label + HEADROOM, peak, of_label)
        reference, summed = tw.maximum(reference, LOWEST[tw.float32]), []
        for rows, columns in parts(total.shape, self.part):
            some = part_of(logits, rows, columns)
            powers = tw.exp2((some - reference) * LOG2_E + bits if bits else (some - reference) * LOG2_E, fast=True)
            summed.append(powers.sum(1, keepdims=True))
            if kept:
                slopes = None if softcap is None else slope_of_cap(some, softcap)
                for out, values in zip(kept, (powers if slopes is None else powers * slopes, slopes), strict=True):
                    if out and values is not None:
                        tile = out.tile(some.shape, at=(top, j * n + columns.start))
                        tw.store(tile, values.astype(out.dtype), once=True)
        store_column(sums.references, reference)
        store_column(sums.exponentials, sum(summed[1:], summed[0]) * 2.0**-bits)


class Addition(NamedTuple):
    scale: tw.Tensor  # one element
    is_first: tw.Value


@dataclass(frozen=True)
class AddingEpilogue:
    """`c += scale * total`. A launch adds to each element once, so the bits repeat, and nothing waits for a load."""

    part: Shape

    def prefetch(self, c: tw.Tensor, shape: Shape, place: Place, inputs: Addition) -> None:
        tw.prefetch(inputs.scale.tile(1, 0), into="L1")

    def store(self, c: tw.Tensor, place: Place, total: tw.Value, inputs: Addition) -> None:
        (top, left), scale = corner_of(total.shape, place), inputs.scale[0]
        for rows, columns in parts(total.shape, self.part):
            values = part_of(total, rows, columns) * scale
            tile = c.tile(values.shape, at=(top + rows.start, left + columns.start), evict="first")
            if inputs.is_first != 0:
                tw.store(tile, values, once=True)
            else:
                tw.store(tile, values, reduce="add", once=True)
