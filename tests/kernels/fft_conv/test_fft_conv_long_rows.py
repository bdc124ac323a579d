"""Rows of many blocks, whose spectra pass through memory, against NumPy's transform in float64."""

import numpy as np
import pytest
from machines import on, random, relative_error
from products import BF16, slow

import tilewright as tw
from tilewright import ops
from tilewright.kernels.fft_conv import long_row_plans
from tilewright.kernels.fft_conv.configs import butterfly_keywords
from tilewright.kernels.fft_conv.long_rows import convolve_spectra
from tilewright.kernels.fft_conv.op import LONGEST, _of_input, _of_kernel

TOLERANCES = {np.float16: 7e-4, BF16: 5.5e-3, np.float32: 6e-7}


def exact(u, kernel, gradient, causal):
    """The result and both gradients."""
    length, taps = u.shape[2], kernel.shape[1]
    size, places = 2 * length if causal else length, np.arange(min(taps, length) if causal else taps)
    folded, of_kernel = np.zeros((len(kernel), size)), np.zeros(kernel.shape)
    np.add.at(folded, (slice(None), places % size), kernel[:, places].astype(np.float64))
    x, h, g = (np.fft.rfft(each.astype(np.float64), size) for each in (u, folded, gradient))
    of_kernel[:, places] = np.fft.irfft((g * x.conj()).sum(0), size)[:, places % size]
    return np.fft.irfft(x * h, size)[..., :length], np.fft.irfft(g * h.conj(), size)[..., :length], of_kernel


def all_three(u, kernel, gradient, causal):
    out = ops.fft_conv(u, kernel, causal=causal)
    return out, _of_input(gradient, kernel, causal), _of_kernel(gradient, u, kernel.shape[1], causal)


def check(machine, shape, taps, causal, dtype=np.float16):
    inputs = random(shape, dtype), random((shape[1], taps), dtype, 1), random(shape, dtype, 2), causal
    for found, expected in zip(machine(all_three, *inputs), exact(*inputs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, dtype)
        assert relative_error(found, expected) < TOLERANCES[dtype]


@on("sm_90")
def test_a_long_row_and_its_gradients(machine):
    check(machine, (2, 1, 14400), 14400, True, BF16)


@on("sm_75")
@pytest.mark.parametrize(("blocks", "is_adjoint"), [(2, True), (13, False), (50, False), (20, True)])
def test_the_transform_from_block_to_block(machine, blocks, is_adjoint):
    keywords = butterfly_keywords(blocks, holds_sums=False)
    points, width = keywords["radices"].points, keywords["radices"].width
    x, h = random((2, 1, blocks, 2 * width)), random((1, 1, 2 * blocks - 1, 2 * width), seed=1)
    windows = h.view(np.complex64)[0, 0, np.subtract.outer(*[np.arange(blocks)] * 2) + blocks - 1].astype(complex)
    expected = np.einsum(
        "ijf,bcjf->bcif", windows.conj().swapaxes(0, 1) if is_adjoint else windows, x.view(np.complex64)
    )
    machine(convolve_spectra, x, h, blocks - 1, 2, 1 / points, is_adjoint=is_adjoint, **keywords)
    assert relative_error(x, np.ascontiguousarray(expected).view(np.float64)) < 3e-7


@slow
@on("sm_75", "sm_80", "sm_100")
@pytest.mark.parametrize(
    ("shape", "taps", "causal"),
    [
        ((2, 1, 16385), 17000, True),
        ((1, 1, 30001), 9000, True),
        ((2, 1, 12288), 300, False),
        ((1, 1, 8201), 21000, False),
    ],
)
def test_lengths_and_taps(machine, shape, taps, causal):
    check(machine, shape, taps, causal)


@slow
@on("sm_80")
@pytest.mark.parametrize(("length", "causal", "dtype"), [(LONGEST, True, BF16), (33000, False, np.float32)])
def test_the_most_blocks(machine, length, causal, dtype):
    check(machine, (1 + causal, 1, length), length, causal, dtype)


@slow
@on("sm_80")
def test_channels_go_in_turns_when_their_spectra_are_large(machine, monkeypatch):
    monkeypatch.setattr(long_row_plans, "SPECTRA_BYTES", 900_000)  # two channels' worth
    check(machine, (2, 3, 14401), 14401, True)


@slow
@on("sm_80")
@pytest.mark.parametrize(("of_u", "of_kernel", "mean"), [(5000, 2e-5, 3), (1e-5, 1000, 0)])
def test_float16_keeps_its_range_and_rows_stay_apart(machine, of_u, of_kernel, mean):
    u, kernel = (random((2, 1, 16000)) + mean) * of_u, (random((1, 16000), seed=1) + mean) * of_kernel
    u, kernel = u.astype(np.float16), kernel.astype(np.float16)
    u[0, 0, 77] = np.nan
    out = machine(ops.fft_conv, u, kernel)
    assert np.isnan(out[0, 0, 77:]).all()
    assert relative_error(out[1], exact(u, kernel, u, True)[0][1]) < 9e-4


@slow
@pytest.mark.parametrize("causal", [True, False])
def test_twice_the_length_is_little_over_twice_the_work(causal):
    def instructions(length):
        u = random((1, 1, length), BF16)
        with tw.simulate("sm_90", check=False, sms=1) as run:
            all_three(u, u[0], u, causal)
        return sum(run.instructions.values())

    assert instructions(LONGEST) < 2.3 * instructions(LONGEST // 2)
