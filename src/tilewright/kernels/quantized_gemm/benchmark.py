"""quantized_matmul against Humming, from the optional package humming-kernels, and against cuBLAS on 16-bit weights."""

import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.harness.comparisons import Line, compare, table_of
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, trying_rival
from tilewright.harness.tables import Table
from tilewright.kernels.gemm.benchmark import Shape
from tilewright.kernels.quantized_gemm.conformance import GROUP, exact_weights, random_weights
from tilewright.kernels.quantized_gemm.op import quantized_matmul
from tilewright.kernels.quantized_gemm.packing import pack_weights

SHAPES = [(m, 28672, 8192) for m in (1, 16, 64, 256, 4096)]
# Layers of Qwen2.5, Gemma 2, Phi-3 and Llama 2, which played no part in choosing the tiles.
OTHER_SHAPES = [
    (1, 3584, 18944), (3, 37888, 3584), (8, 5120, 5120), (24, 9216, 3072), (40, 4608, 36864),
    (100, 27648, 5120), (333, 5120, 13824), (1500, 22016, 4096),
]  # fmt: skip
_HUMMING_FORMATS = {
    "int4": {"dtype": "int4", "group_size": GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
Rival = Callable[..., Callable[[Any], Any]]  # from the format, x and the plain weights, to a function of x


@dataclass(frozen=True)
class _Layer:
    plain: list[Any]
    packed: Any
    rival: Callable[[Any], Any]

    @property
    def nbytes(self) -> int:
        """The least that a call reads. It decides how many layers take turns, to miss the L2."""
        return int(self.packed.nbytes)


def bench_quantized_matmul(torch: Any) -> Iterator[Table | Skipped]:
    measure, dense = partial(_measure, torch), partial(_dense, torch)
    try:
        layers, tune = (importlib.import_module(f"humming.{name}") for name in ("layer", "tune"))
    except ImportError as error:
        yield Skipped((), "quantized_matmul", f"Humming cannot be imported ({error}). Run: pip install humming-kernels")
    else:
        for form in _HUMMING_FORMATS:
            for shapes, which in ((SHAPES, ""), (OTHER_SHAPES, ", other shapes")):
                lines = [measure(partial(_humming, torch, layers, tune), form, shape) for shape in shapes]
                yield table_of(
                    f"{form}{which}, against Humming", "Humming", lines, f"`quantized_matmul`, {form}{which}"
                )
    lines = [measure(dense, "int4", shape) for shape in SHAPES + OTHER_SHAPES]
    yield table_of("int4, against 16-bit weights", "cuBLAS", lines, "`quantized_matmul`, against 16 bits")
    kinds = ("int4", True), ("int8", False), ("e4m3", False), ("mxfp4", False), ("nvfp4", False)
    lines = [measure(dense, form, shape, has_zeros) for form, has_zeros in kinds for shape in SHAPES[1::3]]
    yield table_of("Other formats, against 16-bit weights", "cuBLAS", lines)
    lines = [measure(dense, "int4", shape, batch_invariant=True) for shape in OTHER_SHAPES]
    yield table_of("With `batch_invariant=True`, against 16-bit weights", "cuBLAS", lines)


def _dense(torch: Any, form: str, x: Any, *plain: Any) -> Callable[[Any], Any]:
    return partial(torch.nn.functional.linear, weight=exact_weights(torch, form, *plain).to(x.dtype))


def _humming(torch: Any, layers: Any, tune: Any, form: str, x: Any, codes: Any, scales: Any) -> Callable[[Any], Any]:
    """On the same codes, with its own choice of kernel for so many rows. Left alone, it would compile them all."""
    (n, k), words = codes.shape, (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    scales = scales.view(torch.float8_e8m0fnu) if form == "mxfp4" else scales
    with trying_rival(torch):
        config = dict(_HUMMING_FORMATS[form])
        layer = layers.HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=x.dtype).cuda()
        layer.load_from_tensors({"weight": words, "weight_scale": scales})
        layer.transform()
        intervals = tune.get_heuristics_config(layer.humming_config, gemm_type="dense")
    return partial(layer, tuning_config=json.dumps([next(each for each in intervals if each[0] < len(x) <= each[1])]))


def _measure(
    torch: Any, rival: Rival, form: str, shape: Shape, has_zeros: bool = False, *, batch_invariant: bool = False
) -> Line:
    (m, n, k), name = shape, sixteen_bit_type(torch)
    dtype = getattr(torch, name)

    def inputs() -> tuple[Any, _Layer]:
        x = torch.randn(m, k, dtype=dtype, device="cuda")
        plain = random_weights(torch, form, n, k, dtype, "cuda", has_zeros)
        return x, _Layer(plain, pack_weights(*plain, format=form), rival(form, x, *plain))

    return compare(
        torch,
        shape,
        f"{form}{' with zero points' * has_zeros}, {name}",
        inputs=inputs,
        ours=lambda x, layer: quantized_matmul(x, layer.packed, batch_invariant=batch_invariant),
        rival=lambda x, layer: layer.rival(x),
        exact=lambda x, layer: x.double() @ exact_weights(torch, form, *layer.plain).T,
        allowed_error=torch.finfo(dtype).eps,
        flops=2 * m * n * k,
    )


BENCHMARKS = {"quantized_matmul": bench_quantized_matmul}
