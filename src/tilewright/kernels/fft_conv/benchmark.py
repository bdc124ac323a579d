"""fft_conv against `torch.fft` in float32. Both sides transform the filter in every call."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log2
from typing import Any

from tilewright.harness.comparisons import Line, compare, table_of
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.tables import Table
from tilewright.kernels.fft_conv.op import fft_conv

SHAPES = [(16, 1024, 1024), (16, 1024, 4096)]
POWERS_OF_TWO = [(16, min(1024, 2**22 // 2**power), 2**power) for power in range(17)]
OTHER_SHAPES = [(4096, 256, 24), (3, 500, 14113), (5, 200, 40000), (1, 768, 65536)]
_ALLOWED_ERROR = 1e-2


def by_torch_fft(torch: Any, dtype: Any, u: Any, kernel: Any, *, causal: bool) -> Any:
    """Worked out in `dtype`, and given in that of `u`. The taps are at most the length."""
    length = u.shape[-1]
    size = 2 * length if causal else length
    product = torch.fft.rfft(u.to(dtype), size) * torch.fft.rfft(kernel.to(dtype), size)
    return torch.fft.irfft(product, size)[..., :length].to(u.dtype)


def with_gradients(torch: Any, convolve: Callable[..., Any], u: Any, kernel: Any, gradient: Any) -> list[Any]:
    inputs = [each.detach().requires_grad_() for each in (u, kernel)]
    out = convolve(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, gradient)]


def bench_fft_conv(torch: Any) -> Iterator[Table]:
    for name, is_training in (("`fft_conv`", False), ("`fft_conv`, both passes", True)):
        lines = [_measure(torch, shape, causal, is_training) for causal in (False, True) for shape in SHAPES]
        yield table_of(f"{name}, as batch x channels x length", "`torch.fft`", lines, name)
        lines = [_measure(torch, shape, True, is_training) for shape in POWERS_OF_TWO + OTHER_SHAPES]
        yield table_of(f"{name}, at every power of two and some other shapes", "`torch.fft`", lines)


def _measure(torch: Any, shape: tuple[int, int, int], causal: bool, is_training: bool) -> Line:
    (batch, channels, length), dtype = shape, sixteen_bit_type(torch)
    shapes = (shape, (channels, length), shape)[: 2 + is_training]
    size, transforms = length * (1 + causal), (2 * batch + 1) * channels * (1 + is_training)

    def run(convolve: Callable[..., Any], *inputs: Any) -> list[Any]:
        convolve = partial(convolve, causal=causal)
        return with_gradients(torch, convolve, *inputs) if is_training else [convolve(*inputs)]

    return compare(
        torch,
        shape,
        f"{dtype}, {'causal' if causal else 'circular'}",
        inputs=lambda: [torch.randn(each, dtype=getattr(torch, dtype), device="cuda") for each in shapes],
        ours=partial(run, fft_conv),
        rival=partial(run, partial(by_torch_fft, torch, torch.float32)),
        exact=lambda *inputs: run(partial(by_torch_fft, torch, torch.float64), *(x.double() for x in inputs)),
        allowed_error=_ALLOWED_ERROR,
        flops=transforms * 2.5 * size * log2(size),
        checked=lambda results: torch.cat([result.flatten() for result in results]),
    )


BENCHMARKS = {"fft_conv": bench_fft_conv}
