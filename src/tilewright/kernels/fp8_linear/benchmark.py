"""Both passes of a linear layer in fp8, quantising included, against cuBLAS in 16 bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import or_skipped
from tilewright.harness.tables import Table
from tilewright.harness.training import CHECKED_ROWS, Race, gradient_of_first, race, table_of_races
from tilewright.kernels.fp8_linear.op import fp8_linear

SHAPES = (16384, 2048, 2048), (16384, 2048, 512), (8192, 4096, 14336), (6000, 3584, 4608)  # tokens, in and out


def _measure(torch: Any, shape: tuple[int, int, int]) -> Race:
    (tokens, depth, width), dtype = shape, sixteen_bit_type(torch)
    random = partial(torch.randn, dtype=getattr(torch, dtype), device="cuda")
    x, weight, d_out = random(tokens, depth), random(width, depth) * 0.02, random(tokens, width)
    layers = {"ours": fp8_linear, "cuBLAS": torch.nn.functional.linear}
    steps = {name: partial(gradient_of_first, torch, layer, (x, weight), d_out) for name, layer in layers.items()}
    return race(torch, shape, dtype, steps, d_out[:CHECKED_ROWS].double() @ weight.double(), 2**-4)


def bench_linear(torch: Any) -> Iterator[Table]:
    races = [or_skipped(torch, shape, "fp8_linear", partial(_measure, torch, shape)) for shape in SHAPES]
    title = "Both passes, as tokens x in x out. Ours is in fp8, and cuBLAS in 16 bits"
    yield table_of_races(title, "`fp8_linear`, both passes", races)


BENCHMARKS = {"fp8_linear": bench_linear}
