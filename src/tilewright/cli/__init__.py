"""The `tilewright` command."""

import typer

from tilewright.cli import atom, bench, build, demo, doctor, generate, precompile, report, targets, tune
from tilewright.errors import Error

app = typer.Typer(
    help="Fast NVIDIA GPU kernels from Python.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    doctor.doctor,
    generate.generate,
    targets.targets,
    atom.atom,
    build.build,
    precompile.precompile,
    bench.bench,
    tune.tune,
    report.report,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="tilewright")
    except (Error, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise SystemExit(1) from None
