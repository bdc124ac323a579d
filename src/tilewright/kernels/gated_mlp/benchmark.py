"""Both passes of a dense model's MLP, against cuBLAS around torch.compile's activation, or around Liger's."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import or_skipped
from tilewright.harness.tables import Table
from tilewright.harness.training import CHECKED_ROWS, Function, Race, gradient_of_first, installed, race, table_of_races
from tilewright.kernels.gated_mlp.op import gated_mlp
from tilewright.kernels.gated_mlp.reference import FP8_ERROR, plain_mlp

CASES = {  # tokens, hidden and inner
    "Llama-3.2-1B": ((16384, 2048, 8192), "swiglu"),
    "Qwen2.5-7B": ((8192, 3584, 18944), "swiglu"),
    "Gemma-2-2B": ((6000, 2304, 9216), "geglu_tanh"),
    "SmolLM2-135M": ((32768, 576, 1536), "swiglu"),
}
_LIGER = "liger_kernel.transformers.functional"


def _layers(torch: Any, activation: str, fp8: bool) -> dict[str, Function]:
    torch.compiler.reset()
    layers = {
        "ours": partial(gated_mlp, activation=activation, fp8=fp8),
        "torch.compile": torch.compile(partial(plain_mlp, activation=activation), dynamic=False),
    }
    if liger := installed(_LIGER):
        gate = getattr(liger, f"liger_{activation.removesuffix('_tanh')}")
        layers["Liger"] = lambda x, w_gate, w_up, w_down: gate(x @ w_gate.T, x @ w_up.T) @ w_down.T
    return layers


def _measure(torch: Any, case: str, fp8: bool) -> Race:
    (tokens, hidden, inner), activation = CASES[case]
    random = partial(torch.randn, dtype=getattr(torch, sixteen_bit_type(torch)), device="cuda")
    x, d_out = random(2, tokens, hidden)
    weights = [random(*shape) * 0.02 for shape in ((inner, hidden), (inner, hidden), (hidden, inner))]
    first_rows = [x[:CHECKED_ROWS].double()], d_out[:CHECKED_ROWS].double()
    exact = gradient_of_first(torch, lambda rows: plain_mlp(rows, *weights, activation=activation), *first_rows)
    steps = {
        name: partial(gradient_of_first, torch, layer, (x, *weights), d_out)
        for name, layer in _layers(torch, activation, fp8).items()
    }
    return race(torch, CASES[case][0], case, steps, exact, FP8_ERROR if fp8 else torch.finfo(x.dtype).eps)


def bench_mlp(torch: Any, fp8: bool = False) -> Iterator[Table]:
    suffix = " in fp8" * fp8
    races = [or_skipped(torch, shape, case, partial(_measure, torch, case, fp8)) for case, (shape, _) in CASES.items()]
    title = f"Both passes, as tokens x hidden x inner{'. Ours is in fp8, and the rivals in 16 bits' * fp8}"
    yield table_of_races(title, f"`gated_mlp`{suffix}, both passes", races)


BENCHMARKS = {"gated_mlp": bench_mlp, "gated_mlp_fp8": partial(bench_mlp, fp8=True)}
