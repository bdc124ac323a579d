"""A report's cases for `grouped_matmul`: plain with both gradients, block-scaled fp8, and packed weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.gemm.conformance import SECONDS
from tilewright.kernels.gemm.steps import SCALE_BLOCK
from tilewright.kernels.grouped_gemm.op import grouped_matmul
from tilewright.kernels.grouped_gemm.samples import exact_grouped_matmul, random_offsets
from tilewright.kernels.quantize.conformance import spread
from tilewright.kernels.quantized_gemm.packing import pack_weights

_SHAPES = {  # groups, rows, n and k: on a GPU, and simulated
    "large groups": ((12, 5000, 576, 520), (3, 200, 64, 136)),
    "small groups": ((64, 150, 576, 520), (6, 20, 64, 136)),
}
_FLOAT16 = 2**-10


def _operands(subject: Subject, shape: str) -> tuple[Any, Any, Any]:
    torch, (groups, rows, n, k) = import_torch(), subject.size(*_SHAPES[shape])
    return torch.randn(rows, k), torch.randn(groups, n, k).mT, random_offsets(torch, rows - 3, groups, "skewed") + 1


def check_plain(subject: Subject, shape: str) -> Outcome:
    torch, (a, b, offsets) = import_torch(), _operands(subject, shape)
    tensors = a.half(), b.half(), torch.randn(len(a), b.shape[2]).half()

    def both_passes(function: Callable[..., Any], offsets: Any, *given: Any) -> list[Any]:
        leaves = [x.detach().requires_grad_() for x in given[:2]]
        out = function(*leaves, offsets)
        return [out.detach(), *torch.autograd.grad(out, leaves, given[2])]

    exact = both_passes(exact_grouped_matmul, offsets, *(x.double() for x in tensors))
    expected = (Expected(name, each, _FLOAT16) for name, each in zip(("product", "d_a", "d_b"), exact, strict=True))
    return judge(subject.runs(partial(both_passes, grouped_matmul), offsets, *tensors), *expected)


def check_fp8(subject: Subject, shape: str) -> Outcome:
    torch, (a, b, offsets) = import_torch(), _operands(subject, shape)
    a, b, (depth, width) = *(x.to(torch.float8_e4m3fn) for x in (a, b)), (-(-n // SCALE_BLOCK) for n in b.shape[1:])
    of_a, of_b = torch.rand(len(a), depth) + 0.5, torch.rand(len(b), depth, width) + 0.5
    matrices = [x.double() * spread(scales, x, (SCALE_BLOCK, SCALE_BLOCK)) for x, scales in zip(b, of_b, strict=True)]
    exact = exact_grouped_matmul(a.double() * spread(of_a, a, (1, SCALE_BLOCK)), matrices, offsets)

    def multiply(*given: Any) -> list[Any]:
        return [grouped_matmul(*given[:3], scale_a=given[3], scale_b=given[4], out_dtype=torch.float16)]

    return judge(subject.runs(multiply, a, b, offsets, of_a, of_b), Expected("product", exact, _FLOAT16))


def check_packed(subject: Subject, shape: str) -> Outcome:
    torch, (a, b, offsets) = import_torch(), _operands(subject, shape)
    groups, k, n = b.shape
    codes, scales = torch.randint(16, (groups * n, k), dtype=torch.uint8), torch.rand(groups * n, -(-k // 128)).half()
    matrices = ((codes.double() - 8) * spread(scales, codes, (1, 128))).view(groups, n, k).mT

    def multiply(a: Any, offsets: Any, *plain: Any) -> list[Any]:
        return [grouped_matmul(a, pack_weights(*plain, group_size=128), offsets)]

    expected = Expected("product", exact_grouped_matmul(a.half(), matrices, offsets), _FLOAT16)
    return judge(subject.runs(multiply, a.half(), offsets, codes, scales), expected)


def cases(subject: Subject) -> Iterator[Case]:
    for name, check in (("float16", check_plain), ("fp8", check_fp8), ("int4", check_packed)):
        for shape in _SHAPES:
            yield Case(f"grouped_matmul {name}, {shape}", "grouped_matmul", partial(check, subject, shape), SECONDS)
