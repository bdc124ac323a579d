"""`grouped_matmul` against `torch._grouped_mm`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.comparisons import Line, compare, table_of
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.tables import Table
from tilewright.kernels.grouped_gemm.op import grouped_matmul
from tilewright.kernels.grouped_gemm.samples import ROUTINGS, exact_grouped_matmul, random_offsets

SHAPES = [(128, 131072, 1536, 2048), (128, 131072, 2048, 768), (8, 32768, 4096, 7168), (128, 128, 1536, 2048)]
_EVERY = 61  # of the rows, one in so many is checked


def _measure(torch: Any, shape: tuple[int, int, int, int], routing: str) -> Line:
    (groups, rows, n, k), dtype = shape, sixteen_bit_type(torch)
    random = partial(torch.randn, dtype=getattr(torch, dtype), device="cuda")
    return compare(
        torch,
        shape,
        f"{dtype}, {routing}",
        inputs=lambda: [random(rows, k), random(groups, n, k).mT, random_offsets(torch, rows, groups, routing, "cuda")],
        ours=grouped_matmul,
        rival=lambda a, b, offsets: torch._grouped_mm(a, b, offsets[1:]),
        exact=exact_grouped_matmul,
        checked=lambda result: result[::_EVERY],
        allowed_error=torch.finfo(getattr(torch, dtype)).eps,
        flops=2 * rows * n * k,
    )


def bench_grouped_matmul(torch: Any) -> Iterator[Table]:
    lines = [_measure(torch, shape, routing) for shape in SHAPES for routing in ROUTINGS]
    yield table_of("`grouped_matmul`, as groups x rows x n x k", "torch", lines, "`grouped_matmul`")


BENCHMARKS = {"grouped_matmul": bench_grouped_matmul}
