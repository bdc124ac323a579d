"""`grouped_matmul` against float64."""

from itertools import pairwise

import numpy as np
import pytest
from machines import on, random, relative_error
from products import slow
from quantized_weights import BF16, E4M3, FORMATS, exact_weights, random_weights

import tilewright as tw
from tilewright import ops
from tilewright.kernels.grouped_gemm.op import outer_products

TARGETS = "sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"
SIZES = {"large": [3, 0, 150, 0, 129], "middling": [20, 0, 70, 1], "small": [1, 0, 0, 17, 2], "low": [33, 9, 0, 0]}


def offsets_of(sizes, first=0, dtype=np.int32):
    return np.cumsum([first, *sizes]).astype(dtype)


def exact(a, b, offsets):
    out = np.zeros((len(a), b.shape[2]))
    for matrix, (first, stop) in zip(b, pairwise(offsets), strict=True):
        out[first:stop] = a[first:stop].astype(np.float64) @ matrix.astype(np.float64)
    return out


@on("sm_90")
def test_uneven_groups_with_rows_before_and_after_them(machine):
    offsets, b = offsets_of(SIZES["large"], first=2), random((5, 72, 40), np.float16)
    a = random((offsets[-1] + 3, 72), np.float16)
    a[:2] = a[-3:] = b[[1, 3]] = np.nan
    assert relative_error(machine(ops.grouped_matmul, a, b, offsets), exact(a, b, offsets)) < 4e-4


@slow
@on(*TARGETS)
@pytest.mark.parametrize("sizes", SIZES)
def test_every_tile_on_every_target(machine, sizes):
    offsets = offsets_of(SIZES[sizes], dtype=np.int64)
    a, b = random((offsets[-1], 72), np.float16), random((len(offsets) - 1, 520, 72), np.float16).swapaxes(1, 2)
    assert relative_error(machine(ops.grouped_matmul, a, b, offsets), exact(a, b, offsets)) < 4e-4


@slow
@on("sm_75", "sm_90")
@pytest.mark.parametrize(("dtype", "out_dtype", "error"), [(BF16, np.float32, 1e-6), (np.float32, None, 1e-6)])
@pytest.mark.filterwarnings("ignore:(?s).*has no bfloat16")
def test_other_types_with_odd_sizes_and_strides(machine, dtype, out_dtype, error):
    offsets, a, b = offsets_of([40, 0, 61]), random((37, 101), dtype).T, random((3, 74, 19), dtype)[:, ::2]
    out = machine(ops.grouped_matmul, a, b, np.repeat(offsets, 2)[::2], out_dtype=out_dtype)
    assert out.dtype == np.float32
    assert relative_error(out, exact(a, b, offsets)) < error


@slow
@on("sm_80", "sm_90", "sm_100")
def test_a_nan_stays_out_of_the_other_groups_matrix_gradients(machine):
    offsets, a, b = offsets_of([70, 0, 5, 9, 3]), random((87, 264), np.float16), random((87, 40), np.float16)
    a[70:75] = b[70:75] = np.nan
    out = machine(outer_products, a, b, offsets)
    for group in (0, 3, 4):
        rows = slice(*offsets[group : group + 2])
        assert relative_error(out[group], a[rows].T.astype(np.float64) @ b[rows].astype(np.float64)) < 4e-4
    assert not out[1].any()


@slow
@on("sm_80")
def test_more_groups_than_are_listed_at_once(machine):
    offsets = offsets_of(np.arange(600) % 97 == 3)
    a, b = random((offsets[-1], 8), np.float16), random((600, 8, 8), np.float16)
    assert relative_error(machine(ops.grouped_matmul, a, b, offsets), exact(a, b, offsets)) < 4e-4


@slow
@on("sm_90")
def test_bad_offsets_reach_nothing_out_of_bounds(machine, checks_off):
    a, b = random((20, 8), np.float16), random((4, 8, 8), np.float16)
    out = machine(ops.grouped_matmul, a, b, np.array([-5, 9, 4, 2**40, 3]))
    assert relative_error(out, exact(a, b, [0, 9, 9, 20, 20])) < 4e-4


def test_the_simulator_names_a_bad_offset():
    a, b = random((20, 8), np.float16), random((2, 8, 8), np.float16)
    with tw.simulate("sm_90"), pytest.raises(tw.SimulationError, match="Group 1 of `offsets`"):
        ops.grouped_matmul(a, b, np.array([0, 9, 4], np.int32))


@on("sm_90")
@pytest.mark.parametrize(("rows", "groups", "k", "n"), [(0, 2, 8, 8), (4, 0, 8, 8), (4, 2, 0, 8), (4, 2, 8, 0)])
def test_empty_operands(machine, rows, groups, k, n):
    a, b = np.ones((rows, k), np.float16), np.ones((groups, k, n), np.float16)
    out = machine(ops.grouped_matmul, a, b, np.zeros(groups + 1, np.int32))
    assert out.shape == (rows, n)
    assert not out.any()


@slow
@on("sm_75", "sm_80", "sm_89", "sm_90", "sm_100")
@pytest.mark.parametrize("sizes", ["large", "small"])
def test_block_scaled_fp8(machine, sizes):
    offsets = offsets_of(SIZES[sizes], first=1)
    a, b = random((offsets[-1], 272), E4M3), random((5, 136, 272), E4M3).swapaxes(1, 2)
    of_a, of_b = abs(random((len(a), 3))), abs(random((5, 3, 2)))
    out = machine(ops.grouped_matmul, a, b, offsets, scale_a=of_a, scale_b=of_b, out_dtype=np.float32)
    x = a.astype(np.float64) * of_a.repeat(128, 1)[:, :272]
    matrices = b.astype(np.float64) * of_b.repeat(128, 1).repeat(128, 2)[:, :272, :136]
    assert relative_error(out, exact(x, matrices, offsets)) < 3e-4


@slow
@on("sm_75", "sm_80", "sm_90", "sm_100")
@pytest.mark.parametrize(("form", "sizes"), [*((form, "small") for form in FORMATS), ("mxfp4", "large")])
def test_packed_weights(machine, form, sizes):
    is_int4, offsets = form == "int4", offsets_of(SIZES[sizes], first=1)
    a, plain = random((offsets[-1], 256), BF16), random_weights(form, 5 * 192, 256, zeros=is_int4, act_order=is_int4)
    out = machine(
        lambda a, offsets, **plain: ops.grouped_matmul(a, ops.pack_weights(**plain), offsets), a, offsets, **plain
    )
    assert relative_error(out, exact(a, exact_weights(**plain).reshape(5, 192, 256).swapaxes(1, 2), offsets)) < 4e-3


A, B, OFFSETS = np.ones((4, 8), np.float16), np.ones((2, 8, 8), np.float16), np.array([0, 2, 4], np.int32)
FP8 = {"a": A.astype(E4M3), "b": B.astype(E4M3), "scale_a": np.ones((4, 1), np.float32)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": OFFSETS[1:]}, "`offsets` has 3 elements, not 2"),
        ({"offsets": OFFSETS.astype(np.float32)}, "int32 or int64"),
        ({"b": B[0]}, r"\[groups, k, n\]"),
        ({"b": B.astype(np.float32)}, "one type"),
        ({"out_dtype": np.int32}, "out_dtype"),
        (FP8 | {"scale_a": None}, "fp8 needs scale_a and scale_b"),
        (FP8, "scale_b"),
        (FP8 | {"scale_b": np.ones((2, 1), np.float32)}, r"it has \(2, 1, 1\)"),
    ],
)
def test_refusals(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.grouped_matmul(**{"a": A, "b": B, "offsets": OFFSETS} | changes)
