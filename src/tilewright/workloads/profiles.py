"""What letting the next kernel start late gives, which is a true profile, and what it costs short kernels."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import tilewright as tw
from tilewright import ops
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Table, ratio_text, speed_text
from tilewright.harness.timing import check_error, device_seconds
from tilewright.kernels.gemm.epilogues import Epilogue
from tilewright.kernels.gemm.op import plan_matmul
from tilewright.runtime.options import LAUNCH_KEYWORDS
from tilewright.runtime.planning.running import run_planned


class Model(NamedTuple):
    name: str
    width: int
    head: int
    key_width: int
    hidden: int


LLAMA_1B, LLAMA_8B = Model("Llama-1B", 2048, 64, 512, 8192), Model("Llama-8B", 4096, 128, 1024, 14336)
TRAINED = (LLAMA_1B, 1024), (LLAMA_1B, 4096), (LLAMA_8B, 4096)  # each with its tokens
DECODED = [(model, rows) for model in (LLAMA_1B, LLAMA_8B) for rows in (1, 4, 16)]
_STEPS, _ROUNDS = 2, 3
_HEAD_START_CYCLES = 60_000_000  # about 30 ms, in which the host queues all the steps, also under the profiler
_LAYERS, _PRODUCTS = 2, 32  # the weights of two layers are several times an L2
_SHORT_REST_SECONDS = 0.005  # decoding draws little power


def _weight(torch: Any, outputs: int, inputs: int) -> Any:
    return torch.randn(outputs, inputs, device="cuda", dtype=getattr(torch, sixteen_bit_type(torch))) * inputs**-0.5


def _error(found: Any, expected: Any) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def training_steps(torch: Any, model: Model, tokens: int) -> list[Callable[[], Sequence[Any]]]:
    """Ours and torch's. Each runs a layer forward and backward, and gives its gradients."""
    functional, (_, width, head, key_width, hidden) = torch.nn.functional, model
    shapes = (width, width), (key_width, width), (key_width, width), (width, width), (hidden, width), (width, hidden)
    x, d_out = (_weight(torch, tokens, width)[None] * width**0.5 for _ in range(2))
    gains = [torch.ones_like(x[0, 0]) for _ in range(2)]
    leaves = [each.requires_grad_() for each in (x, *gains, *(_weight(torch, *shape) for shape in shapes))]

    def step(norm: Any, linear: Any, attention: Any) -> Sequence[Any]:
        x, first_gain, second_gain, *of_heads, of_output, up, down = leaves
        normed = norm(x, (width,), first_gain, 1e-5)
        q, k, v = (linear(normed, each).unflatten(-1, (-1, head)).transpose(1, 2) for each in of_heads)
        mixed = attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        normed = norm(x + linear(mixed, of_output), (width,), second_gain, 1e-5)
        return torch.autograd.grad(linear(functional.silu(linear(normed, up)), down), leaves, d_out)  # type: ignore[no-any-return]

    return [
        lambda: step(ops.rms_norm, lambda x, weight: ops.matmul(x, weight.T), ops.attention),
        lambda: step(functional.rms_norm, functional.linear, functional.scaled_dot_product_attention),
    ]


def _true_seconds(torch: Any, step: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_STEPS):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _STEPS


def profiled_seconds(torch: Any, step: Callable[[], object]) -> float:
    """The sum of the kernels' times in one step, when each is queued well before its turn."""
    with warnings.catch_warnings(action="ignore"):  # that a second cycle would clear the events
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _true_seconds(torch, step)
        kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return float(sum(each.device_time for each in kernels if "spin_kernel" not in each.name)) / 1e6 / _STEPS


def _profile_row(torch: Any, model: Model, tokens: int) -> list[str]:
    ours, theirs = training_steps(torch, model, tokens)
    found = ours()
    with trying_rival(torch):
        expected = theirs()
    check_error(max(map(_error, found, expected)), 0.05, f"A gradient of {model.name}'s layer")
    del found, expected
    cells = [f"{model.name}, {tokens:,} tokens"]
    for step in (ours, theirs):
        rounds = [(_true_seconds(torch, step), profiled_seconds(torch, step)) for _ in range(_ROUNDS)]
        true, profiled = map(median, zip(*rounds, strict=True))
        cells += [f"{true * 1e3:.2f}", f"{profiled * 1e3:.2f}", ratio_text(profiled / true)]
    return cells


class _AllowingAtEachTile(Epilogue):
    def prefetch(self, *arguments: Any) -> None:
        tw.allow_next_kernel()
        super().prefetch(*arguments)


@tw.kernel
def allowing_next_first(arguments: tuple[Any, ...], *, function: Any, constants: tuple[tuple[str, Any], ...]) -> None:
    given = dict(constants)
    if given.get("prefetched"):  # it places its own wait for the kernel before, which must come first
        given["epilogue"] = _AllowingAtEachTile(**vars(given["epilogue"]))
    else:
        tw.allow_next_kernel()
    function(*arguments, **given)


class _AllowingNextFirst:
    """A plan, each of whose kernels lets the next one start as soon as it has started itself."""

    def __init__(self, plan: Any) -> None:
        self._plan = plan

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plan, name)

    def launch(self, kernel: Any, /, *arguments: Any, **keywords: Any) -> None:
        constants = kernel._defaults | keywords
        how = {name: constants.pop(name) for name in LAUNCH_KEYWORDS if name in constants}
        self._plan.launch(
            allowing_next_first, arguments, function=kernel.__wrapped__, constants=tuple(constants.items()), **how
        )


def _plan_early_matmul(plan: Any, given: dict[str, Any]) -> None:
    plan_matmul(_AllowingNextFirst(plan), given)  # type: ignore[arg-type]


def early_matmul(a: Any, b: Any) -> Any:
    """`ops.matmul`'s own kernels, but for where they allow the next."""
    return run_planned("matmul", _plan_early_matmul, {"a": a, "b": b, "bias": None, "out": None})[0]


def decoding_operands(torch: Any, model: Model, rows: int) -> list[tuple[Any, Any]]:
    """Those of each layer's four products."""
    _, width, _, key_width, hidden = model
    shapes = (width + 2 * key_width, width), (width, width), (2 * hidden, width), (width, hidden)
    return [(_weight(torch, rows, k) * k**0.5, _weight(torch, n, k).T) for n, k in shapes * _LAYERS]


def _decoding_row(torch: Any, model: Model, rows: int) -> list[str]:
    operands, products = decoding_operands(torch, model, rows), (ops.matmul, early_matmul, torch.matmul)
    for a, b in operands[: len(operands) // _LAYERS]:
        exact = a.double() @ b.double()
        for product in products[:2]:
            check_error(_error(product(a, b), exact), 0.005, f"A product of {model.name}'s")

    def chain(product: Any) -> Callable[[int], object]:
        return lambda call: product(*operands[call % len(operands)])

    late, early, rival = device_seconds(torch, list(map(chain, products)), _PRODUCTS, rest_seconds=_SHORT_REST_SECONDS)
    times = (speed_text(seconds * 1e6 * len(operands) / _LAYERS) for seconds in (late, early, rival))
    return [f"{model.name}, m = {rows}", *times, f"{late / early - 1:+.1%}", ratio_text(rival / late)]


def _table(torch: Any, title: str, headings: Sequence[str], row: Any, cases: Sequence[tuple[Model, int]]) -> Table:
    lines = [or_skipped(torch, (case[1],), case[0].name, partial(row, torch, *case)) for case in cases]
    return Table(title, headings, [line for line in lines if not isinstance(line, Skipped)], skips_in(lines))


def bench_profiles(torch: Any) -> Iterator[Table]:
    title = "A layer's norms, products and attention, forward and backward, by CUDA events and by torch.profiler"
    headings = ["Case", "True, ms", "Sum of kernels", "Ratio", "torch's ops, ms", "Their sum", "Their ratio"]
    yield _table(torch, title, headings, _profile_row, TRAINED)
    title = "A layer's four products in decoding, in a graph, beside the same kernels allowing the next at their start"
    headings = ["Case", "Ours, µs", "Allowing at the start", "cuBLAS", "Time lost", "Ratio to cuBLAS"]
    yield _table(torch, title, headings, _decoding_row, DECODED)
