"""The time and the memory of a training step, forward and backward."""

import gc
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.harness.gpu import native_target, sixteen_bit_type
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, speed_text
from tilewright.harness.timing import check_error, in_turns
from tilewright.models.acceleration.benchmarks import contenders
from tilewright.models.acceleration.benchmarks.contenders import COMPILED, IN_FP8, LIGER, OURS, SHAPES, STOCK, Contender
from tilewright.models.batches import LENGTH, ROWS, batches_of, seconds_of

_ROUNDS = 3  # a step is a quarter of a second, which is long enough to be steady
_FIRST_WITH_FP8 = 89
# Of the first layer's gradient, which has come through every rounding and every router. An unrelated one has 1.4.
_ALLOWED = {OURS: 0.2, IN_FP8: 0.7}
_HEADINGS = "Case", "With", "ms", "Peak GiB", "Ratio", "Gradient's difference from stock's"


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int
    error: float


def measured(torch: Any, field: dict[str, Contender], stock: Any, batch: dict[str, Any]) -> dict[str, Figures]:
    weight, errors, peaks = stock.model.layers[0].self_attn.v_proj.weight, {}, {}
    Contender(stock).step(batch)
    exact = weight.grad.double()
    for name, each in field.items():
        each.step(batch)
        errors[name] = float((weight.grad - exact).norm() / exact.norm())
        if name in _ALLOWED:
            check_error(errors[name], _ALLOWED[name], f"The gradient with {name}")

    def turn(name: str) -> float:
        stock.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        seconds = seconds_of(torch, partial(field[name].step, batch))
        peaks[name] = torch.cuda.max_memory_allocated()
        return seconds

    times = in_turns([partial(turn, name) for name in field], _ROUNDS)
    return {name: Figures(seconds, peaks[name], errors[name]) for name, seconds in zip(field, times, strict=True)}


def _race(torch: Any, shape: str, names: Sequence[str], kinds: Sequence[str]) -> Iterator[Table | Skipped]:
    if LIGER in names and not contenders.has_liger():
        yield Skipped((), f"Liger for {shape}", "it is not installed. Run: pip install liger-kernel")
        names = list(dict.fromkeys(STOCK if name == LIGER else name for name in names))
    names = [name for name in names if name != IN_FP8 or native_target(torch).capability >= _FIRST_WITH_FP8]
    torch.compiler.reset()  # which, with its cycles, would keep the last model in the GPU's memory
    gc.collect()
    stock = contenders.stock_model(torch, SHAPES[shape], getattr(torch, sixteen_bit_type(torch)))
    field = {name: contenders.contender(torch, name, stock) for name in names}
    batches = {kind: batch for kind, batch in batches_of(torch, stock.config.vocab_size).items() if kind in kinds}
    contenders.build_kernels(torch, [field[name].model for name in names if name in _ALLOWED], [*batches.values()])
    rows, ratios = [], dict[str, list[float]]()
    rivals = [name for name in names if name in (LIGER, COMPILED)] or [STOCK]
    for kind, batch in batches.items():
        found = measured(torch, field, stock, batch)
        best = min(found[name].seconds for name in rivals)
        for name, (seconds, peak, error) in found.items():
            ratios.setdefault(name, []).append(best / seconds)
            figures = speed_text(seconds * 1e3), f"{peak / 2**30:.1f}", ratio_text(best / seconds), error_text(error)
            rows.append([f"{shape}, {kind}", name, *figures])
    rival = f"the faster of {' and '.join(rivals)}" if len(rivals) > 1 else rivals[0]
    case = shape if len(kinds) == 1 else "padded and packed batches"
    summary = [Ratios(f"{name}: {case}", rival, ratios[name]) for name in names if name in _ALLOWED]
    note = f"The ratio is a row's speed over that of {rival}. Memory includes the weights and their gradients."
    yield Table(f"A training step of {shape}, on {ROWS} x {LENGTH} tokens", _HEADINGS, rows, [note], summary)


def bench_llama(torch: Any) -> Iterator[Table | Skipped]:
    yield from _race(torch, next(iter(SHAPES)), (OURS, IN_FP8, LIGER, COMPILED, STOCK), ["dense"])


def bench_batches(torch: Any) -> Iterator[Table | Skipped]:
    """Without torch.compile, which would compile again for each, and then give the same mask to the same attention."""
    yield from _race(torch, next(iter(SHAPES)), (OURS, LIGER), ["padded on the right", "packed, by position ids"])


def bench_families(torch: Any) -> Iterator[Table | Skipped]:
    for shape in list(SHAPES)[1:]:
        yield from _race(torch, shape, (OURS, LIGER, COMPILED), ["dense"])
