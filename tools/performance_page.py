"""Rewrites the docs' figures and their plot from one run of the benchmark.

    tilewright bench --json figures.json
    python tools/performance_page.py figures.json

It replaces what stands between `<!-- figures: NAME -->` and `<!-- end of figures -->`, and nothing else.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import ceil, floor, log2
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

ROOT = Path(__file__).parents[1]
PAGES = "docs/performance.md", "docs/tutorials/gemm-ladder.md", "README.md"
PLOT = "docs/performance.svg"
ROW_OPS = "layer_norm", "rms_norm", "softmax", "rotary"
OPS = (
    *("matmul", "ladder", "scaled_matmul", "quantize", "syrk", "attention", "fft_conv", "linear_attention"),
    *(*ROW_OPS, "linear_attention_backward"),
)
MARKED = re.compile(r"(<!-- figures: ([\w ]+) -->\n)(.*?)(<!-- end of figures -->)", re.DOTALL)
_COPY = "torch's copy"
_SLOWEST_SHOWN = 3

Run = Line = dict[str, Any]


class NotMeasuredError(Exception):
    """A part of the benchmark has no figures. The message is the reason."""


def part(run: Run, path: str) -> Any:
    """The figures at a path such as "matmul/shapes"."""
    found: Any = run
    for key in path.split("/"):
        if key not in found:
            raise NotMeasuredError("it was not part of this run.")
        found = found[key]
        if "skipped" in found:
            raise NotMeasuredError(found["skipped"])
        if "failed" in found:
            raise NotMeasuredError("its benchmark failed.")
    return found


def timed(lines: Iterable[Line]) -> list[Line]:
    return [line for line in lines if "skipped" not in line]


# Markdown


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join([*row, *[""] * (len(headings) - len(row))]) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]]) if rows else ""


def shape_of(line: Line) -> str:
    return " x ".join(map(str, line["shape"]))


def speed(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1}f}"


def ratio(value: float) -> str:
    return f"{value:.{1 if value >= 2 else 2}f}"


def error(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-") if value else "0"


def speeds(line: Line) -> list[str]:
    return [speed(line["tflops"]), speed(line["rival_tflops"]), ratio(line["ratio"])]


def skipped(lines: Iterable[Line]) -> str:
    cases: dict[str, list[str]] = {}
    for line in lines:
        if "skipped" in line:
            reason = re.split(r"(?<=\.) ", line["skipped"])[0]  # the rest is advice, or the rival's own words
            cases.setdefault(reason, []).append(f"{line['case']} at {shape_of(line)}")
    return "\n".join(f"- Skipped {'; '.join(names)}: {reason}" for reason, names in cases.items())


def errors(figures: Run) -> str:
    if not (lines := timed(figures["lines"])):
        return ""
    largest = max(line["error"] for line in lines)
    relative = max(line["error"] / line["rival_error"] if line["error"] else 0 for line in lines)
    return f"The largest error is {error(largest)}, and none is above {relative:.2f} times {figures['errors_of']}'s."


Section = Callable[[Run], str]


def written(section: Section, run: Run) -> str:
    try:
        return section(run)
    except NotMeasuredError as reason:
        return f"Not measured: {reason}"


def several(sections: dict[str, Section]) -> Section:
    """Each under its caption. One that was not measured does not hide the others."""
    return lambda run: paragraphs(*(paragraphs(caption, written(each, run)) for caption, each in sections.items()))


def comparison(path: str, axes: str = "m x n x k") -> Section:
    def section(run: Run) -> str:
        figures = part(run, path)
        lines = timed(figures["lines"])
        rows = [[shape_of(x), x["case"], *speeds(x), error(x["error"]), error(x["rival_error"])] for x in lines]
        if "geometric_mean" in figures:
            mean = ["mean", "", "", "", ratio(figures["geometric_mean"])]
            rows.insert(len(timed(figures["lines"][: figures["mean_of"]])), mean)
        headings = axes, "Case", "TFLOP/s", figures["rival"], "Ratio", "Error", "Rival's error"
        return paragraphs(table(headings, rows), skipped(figures["lines"]))

    return section


def setting(run: Run) -> str:
    limit = f", limited to {run['power_limit'].replace('.00', '')}" if "power_limit" in run else ""
    release = f"{run['driver']}, for " if "driver" in run else "for "
    names = {"tilewright": "Tilewright", "nvrtc": "NVRTC", "torch": "torch", "cudnn": "cuDNN", "triton": "Triton"}
    versions = [f"{name} {run[key]}" for key, name in (names | {"fla-core": "fla-core"}).items() if key in run]
    rows = [
        ["GPU", f"{run['gpu']} ({run['target']}), {run['sms']} SMs{limit}"],
        ["Driver", f"{release}CUDA {run['driver_cuda']}"],
        ["Software", ", ".join(versions) + ", and torch's cuBLAS"],
        ["16-bit type", run["dtype"]],
    ]
    return table(("One run of", "`tilewright bench`"), rows)


def random_shapes(run: Run) -> str:
    figures = part(run, "matmul/random_shapes")
    if not (lines := sorted(timed(figures["lines"]), key=lambda line: line["ratio"])):
        return skipped(figures["lines"])
    ratios = [line["ratio"] for line in lines]
    summary = (
        f"Over {len(lines)} shapes the mean ratio is {ratio(geometric_mean(ratios))}, and the median "
        f"{ratio(median(ratios))}; {sum(each < 0.95 for each in ratios)} are under 0.95, and "
        f"{sum(each > 1.05 for each in ratios)} over 1.05."
    )
    ends = [*(("slowest", line) for line in lines[:_SLOWEST_SHOWN]), ("fastest", lines[-1])]
    rows = [[end, shape_of(line), *speeds(line)] for end, line in ends]
    shown = table(("", "m x n x k", "TFLOP/s", figures["rival"], "Ratio"), rows)
    return paragraphs(f"{summary}\n{errors(figures)}", shown, skipped(figures["lines"]))


def quantize(run: Run) -> str:
    figures = part(run, "quantize")
    rates = figures["terabytes_per_second"]
    rows = [[name, f"{rate:.2f}", ratio(rate / rates[_COPY])] for name, rate in rates.items()]
    return table((f"Scales of {shape_of(figures)}", "TB/s", "Of a copy"), rows)


def ladder(run: Run) -> str:
    lines = part(run, "ladder/lines")
    rows = [[line["case"], *speeds(line)] for line in timed(lines)]
    caption = f"{shape_of(lines[0])} in {run['dtype']}, on {run['gpu']}:"
    return paragraphs(caption, table(("Rung", "TFLOP/s", "cuBLAS", "Ratio"), rows), skipped(lines))


def attention(suffix: str = "") -> Section:
    """The two passes side by side."""

    def section(run: Run) -> str:
        passes = {name: part(run, f"attention/{name.lower()}{suffix}") for name in ("Forward", "Backward")}
        headings, mean, notes = ["batch x heads x length x size", "Mask"], ["mean", ""], []
        rows = [[shape_of(line), line["case"].replace("full", "none")] for line in passes["Forward"]["lines"]]
        for name, figures in passes.items():
            headings += [f"{name} TFLOP/s", figures["rival"], "Ratio"]
            mean += ["", "", ratio(figures["geometric_mean"]) if "geometric_mean" in figures else ""]
            for row, line in zip(rows, figures["lines"], strict=True):
                row += ["skipped", "", ""] if "skipped" in line else speeds(line)
            notes.append(paragraphs(f"{name}. {errors(figures)}".strip(), skipped(figures["lines"])))
        caption = f"The {passes['Forward']['program']} program's attention:"
        return paragraphs(caption, table(headings, [*rows, mean]), *notes)

    return section


def decoding(run: Run) -> str:
    rows = [
        [shape_of(line), speed(1e6 * line["seconds"]), f"{line['bytes'] / line['seconds'] / 1e12:.2f}"]
        + ([line["rival"], speed(1e6 * line["rival_seconds"]), ratio(line["ratio"])] if line["rival"] else ["none"])
        for line in part(run, "attention/decoding")
    ]
    return table(("batch x heads x key heads x keys", "µs", "TB/s", "Rival", "Its µs", "Ratio"), rows)


def attention_memory(run: Run) -> str:
    rows = [
        [f"{line['tokens']:,}", *(f"{line[f'{of}_bytes'] / 2**20:.0f} MiB" for of in ("q", "forward", "backward"))]
        for line in part(run, "attention/extra_memory")
    ]
    return table(("Tokens", "`q` itself", "Forward", "Backward"), rows)


def row_op(op: str) -> Section:
    def section(run: Run) -> str:
        lines = part(run, f"{op}/lines")
        rows = [
            [
                shape_of(line) + line["case"].removeprefix(op).replace(" ", ", "),
                *(f"{line['terabytes_per_second']:.2f}", ratio(line["of_copy"]), ratio(line["of_compiled"])),
                *(f"{line['backward_ms']:.3f}", ratio(line["backward_ratio"]), error(line["error"])),
            ]
            for line in timed(lines)
        ]
        axes = "batch x heads x length x size" if op == "rotary" else "rows x width"
        headings = axes, "TB/s", "Of a copy", "Of `torch.compile`", "Backward ms", "Of `torch.compile`", "Error"
        return paragraphs(table(headings, rows), skipped(lines))

    return section


def host(run: Run) -> str:
    times = part(run, "matmul/host_seconds")
    rows = [[name, f"{each:.2f} s" if each > 1e-3 else f"{each * 1e6:.1f} µs"] for name, each in times.items()]
    return table(("`ops.matmul`", "Time"), rows)


# The summary, for the plot and the README


class Group(NamedTuple):
    name: str
    rival: str
    ratios: list[float]


def groups(run: Run) -> Iterator[Group]:
    """Those that have figures."""

    def group(name: str, rival: str, path: str, field: str = "ratio", cases: slice = slice(None)) -> Iterator[Group]:
        with suppress(NotMeasuredError):
            figures = part(run, path)
            lines = figures if isinstance(figures, list) else figures["lines"]
            # A backward time is a difference, which noise could make negative.
            if ratios := [line[field] for line in timed(lines[cases]) if (line[field] or 0) > 0]:
                yield Group(name, rival or figures["rival"], ratios)

    yield from group("`matmul`", "", "matmul/shapes", cases=slice(-2))
    yield from group("`matmul`, random shapes", "", "matmul/random_shapes")
    yield from group("`matmul`, odd vocabulary", "", "matmul/shapes", cases=slice(-2, None))
    yield from group("`matmul`, other types", "", "matmul/types")
    for name, key in (("row scales", "accurate"), ("fast sums", "fast"), ("block scales", "blocks")):
        yield from group(f"`scaled_matmul`, {name}", "`torch._scaled_mm`", f"scaled_matmul/{key}")
    with suppress(NotMeasuredError):
        rates = part(run, "quantize/terabytes_per_second")
        yield Group("`quantize`", "a copy", [rate / rates[_COPY] for name, rate in rates.items() if name != _COPY])
    yield from group("`syrk`", "`a @ a.T`", "syrk/full")
    yield from group("`syrk`, float32 and float64", "", "syrk/lower")
    yield from group("`attention`", "", "attention/forward")
    yield from group("`attention`, backward", "", "attention/backward")
    yield from group("`attention`, one query", "torch's fastest", "attention/decoding")
    for op in ROW_OPS:
        yield from group(f"`{op}`", "`torch.compile`", op, "of_compiled")
        yield from group(f"`{op}`, backward", "`torch.compile`", op, "backward_ratio")
    yield from group("`fft_conv`", "`torch.fft`", "fft_conv/forward")
    yield from group("`fft_conv`, both passes", "`torch.fft`", "fft_conv/forward and backward")
    yield from group("`linear_attention`", "", "linear_attention/forward")
    yield from group("`linear_attention`, both passes", "", "linear_attention_backward/both")


_HEADLINES = (
    *("`matmul`", "`matmul`, random shapes", "`matmul`, odd vocabulary", "`scaled_matmul`, row scales", "`syrk`"),
    *("`attention`", "`attention`, backward", "`layer_norm`", "`softmax`", "`fft_conv`", "`linear_attention`"),
)


def headlines(run: Run) -> str:
    rows = [
        [name, rival, str(len(ratios)), ratio(geometric_mean(ratios)), f"{ratio(min(ratios))} to {ratio(max(ratios))}"]
        for name, rival, ratios in groups(run)
        if name in _HEADLINES
    ]
    return table((f"Op, in {run['dtype']} or fp8", "Against", "Cases", "Mean ratio", "Range"), rows)


def plot(run: Run) -> str:
    """On no background, in colours that show on both white and black."""
    rows = list(groups(run))
    octaves = [log2(each) for row in rows for each in row.ratios]
    low, high = floor(min([-1, *octaves])), ceil(max([1, *octaves]))
    left, right, width, top, pitch = 345, 755, 820, 36, 20
    bottom = top + pitch * len(rows)
    grey, blue, orange = "#7a828b", "#3987e5", "#e0701f"

    def x(value: float) -> str:
        return f"{left + (right - left) * (log2(value) - low) / (high - low):.1f}"

    def text(at: object, y: int, words: str, anchor: str = "start") -> str:
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}">{escape(words.replace("`", ""))}</text>'

    marks = [text(8, 24, "op"), text(215, 24, "against"), text(width - 8, 24, "mean", "end")]
    for value in (2.0**octave for octave in range(low, high + 1)):
        weight = 'stroke-width="1.5"' if value == 1 else 'stroke-opacity="0.25"'
        marks.append(f'<path d="M{x(value)} {top - 5}V{bottom}" stroke="{grey}" {weight}/>')
        marks.append(text(x(value), 24, f"{value:g}", "middle"))
    for number, (name, rival, ratios) in enumerate(rows):
        y, mean = top + pitch * number + pitch // 2, geometric_mean(ratios)
        if number % 2 == 0:
            marks.append(f'<path d="M0 {y}H{width}" stroke="{grey}" stroke-width="{pitch}" stroke-opacity="0.08"/>')
        marks += [text(8, y + 4, name), text(215, y + 4, rival), text(width - 8, y + 4, ratio(mean), "end")]
        dots = "".join(f'<circle cx="{x(each)}" cy="{y}" r="3.5"/>' for each in ratios)
        marks.append(f'<g fill="{blue}" fill-opacity="0.6">{dots}</g>')
        marks.append(f'<path d="M{x(mean)} {y - 7}v14" stroke="{orange}" stroke-width="2.5"/>')
    caption = f"Our speed over the rival's, on {run['gpu']}. A dot is a case, and a bar their mean."
    marks.append(text(width // 2, bottom + 22, caption, "middle"))
    size = f'width="{width}" height="{bottom + 32}" viewBox="0 0 {width} {bottom + 32}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{grey}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *marks, "</svg>\n"])


SECTIONS: dict[str, Section] = {
    "headlines": headlines,
    "setting": setting,
    "plot": lambda run: f"![Each op's speed over its rival's]({Path(PLOT).name})",
    "matmul": comparison("matmul/shapes"),
    "random shapes": random_shapes,
    "types": comparison("matmul/types"),
    "fp8": several(
        {
            "With float32 sums:": comparison("scaled_matmul/accurate"),
            "With `fast_accum`:": comparison("scaled_matmul/fast"),
            "With block scales:": comparison("scaled_matmul/blocks"),
        }
    ),
    "quantize": quantize,
    "syrk": several(
        {"Both triangles:": comparison("syrk/full", "n x k"), "One triangle:": comparison("syrk/lower", "n x k")}
    ),
    "ladder": ladder,
    "attention": attention(),
    "decoding": decoding,
    "attention memory": attention_memory,
    "rows": several({f"`{op}`:": row_op(op) for op in ROW_OPS}),
    "fft_conv": several(
        {
            f"{key.capitalize()}:": comparison(f"fft_conv/{key}", "batch x channels x length")
            for key in ("forward", "forward and backward")
        }
    ),
    "linear attention": several(
        {
            "Forward:": comparison("linear_attention/forward", "batch x length x heads x size"),
            "With all four gradients:": comparison("linear_attention_backward/both", "batch x length x heads x size"),
        }
    ),
    "older programs": several({"`matmul`:": comparison("matmul/older_programs"), "": attention("_against_flash")}),
    "host": host,
}


def rewritten(run: Run, root: Path) -> dict[Path, str]:
    """Each file's new text."""
    pages = {root / name: (root / name).read_text(encoding="utf-8") for name in PAGES}
    marked = {match[2] for text in pages.values() for match in MARKED.finditer(text)}
    if odd := sorted(marked ^ SECTIONS.keys()):
        raise SystemExit(f"error: the pages' markers and this tool's sections differ in: {', '.join(odd)}.")

    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}\n{written(SECTIONS[match[2]], run)}\n\n{match[4]}"

    return {path: MARKED.sub(filled, text) for path, text in pages.items()} | {root / PLOT: plot(run)}


def read_run(file: Path, is_partial: bool) -> Run:
    try:
        run = json.loads(file.read_text())
    except (OSError, ValueError) as reason:
        raise SystemExit(f"error: {file} cannot be read as JSON: {reason}") from None
    if not isinstance(run, dict) or not run.keys() >= {"gpu", "sms", "target", "dtype", "driver_cuda"}:
        raise SystemExit(f"error: {file} was not written by this version of `tilewright bench --json`.")
    if (lacking := [op for op in OPS if op not in run or "failed" in run[op]]) and not is_partial:
        raise SystemExit(f"error: {file} has no figures for {', '.join(lacking)}. --partial writes the pages anyway.")
    return run


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", type=Path, help="what `tilewright bench --json` wrote")
    parser.add_argument("--partial", action="store_true", help="take a run that failed in part, or was cut short")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout whose pages to rewrite")
    options = parser.parse_args(arguments)
    if lacking := [name for name in PAGES if not (options.root / name).is_file()]:
        raise SystemExit(f"error: {options.root} has no {lacking[0]}.")
    for path, text in rewritten(read_run(options.figures, options.partial), options.root).items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
