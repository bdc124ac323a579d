"""layer_norm, rms_norm and softmax, with their gradients."""

from math import inf, nan, prod
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from machines import on, random
from rowwise import (
    BF16,
    F16,
    F32,
    F64,
    SLOW,
    assert_near,
    check,
    check_op,
    on_machine,
    randn,
    small_tiles,
    with_gradients,
)
from torch.nn import functional

import tilewright as tw
from tilewright import ops
from tilewright.kernels.rows import configs as row_configs, plans as row_plans
from tilewright.kernels.rows.plans import row_launch
from tilewright.kernels.rows.views import as_rows
from tilewright.runtime.planning.plans import View
from tilewright.targets import as_target

NAMES = ["layer_norm", "rms_norm", "softmax"]
every_op = pytest.mark.parametrize("name", NAMES)


def slow(*values):
    return pytest.param(*values, marks=SLOW)


def plain(name, x):
    return ops.softmax(x, -1) if name == "softmax" else getattr(ops, name)(x, x.shape[-1:])


@on("sm_90")
@every_op
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        slow((2, 5, 96), BF16),
        *(slow((19, width), dtype) for width in (1, 3, 48, 257) for dtype in (F16, F64)),
        *(slow((5, width), dtype) for width in (1000, 4097, 6144) for dtype in (BF16, F32, F64)),
        *(slow((3, width), BF16) for width in (16384, 50257, 131072, 270000)),
        slow((77,), F32),
    ],
    ids=str,
)
def test_against_torch(machine, name, shape, dtype):
    if shape[-1] == 1 and name != "softmax":
        found, *_ = on_machine(machine, lambda x: [plain(name, x)], x := randn(*shape, dtype=dtype))
        assert_near(
            found, getattr(functional, name)(x.double(), (1,), eps=torch.finfo(dtype if dtype is F64 else F32).eps)
        )
    else:
        check_op(machine, name, randn(*shape, dtype=dtype) * 2 + 1, roundings=4 if dtype.itemsize == 2 else 16)


@SLOW
@on("sm_60", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_103", "sm_120")
@every_op
@pytest.mark.parametrize("shape", [(9, 520), (2, 40000)], ids=str)
def test_every_target(machine, name, shape):
    check_op(machine, name, randn(*shape, dtype=BF16))


@SLOW
@on("sm_90")
@pytest.mark.parametrize("width", range(2048, 8193, 1024))
def test_a_running_sum_is_right_at_every_width(machine, width):
    check_op(machine, "rms_norm", randn(512 if machine.is_gpu else 20, width, dtype=F16))


@pytest.mark.parametrize(
    ("name", "width"),
    [
        pytest.param(name, width, marks=[] if (name, width) in {("layer_norm", 300), ("softmax", 1100)} else SLOW)
        for name in NAMES
        for width in (300, 1024, 1100, 4099, 4200)
    ],
)
@on("sm_90")
def test_rows_spread_over_a_cluster_or_are_read_twice(machine, name, width):
    with small_tiles():
        check_op(machine, name, randn(3, width, dtype=F16) + 3)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        pytest.param(name, width, marks=[] if (name, width) == ("layer_norm", 1104) else SLOW)
        for name in NAMES
        for width in (520, 1104, 2048, 4096, 5000)
    ],
)
@on("sm_90")
def test_wide_rows_wait_in_shared_memory(machine, monkeypatch, name, width):
    monkeypatch.setattr(row_plans, "_MOST_BLOCKS_DOWN", 1 if width == 2048 else 65535)
    with small_tiles(parks=True):
        check_op(machine, name, randn(3, width, dtype=F16) + 3)


def test_a_row_in_shared_memory_is_read_once():
    x = random((1, 8000), np.float16)
    with small_tiles(parks=True), tw.simulate("sm_90") as run:
        ops.softmax(x)
    assert sum(line.global_bytes for line in run.profile.values()) == 2 * x.nbytes
    assert not any(opcode.startswith("ld.global") for opcode in run.instructions)


UNALIGNED = {
    "an odd width": lambda: randn(3, 1301, dtype=F16) + 3,
    "a last block with one column": lambda: randn(3, 1025, dtype=BF16),
    "an offset": lambda: randn(3 * 1024 + 1, dtype=F16)[1:].view(3, 1024),
    "a ragged end": lambda: randn(3, 1104, dtype=F16)[:, :1101],
    "leading axes": lambda: randn(2, 4, 777, dtype=BF16)[:, 1:],
    "broadcast": lambda: randn(1, 601, dtype=F16).expand(3, 601),
    "one row": lambda: randn(4099, dtype=F16),
    "float32": lambda: randn(3, 515),
    "float64": lambda: randn(3, 515, dtype=F64),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[] if (name, layout) == ("layer_norm", "a ragged end") else SLOW)
        for name in NAMES
        for layout in UNALIGNED
    ],
)
@on("sm_90")
def test_unaligned_rows_wait_in_shared_memory(machine, monkeypatch, name, layout):
    monkeypatch.setattr(row_plans, "_MOST_BLOCKS_DOWN", 1 if layout == "leading axes" else 65535)
    x = UNALIGNED[layout]()
    with small_tiles(parks=True):
        check_op(machine, name, x, roundings=4 if x.itemsize == 2 else 16)


@SLOW
@on("sm_90")
@pytest.mark.parametrize("stream", [F16, F32])
def test_unaligned_rows_with_a_residual_wait_too(machine, stream):
    def in_steps(x, residual, weight):
        return functional.layer_norm(x + residual, (1301,), weight), x + residual

    tensors = randn(3, 1301, dtype=F16), randn(3, 1303, dtype=stream)[:, 2:], randn(1302, dtype=F16)[1:]
    with small_tiles(parks=True):
        check(
            machine,
            lambda x, r, w: ops.layer_norm(x, 1301, w, residual=r),
            in_steps,
            *tensors,
            needs=[True, True, False],
        )


@SLOW
@on("sm_90")
@pytest.mark.parametrize(("source", "dtype"), [(F16, F32), (F32, BF16), (torch.int8, F16), (torch.bool, F32)])
def test_unaligned_rows_are_converted_after_they_wait(machine, source, dtype):
    x = (randn(2, 1301) * 3).round().to(source)
    with small_tiles(parks=True):
        (found,) = on_machine(machine, lambda x: [ops.softmax(x, 1, dtype=dtype)], x)
    assert_near(found, x.to(dtype).double().softmax(1), 16)


@on("sm_90")
@pytest.mark.parametrize("name", [slow("layer_norm"), slow("rms_norm"), "softmax"])
def test_an_unaligned_row_depends_on_neither_its_place_nor_its_neighbours(machine, name):
    x = randn(1, 1301).repeat(7, 1)
    x[[1, 4]] = nan
    with small_tiles(parks=True):
        (found,) = on_machine(machine, lambda x: [plain(name, x)], x)
    assert found[[1, 4]].isnan().all()
    assert all(torch.equal(found[0], found[row]) for row in (2, 3, 5, 6))


def test_an_unaligned_row_is_read_once_and_in_whole_chunks_but_for_its_ends():
    x = random((2, 9001), np.float16)
    with tw.simulate("sm_90") as run:
        ops.softmax(x)
    assert sum(line.global_bytes for line in run.profile.values()) == 2 * x.nbytes
    assert run.instructions["ld.global.b16"] < run.instructions["cp.async.cg.shared.global"]


@SLOW
@on("sm_80")
@every_op
def test_more_bands_than_a_grid_has_blocks(machine, monkeypatch, name):
    monkeypatch.setattr(row_plans, "_MOST_BLOCKS_DOWN", 3)
    with small_tiles():
        check_op(machine, name, randn(2, 11, 128, dtype=F16))


@on("sm_80")
@pytest.mark.parametrize("name", [slow("layer_norm"), "rms_norm", slow("softmax")])
def test_without_clusters_a_wide_row_is_read_twice(machine, name):
    with small_tiles():
        check_op(machine, name, randn(2, 1200, dtype=BF16) + 3)


@pytest.mark.parametrize(("target", "width", "reads", "sends"), [("sm_90", 2000, 1, True), ("sm_80", 2000, 2, False)])
def test_a_cluster_reads_a_wide_row_once(target, width, reads, sends):
    x = random((1, width), np.float16)
    with small_tiles(), tw.simulate(target) as run:
        ops.softmax(x)
    assert sum(line.global_bytes for line in run.profile.values()) == (reads + 1) * x.nbytes
    assert any(opcode.startswith("st.async") for opcode in run.instructions) == sends
    assert {opcode for opcode in run.instructions if opcode.startswith(("ld.global", "st.global"))} == {
        "ld.global.v4.b32",
        "st.global.v4.b32",
    }


@on("sm_80")
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((2, 37, 40), 1),
        *(slow((3, 5, 7, 2), dim) for dim in range(-4, 4)),
        slow((700, 66), 0),
        slow((2, 3, 1000), -2),
        slow((6, 1, 9), 1),
        slow((), 0),
    ],
    ids=str,
)
def test_softmax_along_any_axis(machine, shape, dim):
    check_op(machine, "softmax", randn(*shape, dtype=F16), (1,), dim=dim)


@SLOW
@on("sm_90")
def test_softmax_down_long_columns_uses_a_cluster(machine):
    check_op(machine, "softmax", randn(5000, 24), dim=0)


@on("sm_80")
@pytest.mark.parametrize(("source", "dtype"), [(F16, F32), slow(F32, BF16), slow(BF16, F64), slow(torch.int32, F32)])
def test_softmax_converts_its_input_first(machine, source, dtype):
    x = (randn(4, 40) * 9).to(source)
    (found,) = on_machine(machine, lambda x: [ops.softmax(x, 1, dtype=dtype)], x)
    assert found.dtype == dtype
    assert_near(found, x.to(dtype).double().softmax(1))


@on("sm_90")
@pytest.mark.parametrize("dtype", [BF16, slow(F32), slow(F64)])
@pytest.mark.parametrize("width", [1024, slow(4200)])
def test_softmax_extremes(machine, dtype, width):
    x = randn(7, width, dtype=dtype)
    x[0], x[0, 700] = -inf, 1  # whole parts are -inf
    x[1], x[2], x[3] = -inf, torch.finfo(dtype).min, 133120
    x[4, 5], x[5, 900], x[6, 3] = nan, inf, torch.finfo(dtype).max
    with small_tiles():
        (found,) = on_machine(machine, lambda x: [ops.softmax(x)], x)
    for row, exact in zip(found, x.double().softmax(1), strict=True):
        assert_near(row, exact)


@on("sm_90")
@pytest.mark.parametrize(("width", "parks"), [slow(96, False), (1000, False), slow(4200, False), slow(4201, True)])
def test_a_large_mean_does_not_swallow_the_variance(machine, width, parks):
    x = randn(2, width) + 10_000
    with small_tiles(parks=parks):
        (found,) = on_machine(machine, lambda x: [ops.layer_norm(x, width)], x)
    assert (found - functional.layer_norm(x.double(), (width,))).abs().max() < 3e-3


LAYOUTS = {
    "an offset": lambda: randn(6 * 48 + 1, dtype=F16)[1:].view(6, 48),
    "a pitch": lambda: randn(6, 65, dtype=F16)[:, :64],
    "a ragged end": lambda: randn(6, 64, dtype=F16)[:, :61],
    "transposed": lambda: randn(40, 24, dtype=F16).T,
    "a step": lambda: randn(6, 80, dtype=F16)[:, ::2],
    "heads of a projection": lambda: randn(2, 9, 3, 4, 16, dtype=F16)[:, :, 1].transpose(1, 2),
    "broadcast": lambda: randn(1, 1, 24, dtype=F16).expand(3, 4, 24),
}


@on("sm_80")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=[] if (name, layout) == ("softmax", "heads of a projection") else SLOW)
        for name in NAMES
        for layout in LAYOUTS
    ],
)
def test_any_strides_and_alignment(machine, name, layout):
    check_op(machine, name, LAYOUTS[layout]())


@on("sm_80")
@pytest.mark.parametrize("name", [slow("layer_norm"), "rms_norm"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), slow((0, 3, 1, 2))], ids=str)
def test_several_normalised_axes(machine, name, order):
    x = randn(3, 4, 5, 6).permute(order)
    check_op(machine, name, x, x.shape[1:], roundings=16)


@SLOW
@on("sm_80")
@pytest.mark.parametrize("needs", [(0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1), (1, 1, 0)], ids=str)
def test_any_of_the_gradients_with_float32_weights(machine, needs):
    ours, theirs = (lambda x, w, b, of=of: of.layer_norm(x, (3, 8), w, b) for of in (ops, functional))
    tensors = randn(70, 3, 8, dtype=BF16), randn(8, 3).T, randn(3, 16)[:, ::2]
    found = check(machine, ours, theirs, *tensors, needs=list(map(bool, needs)))
    assert [each.dtype for each in found] == [BF16, *(t.dtype for t, need in zip(tensors, needs, strict=True) if need)]


@SLOW
@on("sm_90")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_weights_gradients_for_any_strides(machine, layout):
    check_op(machine, "layer_norm", LAYOUTS[layout](), needs=[False, True, True])


@SLOW
@on("sm_80")
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_no_weights_and_a_broadcast_gradient(machine, name):
    def gradient(of, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(getattr(of, name)(x, (20,), eps=0.1)[:, 3].sum(), x)

    x = randn(5, 20)
    assert_near(on_machine(machine, lambda x: gradient(ops, x), x)[0], gradient(functional, x.double())[0], 16)


@pytest.mark.parametrize("dtype", [BF16, slow(F64)])
def test_the_default_eps_of_rms_norm_is_torchs(dtype):
    x = torch.full((1, 8), 1e-8 if dtype is F64 else 1e-3, dtype=dtype)
    with tw.simulate("sm_80"):
        assert_near(ops.rms_norm(x, [8]), functional.rms_norm(x, [8]).double(), 1)


@on("sm_90")
@pytest.mark.parametrize(
    ("name", "stream", "p", "width"),
    [
        ("layer_norm", F32, 0.25, 72),
        slow("layer_norm", F16, 0.0, 72),
        slow("rms_norm", F16, 0.5, 601),
        slow("layer_norm", F16, 0.1, 4200),
        slow("rms_norm", F32, 0.0, 4200),
        slow("layer_norm", F16, 1.0, 72),
    ],
)
def test_residual_and_dropout(machine, name, stream, p, width):
    def fused(x, residual, weight):
        torch.manual_seed(3)
        return getattr(ops, name)(x, (width,), weight, eps=1e-5, residual=residual, dropout_p=p)

    x, residual, weight = randn(3, 4, width, dtype=F16).transpose(0, 1), randn(4, 3, width, dtype=stream), randn(width)
    with small_tiles():
        _, mask = on_machine(machine, fused, torch.ones_like(x), torch.zeros_like(residual), weight)
        assert abs(float((mask == 0).double().mean()) - p) < 0.06

        def in_steps(x, residual, weight):
            total = x * (mask != 0) / max(1 - p, 1e-9) + residual
            return getattr(functional, name)(total, (width,), weight, eps=1e-5), total

        found = check(machine, fused, in_steps, x, residual, weight)
    assert [each.dtype for each in found] == [F16, stream, F16, stream, F32]
    assert p in (0, 1) or not torch.equal(mask[0, 0], mask[0, 1])


@SLOW
@on("sm_80")
def test_dropout_alone_and_a_loss_on_the_total_alone(machine):
    def run(x):
        x = x.requires_grad_()
        first, second = (ops.rms_norm(x, 64, dropout_p=0.5) for _ in range(2))
        total = ops.layer_norm(x, 64, residual=x)[1]
        return (
            first.detach(),
            second.detach(),
            *torch.autograd.grad(first[:, 0].sum(), x),
            *torch.autograd.grad(total.sum(), x),
        )

    first, second, gradient, of_total = on_machine(machine, run, randn(6, 64))
    assert not torch.equal(first == 0, second == 0)
    assert (gradient[first == 0] == 0).all()
    assert (of_total == 2).all()


@on("sm_80")
@every_op
@pytest.mark.parametrize("shape", [(0, 256), (3, 0)], ids=str)
def test_zero_sizes(machine, name, shape):
    _, _, *of_vectors = check_op(machine, name, randn(*shape))
    assert not any(each.any() for each in of_vectors)


@on("sm_80")
@pytest.mark.parametrize("name", ["layer_norm", slow("rms_norm"), slow("softmax")])
def test_numpy_arrays_and_rows_that_are_not_numbers(machine, name):
    x = random((6, 48), np.float16)
    x[2, 5] = nan
    found = machine(lambda x: plain(name, x), x)
    tensor = torch.from_numpy(x).double()
    exact = tensor.softmax(1) if name == "softmax" else getattr(functional, name)(tensor, (48,))
    assert_near(torch.from_numpy(found), exact)


def test_negative_strides():
    x = random((6, 48), np.float16)
    with tw.simulate("sm_80"):
        np.testing.assert_array_equal(ops.softmax(x[::-1, ::-1]), ops.softmax(x[::-1, ::-1].copy()))


@settings(max_examples=30)
@given(
    st.sampled_from(sorted(row_configs.CONFIGS)),
    st.sampled_from(["sm_75", "sm_90"]),
    st.sampled_from([tw.float16, tw.float32, tw.float64]),
    st.lists(
        st.one_of(st.integers(1, 70), st.integers(500, 400_000), st.integers(1, 40_000).map(lambda n: 8 * n)),
        min_size=3,
        max_size=3,
    ),
    st.integers(0, 2),
)
def test_any_shape_gets_a_tile_that_covers_it_and_a_block_that_fits(name, target, dtype, shape, dim):
    plan = SimpleNamespace(place=SimpleNamespace(target=as_target(target)))
    x = View(0, tuple(shape), (shape[1] * shape[2], shape[2], 1), dtype, 0)
    (rows,) = as_rows(plan, [x], range(dim, dim + 1))
    launch = row_launch(plan, row_configs.CONFIGS[name], [rows, rows])
    layout = launch.tiling.layout
    assert (rows.shape[-1], prod(rows.shape)) == (shape[dim], prod(shape))
    if parked := launch.tiling.parked * layout.shape[1]:
        assert (launch.blocks - 1) * parked < shape[dim] <= launch.blocks * parked
    assert launch.tiling.loops or launch.blocks * layout.shape[1] >= shape[dim]
    assert layout.thread_count * launch.blocks_per_sm <= 1024
    assert layout.register_count <= row_configs.CONFIGS[name].elements
    assert launch.cluster <= (8 if target == "sm_90" else 1)


X = np.zeros((2, 3, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ops.layer_norm(X, (3,)), ValueError, r"last sizes of the input's \(2, 3, 8\), not \(3,\)"),
        (lambda: ops.layer_norm(X, ()), ValueError, "normalized_shape"),
        (lambda: ops.layer_norm(X, 8.0), TypeError, "must be ints"),
        (lambda: ops.layer_norm(X, 8, X[0]), ValueError, r"`weight` must have shape \(8,\)"),
        (lambda: ops.layer_norm(X, 8, bias=1.0), TypeError, "`bias` must be a torch tensor"),
        (lambda: ops.layer_norm(X, 8, eps="small"), TypeError, "eps must be a real number"),
        (lambda: ops.rms_norm(X, 8, residual=X[0]), ValueError, r"`residual` must have shape \(2, 3, 8\)"),
        (lambda: ops.rms_norm(X, 8, dropout_p=1.5), ValueError, "dropout_p is from 0 to 1"),
        (lambda: ops.rms_norm(X, 8, dropout_p=nan), ValueError, "dropout_p is from 0 to 1"),
        (lambda: ops.rms_norm(X.astype(np.int32), 8), TypeError, "`input` is int32"),
        (lambda: ops.softmax(X), ValueError, "needs `dim`"),
        (lambda: ops.softmax(X, 3), IndexError, "dim is from -3 to 2"),
        (lambda: ops.softmax(X, 1.0), TypeError, "dim must be an int"),
        (lambda: ops.softmax(X, 1, dtype=np.int32), TypeError, "not int32"),
        (lambda: ops.softmax(X.astype(np.int8), 1), TypeError, "`input` is int8"),
        (lambda: ops.softmax([1.0]), TypeError, "must be a torch tensor"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text) as raised, tw.simulate("sm_80"):
        call()
    assert isinstance(raised.value, tw.Error)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("is_strided", [False, True])
def test_offsets_past_two_to_the_31(name, is_strided):
    storage = torch.randn((2**23 + 16) * 256, dtype=BF16, device="cuda")
    x = storage.as_strided((3, 256), (2**30, 1)) if is_strided else storage.view(-1, 256)
    found = []
    for rows in (x, x[-1:].clone()):
        leaf = rows.detach().requires_grad_()
        out = plain(name, leaf)
        found.append([each[-1].clone() for each in (out, *torch.autograd.grad(out, leaf, rows))])
        del out
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("shape", [(70000, 1024), (3000, 16384), (300, 50257), (200, 131072), (3, 3_000_001)], ids=str)
def test_many_rows_are_right_and_repeat_bit_for_bit(name, shape):
    vectors = [randn(shape[1], dtype=BF16, seed=i) for i in range(2 - NAMES.index(name))]
    tensors = [each.cuda() for each in (randn(*shape, dtype=BF16), *vectors)]
    arguments = (-1,) if name == "softmax" else (shape[1:],)
    ours, theirs = (lambda x, *more, of=of: getattr(of, name)(x, *arguments, *more) for of in (ops, functional))
    first, second = (with_gradients(ours, tensors) for _ in range(2))
    for found, again, exact in zip(
        first, second, with_gradients(theirs, [each.double() for each in tensors]), strict=True
    ):
        assert torch.equal(found, again)
        assert_near(found, exact)
