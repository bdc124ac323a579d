"""Qwen3-30B-A3B's layer against `torch._grouped_mm`, with its activation and its combine under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from tilewright.harness.comparisons import Line, compare, table_of
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.tables import Table
from tilewright.kernels.grouped_gemm.samples import ROUTINGS, routed
from tilewright.kernels.moe.op import moe
from tilewright.kernels.moe.reference import exact_moe

Function = Callable[..., Any]
_CHECKED_TOKENS = 256


class Sizes(NamedTuple):
    tokens: int
    hidden: int = 2048
    inner: int = 768
    experts: int = 128
    top: int = 8


TRAINING, DECODING = Sizes(16384), Sizes(16)
OTHERS = Sizes(512), Sizes(8192, 2880, 2880, 32, 4), Sizes(8192, 2048, 512, 512, 10)  # gpt-oss-20b's, and Qwen3-Next's


def torch_layer(torch: Any) -> Function:
    def swiglu(both: Any) -> Any:
        gate, up = both.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    def weighted_sum(outputs: Any, rows: Any, weights: Any) -> Any:
        return (outputs[rows].float() * weights[..., None]).sum(1).to(outputs.dtype)

    torch.compiler.reset()  # or past its limit of shapes, it would run them uncompiled
    activate, combine = (torch.compile(function, dynamic=False) for function in (swiglu, weighted_sum))

    def layer(x: Any, w_up: Any, w_down: Any, experts: Any, weights: Any) -> Any:
        in_order, order = experts.flatten().sort()
        numbers = torch.arange(len(w_up), dtype=experts.dtype, device=x.device)
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        both = torch._grouped_mm(x.index_select(0, order // experts.shape[1]), w_up.mT, ends)
        return combine(torch._grouped_mm(activate(both), w_down.mT, ends), rows.view(experts.shape), weights)

    return layer


def layer_inputs(torch: Any, sizes: Sizes, routing: str) -> list[Any]:
    """Those of `moe`, and then the output's gradient."""
    tokens, hidden, inner, count, top = sizes
    random = partial(torch.randn, dtype=getattr(torch, sixteen_bit_type(torch)), device="cuda")
    matrices = random(count, 2 * inner, hidden) * 0.02, random(count, hidden, inner) * 0.02
    experts, weights = routed(torch, tokens, count, top, routing, "cuda"), random(tokens, top).softmax(1)
    return [random(tokens, hidden), *matrices, experts, weights, random(tokens, hidden)]


def forward(torch: Any, layer: Function, *inputs: Any) -> Any:
    return layer(*inputs[:5])


def both_passes(torch: Any, layer: Function, *inputs: Any) -> Any:
    """Works out all four gradients, and gives that of `x`."""
    x, w_up, w_down, weights = leaves = [inputs[i].detach().requires_grad_() for i in (0, 1, 2, 4)]
    return torch.autograd.grad(layer(x, w_up, w_down, inputs[3], weights), leaves, inputs[5])[0]


def _exact(torch: Any, run: Function, *inputs: Any) -> Any:
    """A token's output and gradient depend on no other, so the first few will do."""
    x, experts, weights, d_out = (inputs[i][:_CHECKED_TOKENS] for i in (0, 3, 4, 5))
    return run(torch, exact_moe, x.double(), *inputs[1:3], experts, weights, d_out.double())


def _measure(torch: Any, run: Function, sizes: Sizes, routing: str) -> Line:
    dtype, passes = sixteen_bit_type(torch), 3 if run is both_passes else 1
    return compare(
        torch,
        sizes,
        f"{dtype}, {routing}",
        inputs=partial(layer_inputs, torch, sizes, routing),
        ours=partial(run, torch, moe),
        rival=partial(run, torch, torch_layer(torch)),
        exact=partial(_exact, torch, run),
        checked=lambda result: result[:_CHECKED_TOKENS],
        allowed_error=torch.finfo(getattr(torch, dtype)).eps,
        flops=passes * 6 * sizes.tokens * sizes.top * sizes.hidden * sizes.inner,
    )


def bench_moe(torch: Any, with_gradients: bool = False) -> Iterator[Table]:
    cases = [(TRAINING, routing) for routing in ROUTINGS]
    cases += [(sizes, "even") for sizes in (OTHERS[1:] if with_gradients else (DECODING, *OTHERS))]
    lines = [_measure(torch, both_passes if with_gradients else forward, *case) for case in cases]
    name = "`moe`" + ", both passes" * with_gradients
    yield table_of(f"{name}, as tokens x hidden x inner x experts x top", "torch", lines, name)


BENCHMARKS = {"moe": bench_moe, "moe_backward": partial(bench_moe, with_gradients=True)}
