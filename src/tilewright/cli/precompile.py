"""`tilewright precompile`."""

from typing import Annotated

import typer

from tilewright.cuda import cache
from tilewright.harness import precompiling
from tilewright.harness.families import by_op

OPS = list(by_op("rehearsal", "REHEARSALS"))


def precompile(
    ops: Annotated[list[str], typer.Argument(metavar="OP...", help=f"Any of: {', '.join(OPS)}.")],
    dtype: Annotated[list[str], typer.Option(help="Such as bfloat16. It may be repeated.")] = ["bfloat16"],  # noqa: B006
    target: Annotated[str | None, typer.Option(help="Such as sm_90. By default, that of the GPU at hand.")] = None,
    head_size: Annotated[list[int], typer.Option(help="It may be repeated.")] = [*precompiling.HEAD_SIZES],  # noqa: B006
    width: Annotated[list[int], typer.Option(help="Of a norm's rows. It may be repeated.")] = [*precompiling.WIDTHS],  # noqa: B006
    gradients: Annotated[bool, typer.Option("--gradients", help="Build the backward passes too.")] = False,
) -> None:
    """Fill the cache with the kernels that these ops need, on all cores. With --target it needs no GPU."""
    count = precompiling.precompile(ops, dtype, target=target, head_sizes=head_size, widths=width, gradients=gradients)
    typer.echo(f"Built {count} new kernel{'s' * (count != 1)} in {cache.directory()}.")
