"""Random weights in every format, and what they are exactly."""

import ml_dtypes
import numpy as np
from machines import random

from tilewright import ops
from tilewright.kernels.quantized_gemm import formats
from tilewright.kernels.quantized_gemm.costs import Model
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS, PackedViews
from tilewright.kernels.quantized_gemm.plans import QuantizedProduct, launch_choice
from tilewright.runtime.planning import views
from tilewright.runtime.planning.running import run_planned
from tilewright.targets import as_target

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
FORMATS = "int4", "int8", "e4m3", "mxfp4", "nvfp4"
GROUPS = {"mxfp4": 32, "nvfp4": 16}


def random_weights(form, n, k, group=128, scale_type=BF16, zeros=False, act_order=False, seed=0):
    """The arguments of `pack_weights`."""
    rng, group = np.random.default_rng(seed), GROUPS.get(form, group)
    shape, count = (n, -(-k // group)), 256 if form in ("int8", "e4m3") else 16
    plain = {"codes": rng.integers(0, count, (n, k), np.uint8), "format": form, "group_size": group}
    plain["scales"] = (random(shape, seed=seed) / 50).astype(scale_type)
    if form == "e4m3":
        plain["codes"] = np.where(plain["codes"] % 128 == 127, 0, plain["codes"]).astype(np.uint8).view(E4M3)
    elif form == "mxfp4":
        plain["scales"] = rng.integers(117, 126, shape, np.uint8).view(E8M0)
    elif form == "nvfp4":
        plain |= {"scales": (random(shape, seed=seed) ** 5).clip(-448, 448).astype(E4M3), "tensor_scale": 0.25}
    if zeros:
        plain["zeros"] = rng.integers(0, count, shape, np.uint8)
    if act_order:
        plain["group_index"] = rng.permutation(k).astype(np.int32) // group
    return plain


def exact_weights(codes, scales, zeros=None, *, format, group_size, group_index=None, tensor_scale=1.0):
    groups = np.arange(codes.shape[1]) // group_size if group_index is None else group_index
    if format in GROUPS:
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    elif zeros is not None:
        values = codes.astype(np.float64) - zeros.astype(np.float64)[:, groups]
    else:
        values = codes.astype(np.float64) - (8 if format == "int4" else 128 * (codes.dtype == np.uint8))
    return values * scales.astype(np.float64)[:, groups] * np.reshape(tensor_scale, (-1, 1))


def product(x, bias=None, batch_invariant=False, **plain):
    """One function, since a `Machine` moves only arrays."""
    return ops.quantized_matmul(x, ops.pack_weights(**plain), bias=bias, batch_invariant=batch_invariant)


def launches(target):
    return Model(as_target(target), 132, None, formats.FORMATS["int4"]).launches


def _plan_choice(plan, given, described, choice):
    x, weights = given["x"], PackedViews.of(given, described)
    out = plan.result((x.shape[0], weights.description.rows), x.dtype)
    launch_choice(plan, QuantizedProduct(x, weights, views.with_axis(given["bias"], 0), out), choice)


def product_by(choice, x, bias, **plain):
    """With those tiles, whatever the cost model would pick."""
    packed = ops.pack_weights(**plain)
    given = {"x": x, "bias": bias} | dict(zip(ARRAYS, packed._arrays, strict=True))
    return run_planned("product", _plan_choice, given, packed._described, choice)[0]
