"""quantized_matmul against float64: every format, target and tile, and the edges of its shapes and numbers."""

import numpy as np
import pytest
import torch
from machines import on, random, relative_error
from quantized_weights import BF16, E4M3, E8M0, FORMATS, exact_weights, launches, product, product_by, random_weights

import tilewright as tw
from tilewright import ops
from tilewright.kernels.quantized_gemm.costs import Choice, Launch, Model, pick
from tilewright.kernels.quantized_gemm.dequantize import Encoding
from tilewright.kernels.quantized_gemm.formats import FORMATS as ALL_FORMATS, Weights
from tilewright.kernels.quantized_gemm.main_loop import Columns, MainLoop
from tilewright.targets import as_target

slow, TOLERANCE = pytest.mark.exhaustive, {np.float16: 6e-4, BF16: 5e-3}


def check(machine, x, plain, bias=None, **options):
    found = machine(product, x, bias, **options, **plain)
    exact = x.astype(np.float64) @ exact_weights(**plain).T + (0 if bias is None else bias.astype(np.float64))
    assert (found.shape, found.dtype) == (exact.shape, x.dtype)
    assert relative_error(found, exact) < TOLERANCE[x.dtype.type]


@on("sm_80")
@pytest.mark.parametrize("dtype", [BF16, pytest.param(np.float16, marks=slow)])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.thinned
def test_each_weight_is_rounded_once(machine, form, dtype):
    """Every code, under scales of both signs. A row of the identity picks one column out."""
    plain = random_weights(form, 24, 128, group=64, scale_type=dtype)
    exact = exact_weights(**plain).T
    found = machine(product, np.eye(128, dtype=dtype)[::9], **plain)
    np.testing.assert_allclose(found.astype(float), exact[::9].astype(dtype).astype(float), rtol=0, atol=2**-24)


@on("sm_60", "sm_70", "sm_75", "sm_89", "sm_90", "sm_100", "sm_120")
@pytest.mark.thinned
def test_each_target(machine):
    plain = random_weights("int4", 72, 208, zeros=True, scale_type=np.float16)
    check(machine, random((2, 3, 208), np.float16), plain, random(72, np.float16))


@on("sm_75")
def test_bfloat16_keeps_its_range_on_tensor_cores_that_have_only_float16(machine):
    plain, sizes = random_weights("int4", 24, 512), np.float32([1e-30, 1, 1e30, 0, 1])[:, None]
    x = (random((5, 512)) * sizes).astype(BF16)
    exact, x[4, 7] = x.astype(float) @ exact_weights(**plain).T, np.nan
    found = machine(product, x, **plain).astype(float)
    assert max(relative_error(found[row], exact[row]) for row in range(3)) < TOLERANCE[BF16]
    assert (found[3] == 0).all() and np.isnan(found[4]).all()


@slow
@on("sm_61", "sm_70", "sm_75", "sm_86", "sm_90", "sm_100", "sm_120")
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.filterwarnings("ignore:(?s).*has no bfloat16")
def test_each_format_on_each_target(machine, form, dtype):
    check(machine, random((19, 336), dtype), random_weights(form, 70, 336, scale_type=dtype), random(70, np.float32))


@on("sm_90")
@pytest.mark.parametrize(
    ("form", "group", "scale_type", "dtype"),
    [
        ("int8", 400, np.float32, BF16),
        pytest.param("int4", 16, np.float32, np.float16, marks=slow),
        pytest.param("int4", 32, np.float16, BF16, marks=slow),
        pytest.param("int4", 48, BF16, np.float16, marks=slow),
        pytest.param("int4", 256, BF16, BF16, marks=slow),
        pytest.param("int8", 64, np.float16, np.float16, marks=slow),
        pytest.param("int8", 384, BF16, BF16, marks=slow),
    ],
)
def test_groups_zero_points_act_order_and_scales_of_another_type(machine, form, group, scale_type, dtype):
    plain = random_weights(form, 40, 400, group, scale_type, zeros=True, act_order=True)
    check(machine, random((5, 400), dtype), plain)


@slow
@on("sm_80")
@pytest.mark.parametrize("zero_type", [np.float16, np.float32, np.int64])
def test_zero_points_of_other_types(machine, zero_type):
    plain = random_weights("int4", 24, 128, 64, np.float16, zeros=True)
    plain["zeros"] = (plain["zeros"] + 1.25).astype(zero_type)
    check(machine, random((3, 128), np.float16), plain)


@on("sm_80")
@pytest.mark.thinned
@pytest.mark.parametrize("zeros", [None, np.int8([[-128], [127], [3]])])
def test_signed_codes(machine, zeros):
    codes = np.int8([-128, -1, 0, 127] * 12).reshape(3, 16)
    found = machine(
        product, np.eye(16, dtype=BF16), codes=codes, scales=np.ones((3, 1), BF16), zeros=zeros, format="int8"
    )
    np.testing.assert_array_equal(found.T, codes.astype(int) - (0 if zeros is None else zeros))


@slow
@on("sm_80")
@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("form", ["mxfp4", "int4", "e4m3"])
def test_weights_need_not_fit_the_activations_type(machine, form, dtype):
    for weights_exponent, x_exponent in ((-24, 10), (16, -20)) if dtype is np.float16 else ((-110, 100), (100, -110)):
        plain = random_weights(form, 24, 256, scale_type=np.float32)
        plain["scales"] = (plain["scales"].astype(np.float64) * 2.0**weights_exponent).astype(plain["scales"].dtype)
        check(machine, (random((3, 256)) * 2.0**x_exponent).astype(dtype), plain)


@on("sm_80")
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("form", "name", "nan"),
    [
        ("int4", "scales", BF16("nan")),
        ("e4m3", "codes", E4M3("nan")),
        ("mxfp4", "scales", E8M0("nan")),
        ("nvfp4", "scales", E4M3("nan")),
    ],
)
def test_nan_spoils_only_its_own_row_or_column(machine, form, name, nan):
    plain, x, spoilt = random_weights(form, 24, 128, 64), random((3, 128), BF16), np.zeros((3, 24), bool)
    plain[name][5, 1], x[2, 100], spoilt[:, 5], spoilt[2] = nan, np.nan, True, True
    np.testing.assert_array_equal(np.isnan(machine(product, x, **plain).astype(float)), spoilt)


def _between_nans(x):
    whole = np.full((x.shape[0] + 1, x.shape[1] + 8), np.nan, x.dtype)
    whole[:-1, :-8] = x
    return whole[:-1, :-8]


VIEWS = {
    "a vector": lambda x: x[0],
    "between NaNs": _between_nans,
    "off its alignment": lambda x: np.concatenate([x[0, :1], x.ravel()])[1:].reshape(x.shape),
    "by columns": np.asfortranarray,
    "axes that do not merge": lambda x: x.reshape(2, 3, -1).transpose(1, 0, 2),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@slow
@on("sm_90")
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(machine, view):
    plain = random_weights("int4", 24, 80, 16)
    plain |= {name: np.asfortranarray(plain[name]) for name in ("codes", "scales")}
    check(machine, VIEWS[view](random((6, 80), BF16)), plain, random(48, BF16)[::2])


@slow
@on("sm_75", "sm_90")
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 7, 5), (9, 65, 63), (33, 129, 257), (130, 200, 1031)])
def test_any_sizes(machine, m, n, k):
    check(machine, random((m, k), np.float16), random_weights("int4", n, k, 32, np.float16), random(n, np.float16))


@slow
@on("sm_80")
@pytest.mark.parametrize(("m", "n", "k"), [(0, 24, 128), (3, 0, 128), (3, 24, 0)])
def test_empty_axes(machine, m, n, k):
    bias = random(n, BF16)
    found = machine(product, random((m, k), BF16), bias, **random_weights("int4", n, k, 64))
    np.testing.assert_array_equal(found, np.broadcast_to(bias, (m, n)))


def each_launch():
    for target in ("sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"):
        for launch in launches(target):
            if launch.splits <= 2:
                for each in on(target).args[1]:
                    name = f"{each.id}-{'-'.join(map(str, (*launch.config, *launch[1:])))}"
                    yield pytest.param(*each.values, launch, marks=each.marks, id=name)


@slow
@pytest.mark.parametrize(("machine", "launch"), list(each_launch()))
def test_each_tile(machine, launch):
    m, n, k = launch.config.m + 3, launch.config.n + 8, 256 * launch.splits * launch.config.splits - 48
    plain, x = random_weights("int4", n, k, 64, np.float16, zeros=True), random((m, k), np.float16)
    found = machine(product_by, Choice(None, 0, *launch), x, bias := random(n, np.float16), **plain)
    assert relative_error(found, x.astype(float) @ exact_weights(**plain).T + bias) < TOLERANCE[np.float16]


def _first(target, **fields):
    return next(each.config for each in launches(target) if each.config._replace(**fields) == each.config)


@on("sm_90")
@pytest.mark.exhaustive
def test_splits_add_up_alike_in_a_cluster_through_memory_and_in_turn(machine):
    """So a stand-in gives the bits of the kernel that it stands for, and a batch-invariant product may use any."""
    plain, x = random_weights("int4", 40, 512, scale_type=np.float32, group=512), random((1, 512), BF16) ** 5
    ways = [
        Launch(_first("sm_90", m=8, n=64, splits=2)),
        Launch(_first("sm_90", m=32, n=64, splits=2)._replace(splits=1), 2),
        Launch(_first("sm_90"), 2, is_serial=True),
    ]
    exact = (x.astype(float) @ exact_weights(**plain).T)[0]
    bias = -exact.astype(np.float32)  # which leaves only the last bits of the float32 sums
    first, *others = (machine(product_by, Choice(None, 0, *way), x, bias, **plain) for way in ways)
    assert 0 < np.linalg.norm(first.astype(float)) < 1e-5 * np.linalg.norm(exact)
    assert [other.tobytes() for other in others] == [first.tobytes()] * 2


@on("sm_80")
def test_the_last_rows_of_the_weights_may_get_a_launch_of_their_own(machine):
    plain, x, bias = random_weights("int4", 200, 128, 64, zeros=True), random((5, 128), BF16), random(200, BF16)
    config = _first("sm_80", m=16, n=64)
    found = machine(product_by, Choice(config, 128, config, 1, False), x, bias, **plain)
    assert relative_error(found, x.astype(float) @ exact_weights(**plain).T + bias) < TOLERANCE[BF16]


@pytest.mark.parametrize("target", ["sm_70", "sm_80", "sm_90", "sm_100"])
def test_an_invariant_products_splits_do_not_depend_on_its_rows(target):
    model = Model(as_target(target), 132, None, ALL_FORMATS["int4"])
    for n, k in ((1024, 4096), (4096, 14336), (28672, 8192), (64, 100_000), (100, 30)):
        choices = [pick(model, m, n, k, True) for m in (1, 9, 17, 64, 200, 1000, 4096, 100_000)]
        assert len({each.splits * each.config.splits for each in choices}) == 1
        assert not any(each.first and each.splits * each.config.splits > 1 for each in choices)
    assert len({pick(model, m, 1024, 4096, False)[2:4] for m in (1, 4096)}) == 2


@slow
@pytest.mark.parametrize(
    ("target", "sms", "n", "k", "counts"),
    [
        *((target, 4, 64, 4096, (1, 20, 260)) for target in ("sm_70", "sm_80", "sm_90", "sm_100", "sm_120")),
        *(
            pytest.param(None, None, n, k, (1, 9, 17, 40, 100, 300, 2000), marks=pytest.mark.gpu)
            for n, k in ((1024, 4096), (4096, 14336), (28672, 1024))
        ),
    ],
)
def test_a_rows_bits_do_not_depend_on_the_batch(target, sms, n, k, counts):
    device = "cpu" if target else "cuda"
    codes, scales = torch.randint(16, (n, k), dtype=torch.uint8), torch.rand(n, k // 128).half() / 50
    row, found = torch.randn(k).half().to(device), {False: set(), True: set()}
    with tw.simulate(target, sms=sms, exact=True) if target else torch.no_grad():
        packed = ops.pack_weights(codes.to(device), scales.to(device))
        bias = -(packed.dequantize(torch.half).double() @ row.double()).float()  # which leaves the sums' last bits
        for m, is_invariant in [*((m, True) for m in counts), (counts[0], False), (counts[-1], False)]:
            x = torch.randn(m, k, device=device).half()
            x[m // 2] = row
            out = ops.quantized_matmul(x, packed, bias=bias, batch_invariant=is_invariant)
            found[is_invariant].add(tuple(out[m // 2].tolist()))
    assert len(found[True]) == 1
    assert len(found[False]) == 2 or not target


def test_the_main_loop_serves_another_kernel():
    """As a mixture of experts would use it, with one expert's weights after another's."""

    @tw.kernel(warps=4)
    def by_one_expert(x, weights, factors, expert, out, *, loop):
        total = loop.product(x, weights, (0, expert[0]), Columns(0, x.shape[1]))
        factor = tw.load(factors.tile((1, 64), (0, expert[0])), like=total) / loop.encoding.gain(x.dtype)
        tw.store(out.tile((8, 64), (0, 0)), total * factor)

    plain, x, out = random_weights("int4", 128, 128, 64), random((8, 128), BF16), np.zeros((8, 64), np.float32)
    with tw.simulate("sm_90"):
        words, scales, _, factors, _ = ops.pack_weights(**plain)._arrays
    with tw.simulate("sm_90") as run:
        weights = Weights(words.view(np.uint32), scales.view(BF16), None)
        loop = MainLoop(Encoding(ALL_FORMATS["int4"], 64), 8, 64, 64)
        by_one_expert(x, weights, factors.view(np.float32), np.int32([1]), out, loop=loop)
    assert relative_error(out, x.astype(float) @ exact_weights(**plain)[64:].astype(BF16).astype(float).T) < 1e-6
    assert {each.bank_conflicts for line, each in run.profile.items() if line.startswith("dequantize.py")} == {0}


def test_mistakes_are_named():
    x = random((3, 128), BF16)
    with tw.simulate("sm_80"):
        packed = ops.pack_weights(**random_weights("int4", 24, 128, 64))
        for message, call in {
            r"shape \(3, 64\).*last axis of 128": lambda: ops.quantized_matmul(x[:, :64], packed),
            r"shape \(\).*last axis of 128": lambda: ops.quantized_matmul(x[0, 0, ...], packed),
            "bfloat16 activations, not float32": lambda: ops.quantized_matmul(x.astype(np.float32), packed),
            "what pack_weights gives, not ndarray": lambda: ops.quantized_matmul(x, x),
            "`x` must be a torch tensor": lambda: ops.quantized_matmul(None, packed),
            r"24 rows, not shape \(128,\)": lambda: ops.quantized_matmul(x, packed, bias=x[0]),
            "`bias` is float16.*not int32": lambda: ops.quantized_matmul(x, packed, bias=np.zeros(24, np.int32)),
            "batch_invariant is False or True": lambda: ops.quantized_matmul(x, packed, batch_invariant="yes"),
        }.items():
            with pytest.raises(tw.Error, match=message):
                call()
