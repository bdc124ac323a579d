"""`tilewright build`."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.harness.building import Build
from tilewright.harness.families import by_op
from tilewright.runtime.places import simulate
from tilewright.runtime.planning.arguments import listed
from tilewright.targets import as_target

OPS: dict[str, Build] = by_op("builds", "BUILDS")


def _element_type(op: str, name: str) -> DType:
    """A name such as int8 is one op's format and another's element type."""
    try:
        return as_dtype(name)
    except InvalidTypeError:
        if not (having := [other for other, each in OPS.items() if name in each.formats]):
            raise
    names = listed(having, "and")
    raise InvalidValueError(f"Only {names} {'have' if having[1:] else 'has'} {name}; {op} does not.")


def build(
    op: Annotated[str, typer.Argument(metavar="OP", help=f"One of: {', '.join(OPS)}.")],
    target: Annotated[str, typer.Option(help="Such as sm_90.")] = "sm_90",
    dtype: Annotated[
        str | None,
        typer.Option(
            help="Such as float16, f64, int8, tf32, e5m2 or nvfp4. By default bf16, f16 for attention, e4m3 for fp8."
        ),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("build"),
) -> None:
    """Write an op's CUDA source and cubin, and show its registers, shared memory and spills. Needs no GPU."""
    if op not in OPS:
        raise InvalidValueError(f"There is no op {op!r}.", f"The ops are: {', '.join(OPS)}.")
    built_for, (for_type, usual_type, formats) = as_target(target), OPS[op]
    with simulate(built_for):  # which only names the target
        if dtype and dtype in formats:
            type_name, binary = dtype, formats[dtype]()
        else:
            element = _element_type(op, dtype or usual_type)
            type_name, binary = element.short, for_type(element)
    out.mkdir(parents=True, exist_ok=True)
    for suffix, content in (("cu", binary.source.encode()), ("cubin", binary.cubin)):
        path = out / f"{op}_{built_for}_{type_name}.{suffix}"
        path.write_bytes(content)
        typer.echo(f"wrote {path}")
    typer.echo(f"registers: {binary.registers}")
    typer.echo(f"shared memory: {binary.shared_bytes:,} bytes")
    typer.echo(f"spills: {binary.spill_bytes} bytes")
