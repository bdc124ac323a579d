"""Tiles of odd sizes are quick or refused, and a slower way to multiply says why."""

import re

import numpy as np
import pytest
from machines import on, random
from tile_functions import whole

import tilewright as tw


@tw.kernel
def through_registers(x, out, *, shape):
    tw.store(whole(out, shape), tw.load(whole(x, shape)))


@pytest.mark.parametrize("shape", [(130, 136), (129, 131), (1024, 256), (9999,)])
def test_a_tile_that_does_not_fit_is_refused_with_one_that_does(shape):
    x = random((8,) * len(shape))
    with pytest.raises(tw.ResourceError, match="would hold") as refusal, tw.simulate():
        through_registers(x, x.copy(), shape=shape)
    advised = tuple(map(int, re.findall(r"\d+", re.search(r"\(([\d, ]+)\) works", str(refusal.value))[1])))
    with tw.simulate():
        through_registers(x, out := np.zeros_like(x), shape=advised)
    np.testing.assert_array_equal(out, x)


@on("sm_75", "sm_80", "sm_90")
@pytest.mark.parametrize("shape", [(130, 136), (13, 131)])
@pytest.mark.thinned
def test_a_stream_and_a_copy_take_any_tile(machine, shape):
    @tw.kernel
    def streamed(x, out):
        for tile in tw.stream(lambda _: whole(x, shape), 1, stages=1):
            tw.copy(whole(out, shape), tile)

    x, out = random((140, 144), np.float16), np.zeros((140, 144), np.float16)
    machine(streamed, x, out)
    np.testing.assert_array_equal(out, np.pad(x[: shape[0], : shape[1]], [(0, 140 - shape[0]), (0, 144 - shape[1])]))
    assert len(streamed.build(machine.target, x, out).source) < 100_000


@pytest.mark.parametrize(
    ("target", "product", "note"),
    [
        ("sm_90", lambda a: tw.dot(a, a.T, precision="tf32"), None),
        ("sm_90", lambda a: tw.dot(a, a, precision="tf32"), "wgmma: in float32, B must be contiguous along the depth"),
        ("sm_100", lambda a: tw.dot(a, a, precision="tf32"), "tcgen05: in float32, B must be contiguous"),
        ("sm_90", lambda a: tw.dot(a, a.T, warps=(2, 2), precision="tf32"), "four warps down"),
        ("sm_90", lambda a: tw.dot(a.T, a.T, precision="tf32"), "A passes through registers"),
        ("sm_90", lambda a: tw.dot(a, tw.zeros((64, 64)), precision="tf32"), "takes B only from there"),
        ("sm_80", lambda a: tw.dot(tw.load(a), a, precision="tf32"), "other threads hold it"),
    ],
)
def test_a_slower_way_is_in_the_notes(target, product, note):
    @tw.kernel
    def multiply(x, out):
        tw.copy(a := tw.shared((64, 64), x.dtype), whole(x, (64, 64)))
        tw.sync()
        tw.store(whole(out, (64, 64)), product(a))

    notes = multiply.build(target, random((64, 64)), random((64, 64))).notes
    assert [note in each and each.startswith("test_no_cliffs.py:") for each in notes] == [True] * bool(note)
