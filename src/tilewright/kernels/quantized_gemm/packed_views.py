"""Packed weights, as a planner sees them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import FORMATS, LONGEST_SPAN, PANEL_ROWS, SLAB, Weights
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import View
from tilewright.runtime.planning.specs import TensorSpec

ARRAYS = "words", "scales", "zeros", "factors", "order"


class Description(NamedTuple):
    """All but the arrays. Ops take it as a plain tuple, which costs the host least."""

    format: str
    scale_type: str
    zero_type: str | None
    rows: int
    columns: int
    group: int

    @property
    def groups(self) -> int:
        return (self.columns + self.group - 1) // self.group

    @property
    def span(self) -> int:
        """The columns that one stored scale is for. A scale of any other group is stored several times."""
        if FORMATS[self.format].group:
            return SLAB
        span = LONGEST_SPAN
        while self.group < self.columns and self.group % span:
            span //= 2
        return span

    @property
    def encoding(self) -> Encoding:
        return Encoding(FORMATS[self.format], self.span)

    @property
    def stored_scale_type(self) -> DType:
        group = FORMATS[self.format].group
        return dtypes.UNSIGNED[SLAB // group] if group else as_dtype(self.scale_type)

    @property
    def repeats(self) -> int:
        return self.group // self.span if self.group < self.columns else 1

    def specs(self, has_order: bool) -> list[TensorSpec | None]:
        """Of the arrays. They are all integers, so no conversion of a model's floats can touch them."""
        panels, slabs = (self.rows + PANEL_ROWS - 1) // PANEL_ROWS, (self.columns + SLAB - 1) // SLAB
        is_one = self.group >= self.columns
        of_groups = 1 if is_one else (self.columns + self.span - 1) // self.span, panels * PANEL_ROWS
        return [
            TensorSpec((panels, FORMATS[self.format].words(slabs * SLAB)), dtypes.int32),
            TensorSpec(of_groups, dtypes.SIGNED[self.stored_scale_type.size]),
            TensorSpec(of_groups, dtypes.SIGNED[as_dtype(self.zero_type).size]) if self.zero_type else None,
            TensorSpec((2, self.rows), dtypes.int32),
            TensorSpec((self.columns,), dtypes.int32) if has_order else None,
        ]


@dataclass(frozen=True)
class PackedViews:
    """The arrays, each in the type that it really holds."""

    description: Description
    words: View
    scales: View
    zeros: View | None
    factors: View
    order: View | None

    @classmethod
    def of(cls, given: dict[str, Any], described: tuple[Any, ...]) -> "PackedViews":
        description = Description(*described)
        types = dtypes.uint32, description.stored_scale_type, description.zero_type, dtypes.float32, dtypes.int32
        arrays = (given[name] for name in ARRAYS)
        typed: list[Any] = [x and replace(x, dtype=as_dtype(dtype)) for x, dtype in zip(arrays, types, strict=True)]
        return cls(description, *typed)

    @property
    def stored(self) -> Weights:
        return Weights._make((self.words, self.scales, self.zeros))

    @property
    def streamed(self) -> Weights:
        """With a scale for every span, also where a row has only one."""
        spans = (self.description.columns + self.description.span - 1) // self.description.span
        of_groups = (x and x.broadcast_to((spans, x.shape[1])) for x in (self.scales, self.zeros))
        return Weights._make((self.words, *of_groups))

    @property
    def group_bytes(self) -> int:
        """Of one stored scale and its zero point."""
        return sum(each.dtype.size for each in (self.scales, self.zeros) if each)

    @property
    def product_factors(self) -> View:
        """`[1, rows]`."""
        return views.element_by_element(views.with_axis(views.indexed(self.factors, 0), 0))

    def rows(self, start: int, stop: int) -> "PackedViews":
        """Only those, from the start of a panel on."""
        panels = start // PANEL_ROWS, (stop + PANEL_ROWS - 1) // PANEL_ROWS
        words = views.transposed(views.columns(views.transposed(self.words), *panels))
        scales, zeros = (x and views.columns(x, start, panels[1] * PANEL_ROWS) for x in (self.scales, self.zeros))
        assert scales
        return replace(self, words=words, scales=scales, zeros=zeros, factors=views.columns(self.factors, start, stop))
