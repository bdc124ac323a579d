"""Two axes as one: a group of heads as rows, and the tokens of a paged cache."""

import numpy as np
import pytest
from machines import on, poisoned, random

import tilewright as tw


@on("sm_70", "sm_80", "sm_90")
@pytest.mark.parametrize(("page_size", "is_constant"), [(3, True), (5, False)])
def test_a_stream_of_pages(machine, page_size, is_constant):
    @tw.kernel
    def copy_tokens(cache, table, first, stop, out):
        tokens = cache[table][:, :, 1].flatten(page_size if is_constant else None)[first:][: stop - first]
        for step, tile in enumerate(tw.stream(lambda step: tokens.tile((16, 32), at=(16 * step - first, 0)), 2)):
            tw.copy(out.tile((16, 32), (step, 0)), tile)

    cache, table, out = (
        random((9, page_size, 2, 32), np.float16),
        np.int32([7, 2, -1, 8, 9, 0, 3]),
        poisoned((32, 32), np.float16),
    )
    machine(copy_tokens, cache, table, 2, 20, out)
    expected = np.zeros_like(out)
    expected[2:20] = np.where(np.isin(table, (-1, 9))[:, None, None], 0, cache[table % 9, :, 1]).reshape(-1, 32)[2:20]
    np.testing.assert_array_equal(out, expected)


@on("sm_90")
@pytest.mark.parametrize("rows", [None, 2, 4])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_loads_stores_and_single_rows(machine, rows, order):
    """With more rows than the second axis has, the others are zeros, and are not stored."""

    @tw.kernel(warps=1)
    def flattened(x, flat, doubled, picked):
        tile = tw.load(x.flatten(rows).tile((32, 8), (0, 0)))
        tw.store(flat.tile((32, 8), (0, 0)), tile)
        tw.store(doubled.flatten(rows).tile((32, 8), (0, 0)), 2 * tile)
        tw.store(picked.tile(8, 0), tw.load(x.flatten(rows)[7].tile(8, 0)) + x.flatten(rows)[4:][1, 2])

    x = random((5, 3, 8)).transpose(order).copy().transpose(np.argsort(order))
    flat, doubled, picked = poisoned((5 * (rows or 3), 8)), np.zeros_like(x), poisoned(8)
    machine(flattened, x, flat, doubled, picked)
    expected = np.pad(x, ((0, 0), (0, 1), (0, 0)))[:, : rows or 3].reshape(-1, 8)
    np.testing.assert_array_equal(flat, expected)
    np.testing.assert_array_equal(doubled[:, :rows], 2 * x[:, :rows])
    assert not doubled[:, rows or 3 :].any()
    np.testing.assert_array_equal(picked, expected[7] + expected[5, 2])


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x, rows: x[0, 0].flatten(), "joins two axes"),
        (lambda x, rows: x.flatten().flatten(), "flattened once"),
        (lambda x, rows: x[:, rows].flatten(), "only along the first"),
        (lambda x, rows: x.flatten()[rows], "Only one axis"),
        (lambda x, rows: x.flatten(0), "rows must be a positive"),
        (lambda x, rows: x.flatten()[6 + rows[0], 0], "Index 6 is out of bounds"),
    ],
)
def test_what_is_refused(view, message):
    @tw.kernel
    def viewed(x, rows):
        view(x, rows)

    with pytest.raises(tw.Error, match=message), tw.simulate():
        viewed(random((2, 3, 4)), np.int32([0, 1]))
