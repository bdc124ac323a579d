"""Four-bit numbers, views of another width, and 16-bit arithmetic in pairs."""

import operator

import ml_dtypes
import numpy as np
import pytest
from machines import Machine, on, random, relative_error
from tile_functions import LAYOUTS, check, whole

import tilewright as tw

BF16 = ml_dtypes.bfloat16


def pack(nibbles, storage, interleaved):
    if interleaved:
        nibbles = nibbles.reshape(-1, 4, 4, 2).transpose(0, 2, 3, 1).reshape(nibbles.shape)
    return np.ascontiguousarray(nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(storage)


def codes(shape):
    return np.random.default_rng(1).integers(0, 16, shape, np.uint8)


@tw.kernel
def unpacked(words, outputs, *, shape, dtype, interleaved):
    kept = tw.shared(shape, words.dtype)
    tw.copy(kept, whole(words, shape))
    tw.sync()
    for out, source in zip(outputs, (kept, whole(words, shape), tw.load(kept)), strict=True):
        numbers = tw.packed(source, dtype, interleaved=interleaved).astype(out.dtype)
        tw.store(whole(out, numbers.shape), numbers)


@on("sm_60", "sm_75", "sm_90")
@pytest.mark.parametrize("dtype", [tw.int4, tw.uint4, tw.float4_e2m1fn])
@pytest.mark.parametrize(
    ("shape", "storage", "interleaved"),
    [
        ((64, 128), np.int32, True),
        ((24, 96), np.uint8, True),
        ((64, 64), np.int32, False),
        ((16, 32), np.uint8, False),
        ((3, 24), np.int16, False),
        ((160,), np.uint32, True),
    ],
)
@pytest.mark.thinned
def test_every_number_is_unpacked_exactly(machine, dtype, shape, storage, interleaved):
    nibbles = codes(shape)
    words = pack(nibbles, storage, interleaved)
    outputs = tuple(np.zeros(shape, each) for each in (BF16, np.float16, np.float32))
    machine(unpacked, words, outputs, shape=words.shape, dtype=dtype, interleaved=interleaved)
    for out in outputs:
        np.testing.assert_array_equal(out.astype(np.float32), nibbles.view(dtype.numpy).astype(np.float32))


@tw.kernel
def four_bit_product(x, words, scales, zeros, out, *, weights_are_b=False):
    def tiles(step):
        return (
            x.tile((16, 128), (0, step)),
            words.tile((64, 16), (0, step)),
            *(each.tile((2, 64), (step, 0)) for each in (scales, zeros)),
        )

    total = tw.accumulator((16, 64), warps=(1, 4)) if weights_are_b else tw.accumulator((64, 16))
    for a, b, scale, zero in tw.stream(tiles, x.shape[1] // 128):
        numbers = tw.packed(b, tw.uint4, interleaved=True)
        if weights_are_b:
            tw.mma(total, a, tw.dequantize(numbers, scale.T, zero.T, rows_like=total.T).T)
        else:
            tw.mma(total, tw.dequantize(numbers, scale.T, zero.T), a.T)
    tw.store(whole(out, (16, 64)), total if weights_are_b else total.T)


@on("sm_75", "sm_80", "sm_90", "sm_100")
@pytest.mark.parametrize("weights_are_b", [False, True])
@pytest.mark.thinned
def test_dequantized_weights_are_an_operand_where_they_lie(machine, weights_are_b):
    dtype = np.float16 if machine.target == "sm_75" else BF16
    x, nibbles, scales, zeros = random((16, 256), dtype), codes((64, 256)), random((4, 64), dtype), codes((4, 64))
    weights = (nibbles.astype(np.float32) - zeros.T.repeat(64, 1)) * scales.T.repeat(64, 1).astype(np.float32)
    arguments = x, pack(nibbles, np.int32, True), scales, zeros, np.zeros((16, 64), np.float32)
    machine(four_bit_product, *arguments, weights_are_b=weights_are_b)
    assert relative_error(arguments[-1], x.astype(np.float64) @ weights.astype(dtype).astype(np.float64).T) < 1e-6
    notes = four_bit_product.build(machine.target, *arguments, weights_are_b=weights_are_b).notes
    assert not any("through shared memory" in note for note in notes)


@on("sm_80")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
def test_a_view_of_another_width(machine, layout, dtype):
    x = random((64, 16)).view(np.int32)
    check(
        machine,
        lambda tile: (tile.view(dtype), tile.view(dtype).view(tw.int32)),
        [x],
        (x.view(dtype), x),
        layout=layout,
    )


@on("sm_75", "sm_80", "sm_90")
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_pairs_round_as_float32_and_back_does(machine, dtype):
    a, b = np.random.default_rng(0).integers(0, 2**16, (2, 32, 128), np.uint16).view(dtype)
    b[::2] = a[::2, ::-1] = random((16, 128), dtype)
    functions = operator.add, operator.sub, operator.mul, lambda x, _: x * 0.1, lambda x, _: 3 - x
    with np.errstate(all="ignore"):
        expected = tuple(f(a.astype(np.float32), b.astype(np.float32)).astype(dtype) for f in functions)
    check(machine, lambda x, y: tuple(f(x, y) for f in functions), [a, b], expected)


def test_pairs_take_one_instruction():
    x = random((32, 8), np.float16)
    with tw.simulate("sm_75") as run:
        check(lambda kernel, *a, **k: kernel(*a, **k), lambda tile: tile * tile, [x], x * x, warps=1)
    assert run.instructions["mul.rn.f16x2"] == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile: tile.view(tw.int4), "tw.packed"),
        (lambda tile: tw.shared(8, tw.uint4), "narrower than a byte"),
        (lambda tile: tile[:, :3].view(tw.int32), "do not divide"),
        (lambda tile: tw.packed(tile, tw.int8), "gives tw.int4"),
        (lambda tile: tw.packed(tile.astype(tw.float32), tw.int4), "tile of integers"),
        (lambda tile: tw.packed(tile, tw.int4, interleaved=True), "multiple of 32"),
        (lambda tile: tw.dequantize(tw.packed(tile, tw.int4), 1.0, 0.5), "zero point is an integer"),
        (lambda tile: tw.dequantize(tw.packed(tile, tw.int4), tw.zeros((8, 3))), "3 groups"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(tw.Error, match=message):
        check(Machine("sm_80", False), function, [codes((8, 8))], codes((8, 8)))
