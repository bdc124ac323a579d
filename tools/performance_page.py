"""Rewrites the manual's figures for the ops that a run of the benchmark measured, and leaves the others as they are.

    tilewright bench attention --json run.json
    python tools/performance_page.py run.json

`tools/figures.json` keeps each op's latest figures, with the GPU and versions that they came from. The pages show them
between `<!-- figures: OP -->` and `<!-- end of figures -->`. An op with no such place gets one.
"""

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from math import ceil, floor, log2
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from xml.sax.saxutils import escape

from tilewright.harness.tables import Ratios, ratio_text

ROOT = Path(__file__).parents[1]
STORE, PLOT = "tools/figures.json", "docs/performance.svg"
PAGES = "docs/performance.md", "docs/tutorials/gemm-ladder.md", "README.md"
MARKED = re.compile(r"(<!-- figures: (\w+) -->\n)(.*?)(<!-- end of figures -->)", re.DOTALL)
_LAST_SECTION = "## Method"
# The README has the first row of each op, but for these.
_ALSO_IN_THE_README = "`matmul`, random shapes", "`attention`, backward", "`accelerate`, fp8: Llama-3.2-1B"
_NOT_IN_THE_README = {
    "accelerate_batches", "accelerate_families", "accelerate_lengths", "gated_mlp", "gated_mlp_fp8", "fp8_linear",
    "kda", "gla", "quantize", "syrk", "layer_norm", "rotary", "split_precision", "grouped_matmul", "linear_attention",
    "batch_invariant_matmul", "batch_invariant_rows", "decoder",
}  # fmt: skip
_SOFTWARE = {"tilewright": "Tilewright", "nvrtc": "NVRTC", "cudnn": "cuDNN", "triton": "Triton"}

Figures = dict[str, Any]  # by op, as `tilewright bench --json` writes them


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if rows else ""


def setting_text(setting: dict[str, Any]) -> str:
    limit = f", limited to {setting['power_limit'].replace('.00', '')}" if "power_limit" in setting else ""
    release = f" {setting['driver']}" if "driver" in setting else ""
    packages = "tilewright", "nvrtc", "torch", "cudnn", "triton", "fla-core", "flashinfer-python", "humming-kernels"
    packages += ("liger-kernel",)
    versions = ", ".join(f"{_SOFTWARE.get(name, name)} {setting[name]}" for name in packages if name in setting)
    gpu = f"{setting['gpu']} ({setting['target']}, {setting['sms']} SMs{limit})"
    return f"*Measured on {gpu}, driver{release} for CUDA {setting['driver_cuda']}, with {versions}.*"


def section(op: dict[str, Any]) -> str:
    parts = []
    for table in op["tables"]:
        parts += [table["title"] + ":" * bool(table["rows"]), markdown_table(table["headings"], table["rows"])]
        parts.append("\n".join(f"- {note}" for note in table["notes"]))
    return "\n\n".join(part for part in (*parts, setting_text(op["setting"])) if part)


def summary_of(op: dict[str, Any]) -> list[Ratios]:
    return [Ratios(**row) for table in op["tables"] for row in table["summary"]]


def headlines(figures: Figures) -> str:
    rows = [
        [row.name, row.rival, str(len(row.ratios)), ratio_text(geometric_mean(row.ratios)), _range(row.ratios)]
        for name, op in figures.items()
        if name not in _NOT_IN_THE_README
        for number, row in enumerate(summary_of(op))
        if number == 0 or row.name in _ALSO_IN_THE_README
    ]
    return markdown_table(("Op", "Against", "Cases", "Mean ratio", "Range"), rows)


def _range(ratios: Sequence[float]) -> str:
    return f"{ratio_text(min(ratios))} to {ratio_text(max(ratios))}" if ratios[1:] else ""


def plot(figures: Figures) -> str:
    """On no background, in colours that show on both white and black."""
    rows = [row for op in figures.values() for row in summary_of(op)]
    octaves = [log2(each) for row in rows for each in row.ratios]
    low, high = floor(min([-1, *octaves])), ceil(max([1, *octaves]))
    against, left, right, width, top, pitch = 270, 505, 875, 940, 36, 20
    bottom = top + pitch * len(rows)
    grey, blue, orange = "#7a828b", "#3987e5", "#e0701f"

    def x(value: float) -> str:
        return f"{left + (right - left) * (log2(value) - low) / (high - low):.1f}"

    def text(at: object, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}">{escape(words.replace("`", ""))}</text>'

    marks = [text(8, 24, "op"), text(against, 24, "against"), text(width - 8, 24, "mean", "end")]
    for value in (2.0**octave for octave in range(low, high + 1)):
        weight = 'stroke-width="1.5"' if value == 1 else 'stroke-opacity="0.25"'
        marks.append(f'<path d="M{x(value)} {top - 5}V{bottom}" stroke="{grey}" {weight}/>')
        marks.append(text(x(value), 24, f"{value:g}", "middle"))
    for number, row in enumerate(rows):
        y, mean = top + pitch * number + pitch // 2, geometric_mean(row.ratios)
        if number % 2 == 0:
            marks.append(f'<path d="M0 {y}H{width}" stroke="{grey}" stroke-width="{pitch}" stroke-opacity="0.08"/>')
        marks += [
            text(8, y + 4, row.name),
            text(against, y + 4, row.rival),
            text(width - 8, y + 4, ratio_text(mean), "end"),
        ]
        dots = "".join(f'<circle cx="{x(each)}" cy="{y}" r="3.5"/>' for each in row.ratios)
        marks.append(f'<g fill="{blue}" fill-opacity="0.6">{dots}</g>')
        marks.append(f'<path d="M{x(mean)} {y - 7}v14" stroke="{orange}" stroke-width="2.5"/>')
    caption = "Our speed over the rival's. A dot is a case, and a bar their mean."
    marks.append(text(width // 2, bottom + 22, caption, "middle"))
    size = f'width="{width}" height="{bottom + 32}" viewBox="0 0 {width} {bottom + 32}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{grey}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *marks, "</svg>\n"])


def rewritten(figures: Figures, root: Path) -> dict[str, str]:
    """Each file's new text."""
    pages = {name: (root / name).read_text(encoding="utf-8") for name in PAGES}
    marked = {match[2] for text in pages.values() for match in MARKED.finditer(text)}
    places = "".join(
        f"## `{op}`\n\n<!-- figures: {op} -->\n<!-- end of figures -->\n\n" for op in figures if op not in marked
    )
    pages[PAGES[0]] = pages[PAGES[0]].replace(_LAST_SECTION, places + _LAST_SECTION)
    order = [match[2] for text in pages.values() for match in MARKED.finditer(text)]
    figures = {op: figures[op] for op in order if op in figures}
    sections = {"headlines": headlines(figures)} | {name: section(op) for name, op in figures.items()}

    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}\n{sections.get(match[2], 'Not measured.')}\n\n{match[4]}"

    stored = "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(op)}" for name, op in figures.items()) + "\n}\n"
    return {name: MARKED.sub(filled, text) for name, text in pages.items()} | {PLOT: plot(figures), STORE: stored}


def read_run(file: Path) -> Figures:
    try:
        run = json.loads(file.read_text(encoding="utf-8"))
    except (OSError, ValueError) as reason:
        raise SystemExit(f"error: {file} cannot be read as JSON: {reason}") from None
    if not isinstance(run, dict) or not all(
        isinstance(op, dict) and op.keys() & {"tables", "failed"} for op in run.values()
    ):
        raise SystemExit(f"error: {file} was not written by this version of `tilewright bench --json`.")
    return run


def merged(figures: Figures, runs: Iterable[Figures]) -> Figures:
    """An op that failed, or was skipped as a whole, keeps the figures that it had."""
    for name, op in (item for run in runs for item in run.items()):
        if any(table["rows"] for table in op.get("tables", ())):
            figures[name] = op
        else:
            print(f"{name} was not measured in this run, and stays as it was")
    return figures


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="*", help="what `tilewright bench --json` wrote")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout whose pages to rewrite")
    options = parser.parse_args(arguments)
    if lacking := [name for name in (*PAGES, STORE) if not (options.root / name).is_file()]:
        raise SystemExit(f"error: {options.root} has no {lacking[0]}.")
    figures = merged(read_run(options.root / STORE), [read_run(file) for file in options.runs])
    for name, text in rewritten(figures, options.root).items():
        (options.root / name).write_text(text, encoding="utf-8")
        print(f"wrote {name}")


if __name__ == "__main__":
    main()
