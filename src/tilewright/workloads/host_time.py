"""What an eager call costs the host beside torch's own: repeated, for a size never seen, and recording a gradient."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright import ops
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Table, ratio_text
from tilewright.harness.timing import TURNS, in_turns
from tilewright.runtime.builds import background

_MOST_TOKENS = 8192
_CALLS = 100  # in a turn: few enough that the host never waits for room in the GPU's queue
_EARLIER_SIZES = 1000  # after which most ways through the planner are recorded
_REPEATED_TOKENS = 128


class _Case(NamedTuple):
    name: str
    arguments: Callable[[int], tuple[Any, ...]]  # for a number of tokens
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    has_gradient: bool = False


def _cases(torch: Any) -> list[_Case]:
    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=getattr(torch, sixteen_bit_type(torch)), device="cuda")

    def product_of_any_sizes(m: int) -> tuple[Any, Any]:
        n, k = (8 * random.Random(m + side).randint(32, 512) for side in (0, _MOST_TOKENS))
        return x.view(-1)[: m * k].view(m, k), w.view(-1)[: n * k].view(n, k).T

    def keys_and_values(tokens: int) -> list[Any]:
        return [each.view(-1)[: 8 * tokens * 128].view(1, 8, tokens, 128) for each in (k, v)]

    functional, x, w = torch.nn.functional, normal(_MOST_TOKENS, 4096), normal(4096, 4096)
    q, k, v = (normal(1, heads, _MOST_TOKENS, 128) for heads in (32, 8, 8))
    ours, flash = (partial(each, enable_gqa=True) for each in (ops.attention, functional.scaled_dot_product_attention))
    causal = partial(ours, is_causal=True), partial(flash, is_causal=True)
    return [
        _Case("`matmul`", lambda m: (x[:m], w.T), ops.matmul, torch.matmul, has_gradient=True),
        _Case("`matmul`, any m, n and k", product_of_any_sizes, ops.matmul, torch.matmul),
        _Case("`attention`, causal", lambda n: (q[:, :, :n], *keys_and_values(n)), *causal, has_gradient=True),
        _Case("`attention`, one query", lambda n: (q[:, :, :1], *keys_and_values(n)), ours, flash),
        _Case("`rms_norm`", lambda m: (x[:m], (4096,), w[0]), ops.rms_norm, functional.rms_norm, has_gradient=True),
    ]


def _seconds(torch: Any, case: _Case, batches: Sequence[list[tuple[Any, ...]]]) -> list[float]:
    """For one call, ours and torch's. Each goes through every batch of arguments once."""

    def turn(function: Callable[..., Any], left: Iterator[list[tuple[Any, ...]]]) -> float:
        batch = next(left)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for arguments in batch:
            function(*arguments)
        return (time.perf_counter() - start) / len(batch)

    return in_turns([partial(turn, function, iter(batches)) for function in (case.ours, case.theirs)], len(batches))


def _rows(torch: Any, case: _Case) -> list[list[str]]:
    sizes = random.Random(0).sample(range(1, _MOST_TOKENS + 1), _EARLIER_SIZES + TURNS * _CALLS)
    with trying_rival(torch):
        case.theirs(*case.arguments(_MOST_TOKENS))
    earlier = [case.arguments(size) for size in sizes[:_EARLIER_SIZES]]
    for _ in range(2):  # with an empty cache, the first time round is served by stand-ins
        _seconds(torch, case, [earlier])
        background.await_all()
    new, same = [case.arguments(size) for size in sizes[_EARLIER_SIZES:]], case.arguments(_REPEATED_TOKENS)
    batches = {"a size never seen": [new[turn::TURNS] for turn in range(TURNS)], "repeated": [[same] * _CALLS] * TURNS}
    if case.has_gradient:
        learnt = tuple(each.detach().requires_grad_() if torch.is_tensor(each) else each for each in same)
        batches["repeated, recording a gradient"] = [[learnt] * _CALLS] * TURNS
    times = {kind: _seconds(torch, case, each) for kind, each in batches.items()}
    return [[case.name, kind, f"{a * 1e6:.1f}", f"{b * 1e6:.1f}", ratio_text(a / b)] for kind, (a, b) in times.items()]


def bench_host_time(torch: Any) -> Iterator[Table]:
    kernels = torch.nn.attention
    with kernels.sdpa_kernel(kernels.SDPBackend.FLASH_ATTENTION):
        found = [or_skipped(torch, (), case.name, partial(_rows, torch, case)) for case in _cases(torch)]
    rows = [row for each in found if not isinstance(each, Skipped) for row in each]
    yield Table("An eager call, on the host", ("Op", "Call", "µs", "torch", "Times torch's"), rows, skips_in(found))
