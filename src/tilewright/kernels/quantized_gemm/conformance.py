"""A report's cases for `pack_weights` and `quantized_matmul`."""

from collections.abc import Iterator
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.gemm.conformance import case, tolerance
from tilewright.kernels.quantized_gemm.formats import FORMATS
from tilewright.kernels.quantized_gemm.op import quantized_matmul
from tilewright.kernels.quantized_gemm.packing import pack_weights

GROUP = 128
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6
_SHAPES = {  # m, n and k, on a GPU and simulated
    "one row": ((1, 4096, 4096), (1, 64, 256)),
    "few rows": ((13, 1000, 14336), (13, 40, 512)),
    "middling": ((60, 6144, 2048), (40, 128, 128)),
    "waves": ((1100, 9000, 1024), (136, 136, 128)),
}


def random_weights(torch: Any, form: str, n: int, k: int, dtype: Any, device: str, has_zeros: bool) -> list[Any]:
    """Codes and scales, and perhaps zero points."""
    shape, count = (n, k // (FORMATS[form].group or GROUP)), 2 ** FORMATS[form].bits
    codes, scales = torch.randint(count, (n, k), dtype=torch.uint8, device=device), torch.rand(shape, device=device)
    if form == "e4m3":
        codes = (64 * torch.randn(n, k, device=device)).clamp(-448, 448).to(torch.float8_e4m3fn)
    if form == "mxfp4":
        return [codes, (120 + 4 * scales).to(torch.uint8)]
    if form == "nvfp4":
        return [codes, (scales + 0.25).to(torch.float8_e4m3fn)]
    zeros = [torch.randint(count, shape, dtype=torch.uint8, device=device)] if has_zeros else []
    return [codes, ((scales + 0.5) / (8 * count)).to(dtype), *zeros]


def exact_weights(torch: Any, form: str, codes: Any, scales: Any, zeros: Any = None) -> Any:
    """In float64."""
    grouped = codes.view(*scales.shape, -1)
    if FORMATS[form].group:
        values = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=codes.device)[grouped.int()].double()
    else:
        values = grouped.double() - (FORMATS[form].middle * (form != "e4m3") if zeros is None else zeros[..., None])
    factors = torch.exp2(scales.double() - 127) if form == "mxfp4" else scales.double()
    return (values * factors[..., None]).view(codes.shape)


def check_product(subject: Subject, form: str, dtype: str, shape: str, zeros: str) -> Outcome:
    torch, (m, n, k) = import_torch(), subject.size(*_SHAPES[shape])
    x, bias = (torch.randn(size).to(getattr(torch, dtype)) for size in ((m, k), n))
    plain = random_weights(torch, form, n, k, x.dtype, "cpu", zeros == "zero points")

    def product(x: Any, bias: Any, *plain: Any) -> list[Any]:
        return [quantized_matmul(x, pack_weights(*plain, format=form), bias=bias)]

    exact = x.double() @ exact_weights(torch, form, *plain).T + bias
    return judge(subject.runs(product, x, bias, *plain), Expected("product", exact, tolerance(torch, dtype, k)))


def cases(subject: Subject) -> Iterator[Case]:
    for shape in _SHAPES:
        yield case(subject, "quantized_matmul", check_product, "int4", "float16", shape, "zero points")
    for form in FORMATS:
        for dtype, shape in (("bfloat16", "few rows"), ("float16", "waves")):
            yield case(subject, "quantized_matmul", check_product, form, dtype, shape, "symmetric")
