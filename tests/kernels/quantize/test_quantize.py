import ml_dtypes
import numpy as np
import pytest
from machines import random, relative_error
from products import BF16, E4M3, E5M2, assert_refused, counted, matrix, sampled, slow, wide

from tilewright import ops

GROUPS = ["tensor", "row", "column", (1, 128), (128, 1), (128, 128)]


def sides_of(per, shape):
    return {"tensor": shape, "row": (1, shape[1]), "column": (shape[0], 1)}.get(per, per)


def assert_quantized(result, x, per, dtype=E4M3):
    """Bit for bit what the manual says."""
    (down, across), x = sides_of(per, x.shape), x.astype(np.float32)
    largest = np.where(np.isfinite(x), abs(x), 0)
    largest = np.maximum.reduceat(largest, range(0, x.shape[0], down), 0)
    largest = np.maximum.reduceat(largest, range(0, x.shape[1], across), 1)
    limit = np.float32(ml_dtypes.finfo(dtype).max)
    scales = np.where(largest == 0, 1, np.maximum(largest / limit, 2.0**-126))
    np.testing.assert_array_equal(result[1], scales, strict=True)
    inverse = (1 / scales).repeat(down, 0).repeat(across, 1)[: x.shape[0], : x.shape[1]]
    values = np.where(np.isfinite(x), np.clip(x * inverse, -limit, limit), np.nan).astype(dtype)
    assert result[0].dtype == dtype
    np.testing.assert_array_equal(wide(result[0]), wide(values))


@sampled(["sm_90"], ["sm_89", "sm_80", "sm_60"])
@pytest.mark.parametrize(
    "per", [pytest.param(per, marks=[slow] if per in ("row", (128, 1)) else []) for per in GROUPS], ids=str
)
def test_ragged_sizes_zeros_and_non_finite_values(machine, per):
    x = (random((131, 270)) * np.exp2(random((131, 1), seed=1) * 4)).astype(BF16)
    x[5], x[:, 7], x[128:, 256:] = 0, 0, 0
    x[9, 3], x[70, 200], x[129, 1] = np.inf, np.nan, -np.inf
    assert_quantized(machine(ops.quantize, x, per=per), x, per)


@sampled([], ["sm_90", "sm_75"])
@pytest.mark.parametrize("per", GROUPS, ids=str)
@pytest.mark.parametrize("order", "nt")
@pytest.mark.parametrize("wanted", ["row", "column"])
def test_every_order_in_memory(machine, per, order, wanted):
    x = matrix((144, 1296), np.float32, order=order)
    result = machine(ops.quantize, x, E5M2, per=per, order=wanted)
    assert_quantized(result, x, per, E5M2)
    assert machine.is_gpu or result[0].flags["F" if wanted == "column" else "C"]


@sampled([], ["sm_90"])
@pytest.mark.parametrize("width", [1, 4096, 8192, 8200])
def test_short_and_long_rows(machine, width):
    x = random((9, width), np.float16)
    assert_quantized(machine(ops.quantize, x, per="row"), x, "row")


@sampled([], ["sm_90", "sm_100", "sm_80"])
@pytest.mark.parametrize("height", [4096, 4700])
def test_long_columns_that_a_cluster_shares(machine, height):
    x = random((height, 72), np.float16)
    x[np.arange(72) * 56, np.arange(72)] = 10 + np.arange(72)  # so that each block finds some column's largest
    assert_quantized(machine(ops.quantize, x, per="column"), x, "column")


@sampled(["sm_80"], ["sm_90"])
def test_strided_and_broadcast_views_and_extreme_magnitudes(machine):
    x = random((8, 90)) * np.float32([[1e-44], [1e-38], [1e-30], [1], [1e30], [5e37], [0], [-0.0]])
    for view in (x[:, 1::2], np.broadcast_to(x[:, :1], (8, 5))):
        assert_quantized(machine(ops.quantize, view, "e5m2", per="row"), view, "row", E5M2)


@sampled([], ["sm_90"])
@pytest.mark.parametrize("per", GROUPS, ids=str)
def test_empty_matrices_multiply(machine, per):
    for m, k in [(0, 16), (16, 0)]:
        mirrored = {"row": "column", "column": "row"}.get(per, per) if isinstance(per, str) else per[::-1]
        values, scales = machine(ops.quantize, np.ones((m, k), np.float16), per=per)
        assert values.shape == (m, k)
        assert (scales == 1).all()
        if per not in ("column", (128, 1)):
            b, of_b = machine(ops.quantize, np.ones((k, 8), np.float16), per=mirrored)
            product = machine(ops.scaled_matmul, values, b, scales, of_b, out_dtype=np.float32)
            np.testing.assert_array_equal(product, np.zeros((m, 8)))


@sampled(["sm_90"], ["sm_89"])
@pytest.mark.parametrize(
    ("of_a", "of_b"),
    [
        ("row", "column"),
        *(
            pytest.param(*pair, marks=slow)
            for pair in [("tensor",) * 2, ((1, 128), (128, 128)), ((128, 128), (128, 1))]
        ),
    ],
    ids=str,
)
def test_gives_what_scaled_matmul_takes(machine, of_a, of_b):
    x, w = random((136, 272), BF16, 1), random((144, 272), BF16, 2)

    def product(x, w):
        (a, scale_a), (b, scale_b) = ops.quantize(x, per=of_a), ops.quantize(w.T, per=of_b)
        assert np.argmin(getattr(a, "strides", None) or a.stride()) == 1
        assert np.argmin(getattr(b, "strides", None) or b.stride()) == 0
        return ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype="float32")

    assert relative_error(machine(product, x, w), wide(x) @ wide(w).T) < 0.04


@sampled([], ["sm_90"])
@pytest.mark.parametrize("per", GROUPS, ids=str)
def test_memory_is_read_and_written_in_whole_sectors(machine, per):
    _, run = counted(machine, ops.quantize, random((256, 1024), BF16), per=per)
    if run:
        moved, wasted = (
            sum(getattr(line, n) for line in run.profile.values()) for n in ("global_bytes", "extra_sectors")
        )
        assert 32 * wasted < 0.05 * moved


X = np.ones((4, 4), np.float16)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ops.quantize(2.0), TypeError, "takes arrays, and was given none"),
        (lambda: ops.quantize(X[0]), ValueError, "takes a matrix"),
        (lambda: ops.quantize(X.astype(np.int8)), TypeError, "not int8"),
        (lambda: ops.quantize(X, np.int8), TypeError, "gives float8_e4m3fn, float8_e5m2 or float4_e2m1fn_x2"),
        (lambda: ops.quantize(X, per=(64, 64)), ValueError, r"per is 'tensor', .* not \(64, 64\)"),
        (lambda: ops.quantize(X, per=[1, 128]), ValueError, r"not \[1, 128\]"),
        (lambda: ops.quantize(X, order="F"), ValueError, "order is None, 'row' or 'column'"),
    ],
)
def test_bad_arguments(call, kind, message):
    assert_refused(call, kind, message)
