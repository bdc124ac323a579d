"""Times the GEMM's likely choices on this GPU, for `tilewright tune`.

Each configuration has a worker process, which builds its kernels and captures its calls in CUDA graphs. Once all have,
they take turns at the GPU, shape by shape.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import as_completed
from dataclasses import replace
from functools import cache, partial
from math import prod
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from tilewright.harness.gpu import sixteen_bit_type, torch_with_gpu
from tilewright.harness.workers import workers_for
from tilewright.kernels.gemm.benchmark import Shape, random_shapes
from tilewright.kernels.gemm.configs import Config
from tilewright.kernels.gemm.costs import Choice, Model, choice_of, estimates
from tilewright.kernels.gemm.kernel import gemm
from tilewright.kernels.gemm.plans import Product, launch_product
from tilewright.kernels.gemm.tunings import Tuning
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned

ELEMENT_BYTES = 2
_SEED = 2  # the benchmark's shapes have another
_LONGEST_CALL, _GRAPH = 1500, 300  # in microseconds
_POOL_ELEMENTS = 200_000_000
_MOST_TIMED, _LEAST_OF_EACH, _WORTH_TIMING = 20, 12, 1.25
_MOST_CALLS, _ROUNDS = 16, 3
_CYCLES, _LEAST_REST = 2000, 150  # in a microsecond; and microseconds, for the host to queue a graph


class Timing(NamedTuple):
    shape: Shape
    option: int
    microseconds: float


def estimates_for(model: Model, shape: Shape) -> Any:
    """Of `x @ w.T`."""
    pitch = ELEMENT_BYTES * shape[2]
    return estimates(model, 1, *shape, pitch, pitch)


def shapes_for(model: Model, count: int) -> list[Shape]:
    def suits(m: int, n: int, k: int) -> bool:
        return max((m + n) * k, m * n) <= _POOL_ELEMENTS and estimates_for(model, (m, n, k)).min() < _LONGEST_CALL

    return [shape for shape in dict.fromkeys(random_shapes(_SEED, 3 * count)) if suits(*shape)][:count]


def worth_timing(model: Model, shapes: Sequence[Shape]) -> list[Timing]:
    """With their estimates: each shape's best options, and each option's best shapes."""
    close: list[tuple[float, Timing]] = []
    for shape in shapes:
        times, seen = estimates_for(model, shape), set()
        for option in np.argsort(times).tolist():
            if (choice := choice_of(model, option, 1, *shape)) not in seen:
                seen.add(choice)
                close.append((times[option] / times.min(), Timing(shape, option, float(times[option]))))
    chosen, counts = [], Counter[object]()
    for ratio, each in sorted(close):
        most = _MOST_TIMED if each.microseconds < _GRAPH else _MOST_TIMED // 2
        is_likely = ratio < _WORTH_TIMING and (counts[each.shape] < most or each.option == 0)
        if is_likely or (ratio < 2 and counts[each.option] < _LEAST_OF_EACH):
            chosen.append(each)
            counts.update((each.shape, each.option))
    return chosen


def _plan_choice(plan: Plan, given: dict[str, Any], *choice: Any) -> None:
    launch_product(plan, Product(*given.values()), Choice(*choice))


def _multiply(choice: Choice, a: Any, b: Any, c: Any) -> None:
    run_planned("matmul", _plan_choice, {"a": a, "b": b, "c": c}, *choice)


class _Graphs:
    """One process's."""

    def __init__(self) -> None:
        self.torch = torch = torch_with_gpu()
        dtype = getattr(torch, sixteen_bit_type(torch))
        self.operands, self.results = (torch.randn(_POOL_ELEMENTS, dtype=dtype, device="cuda") for _ in range(2))
        self.stream, self.scratch = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self.by_shape: defaultdict[Shape, list[tuple[Timing, int, Any]]] = defaultdict(list)
        torch.cuda.synchronize()

    def arguments(self, shape: Shape, call: int) -> tuple[Any, ...]:
        """Each call has other operands, so that it misses the L2."""
        m, n, k = shape
        of_a, of_b = (cdiv(rows * k, 512) * 512 for rows in (m, n))
        start = call % max(_POOL_ELEMENTS // (of_a + of_b), 1) * (of_a + of_b)
        a, b = self.operands[start : start + m * k], self.operands[start + of_a : start + of_a + n * k]
        return a.view(m, k), b.view(n, k).T, self.results[: prod(shape[:2])].view(m, n)

    def capture(self, estimate: Timing, multiply: Callable[..., object]) -> None:
        torch, calls = self.torch, min(max(int(_GRAPH / estimate.microseconds), 2), _MOST_CALLS)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            # torch.cuda.graph would collect garbage and empty the cache, each time.
            graph.capture_begin(pool=self.scratch, capture_error_mode="relaxed")
            try:
                for call in range(calls):
                    multiply(*self.arguments(estimate.shape, call))
            finally:
                graph.capture_end()
        self.by_shape[estimate.shape].append((estimate, calls, graph))

    def time(self, shape: Shape) -> list[Timing]:
        torch, graphs, turns = self.torch, self.by_shape[shape], defaultdict(list)
        for estimate, calls, graph in graphs * _ROUNDS:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Without a rest, the GPU would meet its power limit.
            torch.cuda._sleep(int(_CYCLES * max(calls * estimate.microseconds, _LEAST_REST)))
            start.record()
            graph.replay()
            end.record()
            turns[estimate].append(partial(start.elapsed_time, end))
        torch.cuda.synchronize()
        return [
            estimate._replace(microseconds=median(turn() for turn in turns[estimate]) * 1e3 / calls)
            for estimate, calls, _ in graphs
        ]


_graphs = cache(_Graphs)


def _capture(jobs: Iterable[tuple[Timing, Choice]]) -> None:
    for estimate, choice in jobs:
        _graphs().capture(estimate, partial(_multiply, choice))


def _time(shape: Shape) -> list[Timing]:
    return _graphs().time(shape)


def with_cluster_shares(torch: Any, configs: Sequence[Config], tuning: Tuning) -> Tuning:
    """With the driver's count of the large clusters that this GPU holds at once."""
    x = torch.empty(64, 64, dtype=getattr(torch, sixteen_bit_type(torch)), device="cuda")
    shares = {}

    def ask(plan: Plan, given: dict[str, Any]) -> None:
        for name, blocks in (("in_fours", 4), ("in_eights", 8)):
            for config in [each for each in configs if (each.blocks, each.blocks_per_sm) == (blocks, 1)][:1]:
                clusters = plan.resident_clusters(gemm, *given.values(), **config.keywords())
                shares[name] = clusters * blocks / plan.place.sms

    run_planned("matmul", ask, {"a": x, "b": x.T, "c": torch.empty_like(x)})
    return replace(tuning, constants=tuning.constants._replace(**shares))


def measure(torch: Any, model: Model, shapes: Sequence[Shape], track: Callable[..., Iterable[Any]]) -> list[Timing]:
    """`track(items, description, total)` goes through the items, and may show how far it has come."""
    jobs = defaultdict(list)
    for each in worth_timing(model, shapes):
        jobs[model.options[each.option].config].append((each, choice_of(model, each.option, 1, *each.shape)))
    with workers_for(torch, sorted(jobs, key=lambda config: -len(jobs[config]))) as workers:
        captures = [worker.submit(_capture, jobs[config]) for config, worker in workers.items()]
        for capture in track(as_completed(captures), "Compiling", len(captures)):
            capture.result()
        having: defaultdict[Shape, dict[Any, None]] = defaultdict(dict)
        for config, worker in workers.items():
            for each, _ in jobs[config]:
                having[each.shape][worker] = None
        return [
            timing
            for shape in track(shapes, "Timing", len(shapes))
            for worker in having[shape]
            for timing in worker.submit(_time, shape).result()
        ]
