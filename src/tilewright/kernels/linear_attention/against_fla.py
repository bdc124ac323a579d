"""Times a recurrent layer against its like in the optional package fla-core."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.harness.comparisons import Comparison, Line, compare, table_of
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, trying_rival
from tilewright.harness.tables import Table
from tilewright.harness.timing import check_error, device_seconds

Shape = tuple[int, int, int, int]  # batch, length, heads and size, as fla and most models have their tensors
Function = Callable[..., Any]

_CHECKED_TOKENS = 512  # of the gradients: float64 autograd keeps a state for each


class Layer(NamedTuple):
    title: str
    ours: Function
    exact: Function
    rival: str  # its module in `fla.ops`
    shapes: Sequence[Shape] = (8, 4096, 16, 128), (1, 32768, 16, 128), (3, 5000, 32, 128), (16, 2000, 12, 64)
    has_beta: bool = False
    decays_by_channel: bool = False


def bench_layer(layer: Layer, torch: Any, backward: bool = False) -> Iterator[Table | Skipped]:
    try:
        peer = getattr(importlib.import_module(f"fla.ops.{layer.rival}"), f"chunk_{layer.rival}")
    except ImportError as error:
        yield Skipped((), layer.title, f"its rival cannot be imported ({error}). Run: pip install fla-core")
        return
    measure = partial(
        measure_backward if backward else measure_forward, torch, layer, lambda *x: peer(*x, scale=1.0)[0]
    )
    # The yardstick is fla's forward pass, since it refuses its backward one on Hopper with Triton 3.4 to 3.7.0.
    name, rival = (f"{layer.title}, backward pass", "fla's forward pass") if backward else (layer.title, "fla")
    lines = [measure(shape) for shape in layer.shapes]
    yield table_of(f"{name}, as batch x length x heads x size", rival, lines, "" if backward else name)


def random_inputs(torch: Any, layer: Layer, shape: Shape) -> list[Any]:
    dtype, functional = getattr(torch, sixteen_bit_type(torch)), torch.nn.functional
    q, k = (functional.normalize(torch.randn(shape, device="cuda"), dim=-1).to(dtype) for _ in range(2))
    log_decay = functional.logsigmoid(torch.randn(shape if layer.decays_by_channel else shape[:3], device="cuda") + 4)
    beta = [torch.randn(shape[:3], device="cuda").sigmoid().to(dtype)] if layer.has_beta else []
    return [q, k, torch.randn(shape, device="cuda").to(dtype), log_decay, *beta]


def on_tokens_first(function: Function) -> Function:
    return lambda *inputs: function(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _exact(layer: Layer) -> Function:
    return on_tokens_first(lambda *inputs: layer.exact(*inputs)[0])


def _flops(layer: Layer, shape: Shape) -> int:
    batch, length, heads, size = shape
    return (6 if layer.has_beta else 4) * batch * length * heads * size * size


def measure_forward(torch: Any, layer: Layer, rival: Function, shape: Shape) -> Line:
    dtype = sixteen_bit_type(torch)
    return compare(
        torch,
        shape,
        dtype,
        inputs=partial(random_inputs, torch, layer, shape),
        ours=on_tokens_first(layer.ours),
        rival=rival,
        exact=_exact(layer),
        allowed_error=torch.finfo(getattr(torch, dtype)).eps,
        flops=_flops(layer, shape),
    )


def measure_backward(torch: Any, layer: Layer, rival: Function, shape: Shape) -> Line:
    """Our time is that of both passes, less the forward one's. Our error is that of the worst gradient."""
    dtype, ours = sixteen_bit_type(torch), on_tokens_first(layer.ours)

    def gradients(function: Function, inputs: list[Any], d_out: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, d_out)

    def error_of(found: Any, exact: Any) -> float:
        return float((found[:1, :_CHECKED_TOKENS] - exact).norm() / exact.norm())

    def measure() -> Comparison:
        inputs = random_inputs(torch, layer, shape)
        d_out = torch.randn_like(inputs[2])
        early = d_out.clone()
        early[:, _CHECKED_TOKENS:] = 0
        *start, d_start = (x[:1, :_CHECKED_TOKENS].double() for x in (*inputs, d_out))
        error = max(map(error_of, gradients(ours, inputs, early), gradients(_exact(layer), start, d_start)))
        check_error(error, torch.finfo(d_out.dtype).eps, f"{dtype} at {shape}")
        with trying_rival(torch):
            rival_error = error_of(rival(*inputs), _exact(layer)(*start))
        calls = [lambda _: gradients(ours, inputs, d_out), lambda _: ours(*inputs), lambda _: rival(*inputs)]
        both, forward, theirs = device_seconds(torch, calls, 2)
        tera = _flops(layer, shape) / 1e12
        speeds = 2 * tera / (both - forward), tera / theirs, theirs / (both - forward)
        return Comparison(shape, dtype, *speeds, error, rival_error)

    return or_skipped(torch, shape, dtype, measure)


def both_passes_of(layers: Mapping[str, Layer]) -> dict[str, Callable[[Any], Iterator[Table | Skipped]]]:
    return {
        name + "_backward" * backward: partial(bench_layer, layer, backward=backward)
        for name, layer in layers.items()
        for backward in (False, True)
    }
