"""Naming targets, and which programs a GPU gets."""

import numpy as np
import pytest
from building import launched
from products import E4M3, TWINS

import tilewright as tw
from tilewright import ops
from tilewright.cuda.printer import parts_of
from tilewright.targets import TARGETS, architecture, as_target, nearest_target


@pytest.mark.parametrize("name", ["sm_90", "sm_90a", "SM90", "90", 90, "9.0", 9.0])
def test_spellings_of_a_target(name):
    assert as_target(name).name == "sm_90"


@pytest.mark.parametrize("name", ["sm_91", "hopper", "", None, 9])
def test_unknown_targets(name):
    with pytest.raises(tw.Error, match=r"(?s)is not a target.*sm_60"):
        tw.target(name)


@pytest.mark.parametrize(
    ("gpu", "program", "chip"),
    [
        (62, 61, "sm_62"),
        (70, 70, "sm_70"),
        (75, 75, "sm_75"),
        (87, 87, "sm_87"),
        (89, 89, "sm_89"),
        (103, 103, "sm_103a"),
        (107, 107, "sm_107a"),
        (109, 103, "sm_109a"),
        (110, 110, "sm_110a"),
        (111, 103, "sm_111a"),
        (120, 120, "sm_120a"),
        (121, 121, "sm_121a"),
        (122, 120, "sm_122a"),
        (130, 120, "sm_130a"),
    ],
)
def test_a_gpu_gets_the_nearest_program_compiled_for_itself(gpu, program, chip):
    assert (nearest_target(gpu).capability, architecture(gpu)) == (program, chip)


def test_a_gpu_before_pascal_is_refused():
    with pytest.raises(tw.Error, match="sm_52; Tilewright needs sm_60"):
        nearest_target(52)


def products():
    x, scales = np.empty((1024, 1024), np.float16), np.empty((1024, 32), tw.float8_e8m0fnu.numpy)
    ops.matmul(x, x.T)
    ops.scaled_matmul(y := x.view(E4M3)[:, :1024], y.T, scales, scales.T, out_dtype=tw.float16)


def other_ops():
    x, scales = np.empty((1, 2, 1024, 64), np.float16), np.empty((1024, 1), np.float32)
    ops.scaled_matmul(y := x[0, 0].view(E4M3), y.T, scales, scales.T, out_dtype=tw.float16)
    ops.matmul(y.view(np.int8), y.view(np.int8).T)
    ops.quantize(x[0, 0], "e2m1", per=(1, 16))
    ops.syrk(x[0, 0])
    ops.attention(x, x, x, is_causal=True)
    ops.layer_norm(x, (64,))
    ops.softmax(x, -1)
    ops.linear_attention(x, x, x)
    ops.fft_conv(x[0].mT, x[0, 0].T)


@pytest.mark.parametrize("twin", TWINS)
def test_twins_have_the_same_hardware(twin):
    one, other = TARGETS[twin], TARGETS[TWINS[twin]]
    assert (one.features, one.shared_bytes) == (other.features, other.shared_bytes)


@pytest.mark.parametrize(
    ("twin", "calls"),
    [
        pytest.param(twin, calls, marks=[] if (twin, calls) == (110, products) else pytest.mark.exhaustive)
        for twin in TWINS
        for calls in (products, other_ops)
    ],
)
def test_twins_get_the_same_programs(twin, calls):
    def texts(target):
        with launched() as programs, tw.simulate(target):
            calls()
        return [parts_of(program) for program in programs]

    assert texts(twin) == texts(TWINS[twin]) != []
