"""paged_attention against the fastest of FlashInfer's kernels, where that is installed, and against unpaged cuDNN."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, speed_text
from tilewright.harness.timing import check_error, device_seconds
from tilewright.kernels.attention.rivals import decoders
from tilewright.kernels.paged_attention.append_op import append_paged_kv
from tilewright.kernels.paged_attention.op import paged_attention
from tilewright.kernels.paged_attention.rivals import Call, flashinfer_kernels
from tilewright.kernels.paged_attention.samples import LATENT, ROTARY, Sample, Step

_RIVALS = "FlashInfer", "unpaged cuDNN"
_CALLS = 8  # of a turn; one cache is larger than the L2


def _ragged(count: int, mean: int) -> list[int]:
    """Spread evenly from a quarter of the mean to seven quarters, in a fixed shuffled order."""
    return [mean // 4 + round(1.5 * mean * (i * 37 % count) / (count - 1)) for i in range(count)]


_DECODING = {
    "64 ragged x 2048": Step(_ragged(64, 2048)),
    "4 x 32768": Step([32768] * 4),
    "200 ragged x 700, 28 heads on 4": Step(_ragged(200, 700), heads=28, key_heads=4),
    "1 x 100000, size 64": Step([100000], heads=64, size=64),
}
STEPS = {
    "decoding": _DECODING | {"64 ragged x 2048, pages of 1": Step(_ragged(64, 2048), page_size=1)},
    "fp8 cache": {name: step._replace(is_fp8=True) for name, step in _DECODING.items()},
    "mixed": {
        "1024 queries of 4096, and 64 decoding": Step([4096, *_ragged(64, 2048)], [1024] + [1] * 64),
        "a prompt of 3000, and 20 decoding": Step([3000, *_ragged(20, 5000)], [3000] + [1] * 20),
        "2048 queries of 32768": Step([32768], [2048], 8, 2),
        "4 queries each, 32 ragged x 4096": Step(_ragged(32, 4096), [4] * 32),
    },
    "MLA": {
        f"{name}, {heads} heads": Step(lengths, None, heads, 1, LATENT + ROTARY, 64)
        for name, lengths in (("64 x 4096", [4096] * 64), ("24 ragged x 9000", _ragged(24, 9000)))
        for heads in (128, 16)
    },
}


def _checked(torch: Any, sample: Sample, call: Call, what: str, roundings: float = 1) -> float:
    """The error of the first and the last sequence."""
    out, errors = call(), []
    for sequence in {0, len(sample.step.lengths) - 1}:
        exact = sample.exact(torch, sequence)
        errors.append(float((out[sample.rows_of(sequence)].double() - exact).norm() / exact.norm()))
    check_error(max(errors), roundings * torch.finfo(sample.q.dtype).eps, what)
    return max(errors)


def _flashinfer(torch: Any, sample: Sample, name: str) -> list[Call | Skipped]:
    def ready(build: Callable[[], Call]) -> Call:
        with trying_rival(torch):  # one that is wrong is left out too; some round the weights to fp8
            _checked(torch, sample, call := build(), "It", 8)
        return call

    if not importlib.util.find_spec("flashinfer"):
        return []
    builds = flashinfer_kernels(torch, importlib.import_module("flashinfer"), sample)
    return [or_skipped(torch, (), f"a kernel of FlashInfer's for {name}", partial(ready, build)) for build in builds]


def _cudnn(torch: Any, sample: Sample) -> list[Call]:
    """On as many keys, in sequences of one length, and in 16 bits."""
    step, q = sample.step, sample.q
    if step.queries or step.is_latent:
        return []
    shape = 2, len(q), step.key_heads, sum(step.lengths) // len(q), step.size
    found = decoders(torch, q[:, :, None], *torch.randn(shape, dtype=q.dtype, device="cuda"))
    return [found["cuDNN"]] if "cuDNN" in found else []


def _row(torch: Any, name: str, step: Step, notes: list[str], ratios: dict[str, list[float]]) -> list[str]:
    sample = Sample.of(torch, step, getattr(torch, sixteen_bit_type(torch)), "cuda")
    ours = [
        partial(paged_attention, *sample.arrays, query_offsets=sample.offsets, batch_invariant=on)
        for on in (False, True)
    ]
    error = max(_checked(torch, sample, call, f"paged_attention of {name}") for call in ours)
    tried = _flashinfer(torch, sample, name)
    notes += skips_in(tried)
    groups = [[call for call in tried if not isinstance(call, Skipped)], _cudnn(torch, sample)]
    calls = [lambda _, call=call: call() for call in (*ours, *groups[0], *groups[1])]
    own, invariant, *theirs = device_seconds(torch, calls, _CALLS)
    read = sum(step.lengths) * step.key_heads * step.size * sample.k_cache.itemsize * (1 if step.is_latent else 2)
    cells = [name, speed_text(own * 1e6), f"{read / own / 1e12:.2f}", error_text(error), speed_text(invariant * 1e6)]
    for rival, seconds in zip(_RIVALS, (theirs[: len(groups[0])], theirs[len(groups[0]) :]), strict=True):
        ratios[rival] += [min(seconds) / own] if seconds else []
        cells += [speed_text(min(seconds) * 1e6), ratio_text(min(seconds) / own)] if seconds else ["", ""]
    return cells


def _appending(torch: Any, tokens: int) -> list[str]:
    sample = Sample.of(torch, Step([tokens], [tokens]), getattr(torch, sixteen_bit_type(torch)), "cuda")
    k, v = torch.randn(2, tokens, *sample.k_cache.shape[2:], dtype=sample.q.dtype, device="cuda")
    cos, sin = torch.randn(2, tokens, k.shape[2] // 2, device="cuda")
    options = {"query_offsets": sample.offsets, "cos": cos, "sin": sin, "q": sample.q}
    ours = partial(append_paged_kv, k, v, *sample.arrays[1:], **options)
    ours()
    a, b = k.double().chunk(2, -1)
    exact = torch.cat([a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]], -1)
    error = float((sample.k_cache[sample.table[0].long()].flatten(0, 1) - exact).norm() / exact.norm())
    check_error(error, torch.finfo(k.dtype).eps, "append_paged_kv")
    source = torch.cat([sample.q, k, v], 1)
    own, copy = device_seconds(torch, [lambda _: ours(), lambda _: source.clone()], _CALLS)
    return [f"{tokens:,}", speed_text(own * 1e6), speed_text(copy * 1e6), ratio_text(copy / own), error_text(error)]


def bench_paged_attention(torch: Any) -> Iterator[Table | Skipped]:
    if not importlib.util.find_spec("flashinfer"):
        yield Skipped((), "FlashInfer", "it is not installed. Run: pip install flashinfer-python")
    headings = (
        "Case",
        "µs",
        "TB/s",
        "Error",
        "Batch-invariant µs",
        *(x for name in _RIVALS for x in (f"{name} µs", "Ratio")),
    )
    for kind, steps in STEPS.items():
        notes, ratios = list[str](), {rival: list[float]() for rival in _RIVALS}
        lines = [
            or_skipped(torch, (), name, partial(_row, torch, name, step, notes, ratios)) for name, step in steps.items()
        ]
        rows, title = [line for line in lines if not isinstance(line, Skipped)], f"`paged_attention`, {kind}"
        summary = [Ratios(title, rival, found) for rival, found in ratios.items() if found]
        yield Table(title, headings, rows, notes + skips_in(lines), summary[:1])
    title = "`append_paged_kv`, which also turns the queries, against a copy of as many bytes"
    yield Table(title, ("Tokens", "µs", "A copy's µs", "Ratio", "Error"), [_appending(torch, n) for n in (64, 8192)])


BENCHMARKS = {"paged_attention": bench_paged_attention}
