"""Tiles that a stream need not fill with zeros past the tensor's end."""

import numpy as np
import pytest
from machines import on, poisoned, random

import tilewright as tw


@tw.kernel
def copy_tiles(x, out, *, shape, unfilled):
    """Every block of a cluster wants the same tiles."""
    for j, copy in tw.tasks((x.grid(*shape)[1], tw.cluster_shape()[1])):
        tiles = tw.stream(lambda i: x.tile(shape, (i, j), unfilled=unfilled), x.grid(*shape)[0], stages=2)
        for i, tile in enumerate(tiles):
            tw.store(out.tile(shape, (copy, i, j)), tw.load(tile))


@on("sm_90", "sm_80")
@pytest.mark.parametrize(("size", "unfilled"), [((40, 128), 0), ((147, 72), 0), ((128, 136), 1)])
def test_what_lies_inside_is_loaded(machine, size, unfilled):
    copies = 4 if machine.target == "sm_90" and size[0] == 40 else 1
    x, out = random(size, np.float16), poisoned((copies, *size), np.float16)
    machine(copy_tiles, x, out, shape=(128, 128), unfilled=unfilled, cluster=(1, copies))
    np.testing.assert_array_equal(out, np.broadcast_to(x, out.shape))


def test_only_the_strips_inside_are_written():
    x, out = np.ones((40, 128), np.float16), np.ones((1, 128, 128), np.float16)
    with tw.simulate("sm_90"):
        copy_tiles(x, out, shape=(128, 128), unfilled=0)
    assert (out[0, :40] == 1).all()
    assert (out[0, 40:48] == 0).all()
    assert (out[0, 48:] != 0).all()


@pytest.mark.parametrize("unfilled", [2, True, "rows"])
def test_it_names_an_axis(unfilled):
    x = np.ones((16, 16), np.float16)
    with tw.simulate("sm_90"), pytest.raises(ValueError, match="unfilled is 0 or 1"):
        copy_tiles(x, x[None].copy(), shape=(16, 16), unfilled=unfilled)
