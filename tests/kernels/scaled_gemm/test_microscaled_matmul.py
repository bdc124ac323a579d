"""`scaled_matmul` in MXFP8, MXFP4 and NVFP4."""

import numpy as np
import pytest
from building import compiled, launched
from microscaled import E8M0, FORMATS, dequantized, operand
from products import BF16, E4M3, E5M2, EVERY_TARGET, assert_refused, counted, force, issued, sampled, slow, wide

import tilewright as tw
from tilewright import ops

NATIVE = ["sm_100", "sm_103", "sm_120"]
KINDS = {"mxfp8": "kind::mxf8f6f4", "mxfp4": "kind::mxf4", "nvfp4": "kind::mxf4nvf4"}
every_format = pytest.mark.parametrize("name", FORMATS)


def formats(*usual):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in usual else [slow]) for n in FORMATS])


def check(machine, name, shape, arrange=lambda x: x, factor=1.0, types=None, **options):
    (m, n, k), form, options = shape, FORMATS[name], {"out_dtype": np.float32} | options
    forms = [form._replace(element=each) for each in types or (form.element,) * 2]
    (a, scale_a), (b, scale_b) = operand(forms[0], m, k, 1), operand(forms[1], n, k, 2)
    left, right = dequantized(a, scale_a, form.block), dequantized(b, scale_b, form.block)
    result, run = counted(machine, ops.scaled_matmul, *map(arrange, (a, b.T, scale_a, scale_b.T)), **options)
    assert (result.dtype, result.shape) == (options["out_dtype"], (m, n))
    last_place = 2e-6 if result.dtype == np.float32 else 4e-3
    assert (abs(wide(result) - factor * left @ right.T) <= last_place * factor * abs(left) @ abs(right.T)).all()
    return run


@sampled(["sm_100", "sm_120"], EVERY_TARGET)
@every_format
@pytest.mark.thinned
def test_by_the_instruction_or_else_by_conversion(machine, name):
    if run := check(machine, name, (40, 24, 290)):
        assert bool(issued(run, KINDS[name], "block_scale")) == (machine.target in NATIVE)


@sampled([], [*NATIVE, "sm_80"])
@every_format
def test_several_tiles_and_many_steps(machine, name):
    check(machine, name, (270, 136, 1100), out_dtype=BF16)


@sampled([], NATIVE)
@every_format
@pytest.mark.parametrize("cut", [False, True])
def test_the_largest_tiles_whole_and_cut_along_the_depth(machine, monkeypatch, name, cut):
    force(monkeypatch, config=0, cut=cut)
    if run := check(machine, name, (100, 112, 1056) if cut else (264, 272, 288), factor=0.5, tensor_scale_b=0.5):
        assert issued(run, "block_scale", "mma.sync" if machine.target == "sm_120" else "cta_group::2")


@sampled([], ["sm_100"])
@every_format
def test_wide_tiles_in_one_block(machine, monkeypatch, name):
    force(monkeypatch, config=1)
    check(machine, name, (130, 300, 544))


@slow
@every_format
def test_both_instructions_round_alike(name):
    (a, scale_a), (b, scale_b), results = operand(FORMATS[name], 8, 128, 1), operand(FORMATS[name], 8, 128, 2), []
    for target in ("sm_100", "sm_120"):
        with tw.simulate(target, exact=True):
            results.append(ops.scaled_matmul(a, b.T, scale_a, scale_b.T, out_dtype="f32"))
    exact = dequantized(a, scale_a, FORMATS[name].block) @ dequantized(b, scale_b, FORMATS[name].block).T
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], exact, rtol=0, atol=1e-6 * abs(exact).max())


@sampled([], [*NATIVE, "sm_75"])
@pytest.mark.parametrize("types", [(E5M2, E4M3), (E4M3, E5M2), (E5M2, E5M2)], ids=["5x4", "4x5", "5x5"])
def test_either_fp8_on_either_side(machine, types):
    check(machine, "mxfp8", (24, 40, 64), types=types)


def other_order(x):
    return np.asfortranarray(x) if x.flags.c_contiguous else np.ascontiguousarray(x)


def amid_nans(x):
    """At an odd address, with steps of two. 0xff is NaN in fp8 and in e8m0."""
    whole = np.full((2 * x.shape[0] + 3, 2 * x.shape[1] + 65), 0xFF, np.uint8).view(x.dtype)
    view = whole[1::2, 2::2][: x.shape[0], : x.shape[1]]
    view[...] = x
    return view


def before_nans(x):
    """Aligned, so it is read in place."""
    if not x.flags.c_contiguous:
        return before_nans(x.T).T
    whole = np.full((x.shape[0] + 128, 256), 0xFF, np.uint8).view(x.dtype)
    whole[: x.shape[0], : x.shape[1]] = x
    return whole[: x.shape[0], : x.shape[1]]


@sampled(["sm_120"], [*NATIVE, "sm_80", "sm_60"])
@formats("mxfp8")
@pytest.mark.parametrize(
    "arrange", [*(pytest.param(each, marks=slow) for each in (other_order, amid_nans)), before_nans]
)
def test_any_strides_and_nothing_from_past_the_edges(machine, name, arrange):
    check(machine, name, (19, 35, 70), arrange)


@sampled([], [*NATIVE, "sm_80"])
@every_format
@pytest.mark.parametrize("shape", [(0, 8, 32), (8, 0, 32), (8, 8, 0), (1, 1, 2), (1, 1, 4), (1, 130, 34), (3, 1, 64)])
def test_empty_and_tiny_products(machine, name, shape):
    check(machine, name, shape)


@sampled(["sm_80"], NATIVE)
def test_tensor_scales_are_tensors_or_numbers(machine):
    scales = {"tensor_scale_a": np.array(0.25, np.float32), "tensor_scale_b": 3}
    check(machine, "nvfp4", (16, 16, 32), factor=0.75, out_dtype=np.float16, **scales)


@sampled(["sm_80"], [*NATIVE, "sm_75"])
def test_the_ends_of_e8m0(machine):
    a, b = np.ones((3, 32), E4M3), np.ones((2, 32), E4M3).T
    scale_a, scale_b = np.array([[0], [127], [255]], np.uint8).view(E8M0), np.array([[254, 27]], np.uint8).view(E8M0)
    result = machine(ops.scaled_matmul, a, b, scale_a, scale_b, out_dtype="f32")
    np.testing.assert_array_equal(result, [[32, 0], [np.inf, 2.0**-95], [np.nan, np.nan]])


@sampled([], [*NATIVE, "sm_80"])
def test_an_e4m3_scale_has_no_sign(machine):
    ones, scales = np.full((2, 8), 0x22, np.uint8), np.array([[-2], [np.nan]], E4M3)
    result = machine(ops.scaled_matmul, ones, ones.T, scales, np.ones((1, 2), E4M3), out_dtype="f32")
    np.testing.assert_array_equal(result, [[32, 32], [np.nan, np.nan]])


@slow
@pytest.mark.parametrize("target", [*NATIVE, "sm_75", "sm_90"])
@every_format
def test_every_kernel_builds_without_spills(target, name):
    form = FORMATS[name]
    with launched() as built, tw.simulate(target):
        for x in (np.zeros((1024, 1024), BF16), np.zeros((1001, 1001), np.float32).T):
            a, scale, *of_tensor = ops.quantize(x, "e2m1" if form.is_fp4 else "e4m3", per=(1, form.block))
            ops.scaled_matmul(a, a.T, scale, scale.T, out_dtype=x.dtype, tensor_scale_a=next(iter(of_tensor), None))
    assert [program.name for program in built].count("gemm") >= 2
    for binary in compiled(built):
        assert (binary.spill_bytes, binary.notes) == (0, [])


FP8, PACKED = np.ones((64, 64), E4M3), np.ones((64, 64), np.uint8)
MX, NV, ONE = np.ones((64, 2), E8M0), np.ones((64, 8), E4M3), np.ones((), np.float32)


def call(a=FP8, b=FP8, scale_a=MX, scale_b=MX.T, **options):
    return lambda: ops.scaled_matmul(a, b, scale_a, scale_b, out_dtype=BF16, **options)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (call(b=PACKED), TypeError, "cannot be multiplied by float4_e2m1fn_x2"),
        (call(scale_b=ONE), TypeError, "with float32 scales"),
        (call(scale_b=1.0), TypeError, "`scale_b` is a tensor with a scale for each block"),
        (call(scale_a=NV, scale_b=NV.T), TypeError, r"fp8 with e8m0 scales \(MXFP8\)"),
        (call(PACKED, PACKED, ONE, ONE), TypeError, "float4_e2m1fn_x2 with float32 scales"),
        (call(PACKED, PACKED, NV, MX.T), TypeError, "Both sides have one format"),
        (call(PACKED, PACKED), ValueError, r"each 32 of the 128 numbers along k, it has shape \(64, 4\)"),
        (call(PACKED, PACKED[:32], NV, NV.T), ValueError, "packed along k on both sides"),
        (call(scale_b=MX), ValueError, r"`scale_b` has shape \(64, 2\).* \(2, 64\)"),
        (call(scale_a=MX.ravel()), ValueError, r"`scale_a` has shape \(128,\)"),
        (call(a=FP8.view(E8M0)), TypeError, "not float8_e8m0fnu and"),
        (call(tensor_scale_a=np.ones(2, np.float32)), ValueError, "`tensor_scale_a` has one element"),
        (call(tensor_scale_b=np.ones(1)), TypeError, "`tensor_scale_b` must be float32"),
        (call(scale_a=ONE, scale_b=ONE, tensor_scale_a=2.0), ValueError, "goes with e8m0 or e4m3 scales"),
    ],
)
def test_bad_arguments(call, kind, message):
    assert_refused(call, kind, message)
