"""attention against cuDNN and FlashAttention-2: both passes, decoding, and the memory that it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import tilewright as tw
from tilewright.harness.comparisons import Comparison, Line, table_of
from tilewright.harness.gpu import native_target, sixteen_bit_type, torch_with_gpu
from tilewright.harness.skipping import Skipped, or_skipped, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, shape_text, speed_text
from tilewright.harness.timing import check_error, device_seconds
from tilewright.harness.workers import workers_for
from tilewright.kernels.attention.checks import Settings
from tilewright.kernels.attention.models_benchmark import bench_attention_in_models
from tilewright.kernels.attention.op import NO_EXTRAS, attention, attention_backward, attention_forward
from tilewright.kernels.attention.rivals import Call, decoders, exact, passes
from tilewright.targets import Feature, as_target

TOKENS, MODEL_WIDTH = 16384, 2048  # in a batch; heads times head size
HEAD_SIZES, LENGTHS = (64, 128), (1024, 4096, 16384)
CACHES = [(1, 32, 8, 65536), (8, 32, 8, 8192), (64, 32, 8, 2048), (1, 32, 32, 16384)]  # batch, heads, key heads, keys
LONG_LENGTHS, LONG_HEADS = (65536, 131072), 8
DEVICE = "cuda"
_FLASH = "FlashAttention-2"
_TURN_FLOPS = 1.2e12  # about two milliseconds, which the short rest below makes up for
_TIMING: dict[str, Any] = {"rounds": 5, "rest_seconds": 0.02}
Errors = tuple[float, float]  # ours and FlashAttention-2's, or on a GPU that lacks it the rival's


def _normal(torch: Any, *shape: int) -> Any:
    return torch.randn(shape, dtype=getattr(torch, sixteen_bit_type(torch)), device=DEVICE)


def _error(results: Sequence[Any], expected: Sequence[Any]) -> float:
    """The worst, in the first head."""
    return max(float((x[0, 0].double() - e).norm() / e.norm()) for x, e in zip(results, expected, strict=True))


def _seconds(torch: Any, rivals: Sequence[Callable[[], object]], calls: int) -> list[float]:
    def numbered(rival: Callable[[], object]) -> Callable[[int], object]:
        return lambda _: rival()  # one set of inputs is larger than the L2

    return device_seconds(torch, [numbered(rival) for rival in rivals], calls, **_TIMING)


@dataclass(frozen=True)
class _Pass:
    """One kernel of ours, at each of the lengths."""

    target: str | None
    rival: str
    is_backward: bool
    size: int
    is_causal: bool

    @property
    def case(self) -> str:
        return "causal" if self.is_causal else "full"

    def shape(self, length: int) -> tuple[int, int, int, int]:
        return TOKENS // length, MODEL_WIDTH // self.size, length, self.size

    def _ours(self, q: Any, k: Any, v: Any, d_out: Any, *, only_compiles: bool = False) -> Call:
        """By the operators behind `ops.attention`, since a graph cannot capture autograd's backward pass alone."""
        inputs, settings = (q, k, v, None, NO_EXTRAS), tuple(Settings(is_causal=self.is_causal))

        def run(operator: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
            with tw.target(self.target) if self.target else nullcontext():
                return operator(*arguments)

        if not self.is_backward:
            return lambda: run(attention_forward, *inputs, settings, True)[:1]
        stand_ins = d_out, q.new_zeros((3, *q.shape[:3])).float()
        results = stand_ins if only_compiles else run(attention_forward, *inputs, settings, True)
        return lambda: run(attention_backward, inputs, *results, d_out, None, settings, ())

    def _theirs(self, torch: Any, name: str, tensors: Sequence[Any]) -> Call:
        q, k, v, d_out = tensors
        return passes(torch, name, q, k, v, d_out, self.is_causal)[self.is_backward]

    def check(self) -> list[Errors | Skipped]:
        torch = torch_with_gpu()
        torch.manual_seed(0)
        return [or_skipped(torch, self.shape(n), self.case, partial(self._errors, torch, n)) for n in LENGTHS]

    def _errors(self, torch: Any, length: int) -> Errors:
        q, k, v, d_out = tensors = [_normal(torch, *self.shape(length)) for _ in range(4)]
        self._ours(*tensors, only_compiles=True)()  # meanwhile another worker compiles the forward pass
        expected = exact(torch, q[0, 0], k[0, 0], v[0, 0], d_out[0, 0], self.is_causal)
        expected = expected[1:] if self.is_backward else expected[:1]
        error = _error(self._ours(*tensors)(), expected)
        check_error(error, torch.finfo(q.dtype).eps, f"{self.case} attention at {self.shape(length)}")
        with trying_rival(torch):
            self._theirs(torch, self.rival, tensors)()
            judge = self._theirs(torch, _FLASH if self.rival == "cuDNN" else self.rival, [x[:1] for x in tensors])
            return error, _error(judge(), expected)

    def time(self, checked: list[Errors | Skipped]) -> list[Line]:
        torch = torch_with_gpu()
        return [
            errors
            if isinstance(errors, Skipped)
            else or_skipped(torch, self.shape(length), self.case, partial(self._timed, torch, length, errors))
            for length, errors in zip(LENGTHS, checked, strict=True)
        ]

    def _timed(self, torch: Any, length: int, errors: Errors) -> Comparison:
        tensors = [_normal(torch, *self.shape(length)) for _ in range(4)]
        flops = 4 * TOKENS * MODEL_WIDTH * length * (0.5 if self.is_causal else 1) * (1 + 1.5 * self.is_backward)
        rivals = self._ours(*tensors), self._theirs(torch, self.rival, tensors)
        ours, theirs = _seconds(torch, rivals, min(max(int(_TURN_FLOPS / flops), 1), 8))
        speeds = flops / ours / 1e12, flops / theirs / 1e12, theirs / ours
        return Comparison(self.shape(length), self.case, *speeds, *errors)


@dataclass(frozen=True)
class _Decoding:
    """One query for each head, against a long cache."""

    def _inputs(self, torch: Any, batch: int, heads: int, key_heads: int, keys: int) -> list[Any]:
        size = HEAD_SIZES[-1]
        return [_normal(torch, batch, heads, 1, size), *(_normal(torch, batch, key_heads, keys, size) for _ in "kv")]

    def check(self) -> list[float]:
        torch, errors = torch_with_gpu(), []
        torch.manual_seed(0)
        for cache in CACHES:
            q, k, v = self._inputs(torch, *cache)
            decoders(torch, q, k, v)
            expected = exact(torch, q[0, 0], k[0, 0], v[0, 0], q[0, 0], False)[:1]
            errors.append(_error([attention(q, k, v, enable_gqa=True)], expected))
            check_error(errors[-1], torch.finfo(q.dtype).eps, f"decoding at {cache}")
        return errors

    def time(self, errors: list[float]) -> Table:
        torch, rows, ratios = torch_with_gpu(), [], []
        for cache, error in zip(CACHES, errors, strict=True):
            q, k, v = self._inputs(torch, *cache)
            rivals = decoders(torch, q, k, v)
            ours, *theirs = _seconds(torch, [lambda: attention(q, k, v, enable_gqa=True), *rivals.values()], 8)
            rate = (k.nbytes + v.nbytes) / ours / 1e12
            rows.append([shape_text(cache), speed_text(ours * 1e6), f"{rate:.2f}", error_text(error), "none", "", ""])
            for best, rival in sorted(zip(theirs, rivals, strict=True))[:1]:
                ratios.append(best / ours)
                rows[-1][-3:] = rival, speed_text(best * 1e6), ratio_text(best / ours)
        title = f"One query, as batch x heads x key heads x keys, with heads of {HEAD_SIZES[-1]}"
        headings = "Shape", "µs", "TB/s", "Error", "torch's fastest", "Its µs", "Ratio"
        return Table(title, headings, rows, (), [Ratios("`attention`, one query", headings[4], ratios)] * bool(ratios))


def _extra_memory() -> Table:
    """The most that each pass holds at once, besides the output and the gradients."""
    torch, rows = torch_with_gpu(), []

    def measured(call: Call) -> tuple[Sequence[Any], int]:
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), call()
        return results, torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)

    for length in LONG_LENGTHS:
        inputs = [_normal(torch, 1, LONG_HEADS, length, HEAD_SIZES[-1]).requires_grad_() for _ in "qkv"]
        d_out = torch.randn_like(inputs[0])
        outputs, forward = measured(lambda: [attention(inputs[0], inputs[1], inputs[2], is_causal=True)])
        backward = measured(lambda: torch.autograd.grad(outputs, inputs, [d_out]))[1]
        rows.append([f"{length:,}", *(f"{size / 2**20:.0f}" for size in (d_out.nbytes, forward, backward))])
    title = f"MiB besides inputs, output and gradients, for {LONG_HEADS} causal heads of {HEAD_SIZES[-1]}"
    return Table(title, ("Tokens", "`q` itself", "Forward", "Backward"), rows)


def _then_freeing(work: Callable[..., Any], *arguments: Any) -> Any:
    torch = torch_with_gpu()
    result = or_skipped(torch, (), "this table", lambda: work(*arguments))
    torch.cuda.empty_cache()  # for the other workers
    return result


def bench_attention(torch: Any) -> Iterator[Table | Skipped]:
    native, older = native_target(torch), as_target("sm_80")
    has_flash = native.has(Feature.MMA_AMPERE)
    programs: list[tuple[str | None, str]] = [(None, "cuDNN" if has_flash else "memory-efficient")]
    if has_flash:
        programs.append(("sm_80" if native.shared_bytes >= older.shared_bytes else None, _FLASH))
    tables = {
        (target, rival, is_backward): [
            _Pass(target, rival, is_backward, size, is_causal) for size in HEAD_SIZES for is_causal in (False, True)
        ]
        for target, rival in programs
        for is_backward in (False, True)
    }
    jobs: list[_Pass | _Decoding] = [*(job for table in tables.values() for job in table), _Decoding()]
    with workers_for(torch, jobs) as workers:
        checks = {job: worker.submit(_then_freeing, job.check) for job, worker in workers.items()}
        errors = {job: check.result() for job, check in checks.items()}

        def timed(job: _Pass | _Decoding) -> Any:
            if isinstance(errors[job], Skipped):
                return errors[job]
            return workers[job].submit(_then_freeing, job.time, errors[job]).result()  # while the others are idle

        for (target, rival, is_backward), table in tables.items():
            lines = sorted((line for job in table for line in timed(job)), key=lambda line: line.shape[:1:-1])
            name = "`attention`" + ", backward" * is_backward
            title = f"{name}: the {target or native} program, as batch x heads x length x size"
            yield table_of(title, rival, lines, name * (rival != _FLASH), _FLASH if has_flash else rival)
        yield timed(_Decoding())
        yield workers[tables[*programs[0], True][-1]].submit(_then_freeing, _extra_memory).result()
    if not has_flash:
        yield Skipped((), f"cuDNN and {_FLASH}", "they need sm_80.")


BENCHMARKS = {"attention": bench_attention, "attention_in_models": bench_attention_in_models}
