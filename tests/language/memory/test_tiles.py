import ml_dtypes
import numpy as np
import pytest
from machines import on, poisoned, random, relative_error

import tilewright as tw
from tilewright import dtypes

BF16 = ml_dtypes.bfloat16
GENERATIONS = ["sm_60", "sm_70", "sm_75", "sm_80", "sm_90", "sm_120"]


def bit_patterns(shape, dtype):
    bits = np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] * dtype.size), np.uint8)
    return (bits & 1 if dtype is tw.bool_ else bits).view(dtype.numpy)


@tw.kernel
def round_trip(x, by_copy, by_registers, *, shape, swizzle=None, order="row"):
    tile = tw.shared(shape, x.dtype, swizzle=swizzle, order=order)
    tw.copy(tile, x.tile(shape, (0, 0)))
    tw.sync()
    tw.copy(by_copy.tile(shape, (0, 0)), tile)
    tw.store(by_registers.tile(shape[::-1], (0, 0)), tw.load(tile.T))


@on("sm_75", "sm_90")
@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.thinned
def test_every_swizzle_keeps_every_bit(machine, dtype):
    for swizzle in (0, 32, 64, 128):
        shape = (64, max(16, swizzle // dtype.size))
        x = bit_patterns(shape, dtype)
        copied, transposed = np.zeros_like(x), np.zeros(shape[::-1], x.dtype)
        machine(round_trip, x, copied, transposed, shape=shape, swizzle=swizzle)
        assert copied.tobytes() == x.tobytes() == transposed.T.tobytes()


@on("sm_80")
@pytest.mark.parametrize("shape", [(16, 16), (16, 48), (5, 33), (128, 176)])
@pytest.mark.parametrize("warps", [3, 4, 8])
@pytest.mark.thinned
def test_copies_stay_inside_their_tile(machine, shape, warps):
    x = random((shape[0] + 8, shape[1] + 8), BF16)
    copied, transposed = poisoned(x.shape, BF16), poisoned(x.shape[::-1], BF16)
    machine(round_trip, x, copied, transposed, shape=shape, order="column" if warps == 3 else "row", warps=warps)
    expected = poisoned(x.shape, BF16)
    expected[: shape[0], : shape[1]] = x[: shape[0], : shape[1]]
    assert copied.tobytes() == expected.tobytes() == transposed.T.tobytes()


@on("sm_75", "sm_80", "sm_90")
@pytest.mark.parametrize("at", [(-3, -8), (2, 5), (8, 16)])
def test_tiles_that_stick_out_load_zeros(machine, at):
    @tw.kernel
    def window(x, direct, through_shared, *, at):
        tw.store(direct.tile((16, 32), (0, 0)), tw.load(x.tile((16, 32), at=at)))
        tile = tw.shared((16, 32), x.dtype)
        tw.copy_async(tile, x.tile((16, 32), at=at))
        tw.copy_wait()
        tw.copy(through_shared.tile((16, 32), (0, 0)), tile)

    x = random((12, 24), np.float16)[:, :21]
    outs = [poisoned((16, 32), np.float16) for _ in range(2)]
    machine(window, x, *outs, at=at)
    expected = np.pad(x, 40)[40 + at[0] :, 40 + at[1] :][:16, :32]
    np.testing.assert_array_equal(outs, [expected, expected])


@on("sm_90")
def test_declared_strides_are_used(machine):
    @tw.kernel(warps=1)
    def pick(x, out):
        out[0], out[1], out[2] = x[1, 0], x[2][3], x.T[3, 1]

    out = np.zeros(3, np.int32)
    machine(pick, np.arange(64, dtype=np.int32).reshape(4, 16)[:, :8], out)
    assert out.tolist() == [16, 35, 19]


def layout_source(kind, shape):
    """The layouts that a target gives to loads and to accumulators."""
    if kind == "spread":
        return tw.zeros(shape)
    return tw.accumulator(shape, warps=(2, 2), transposed=kind == "transposed")


@tw.kernel
def reduce_all(x, rows, columns, whole, *, shape, kind):
    tile = tw.load(x.tile(shape, (0, 0)), like=layout_source(kind, shape))
    for i, reduce in enumerate((tile.sum, tile.max, tile.min)):
        tw.store(rows.tile(shape[0], (i, 0)), reduce(1))
        tw.store(columns.tile((1, shape[1]), (i, 0)), reduce(0, keepdims=True))
        everything = reduce()
        if tw.thread_index() == 77:
            whole[i] = everything


def check_reductions(machine, shape, kind, dtype):
    x = np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)
    rows, columns, whole = np.zeros((3, shape[0]), dtype), np.zeros((3, shape[1]), dtype), np.zeros(3, dtype)
    machine(reduce_all, x, rows, columns, whole, shape=shape, kind=kind)
    for result, axis in ((rows, 1), (columns, 0), (whole, None)):
        np.testing.assert_array_equal(result, [x.sum(axis), x.max(axis), x.min(axis)])


@on(*GENERATIONS)
@pytest.mark.parametrize("kind", ["spread", "accumulator", "transposed"])
@pytest.mark.thinned
def test_reductions_follow_each_targets_layouts(machine, kind):
    check_reductions(machine, (32, 96), kind, np.float32)


@on("sm_90")
@pytest.mark.filterwarnings("ignore:(?s).*spills")  # odd sides leave every thread a whole copy
@pytest.mark.parametrize("shape", [(1, 48), (1, 96), (7, 33), (64, 1), (3, 1024)])
@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float64])
def test_reductions_at_any_size(machine, shape, dtype):
    check_reductions(machine, shape, "spread", dtype)


@on(*GENERATIONS)
@pytest.mark.parametrize("kind", ["spread", "accumulator", "transposed"])
def test_broadcasts_and_masks_follow_each_targets_layouts(machine, kind):
    @tw.kernel
    def causal_softmax(x, bias, out, *, kind):
        scores = tw.load(x.tile((32, 96), (0, 0)), like=layout_source(kind, (32, 96)))
        scores += tw.load(bias.tile(96, 0), like=scores)
        row, column = tw.indices(scores)
        visible = column <= 3 * row
        scores = tw.where(visible, scores, -float("inf"))
        weights = tw.exp(scores - scores.max(1, keepdims=True))
        tw.store(out.tile((32, 96), (0, 0)), weights / weights.sum(1)[:, None], mask=visible)

    x, bias, out = random((32, 96)), random(96, seed=1), poisoned((32, 96))
    machine(causal_softmax, x, bias, out, kind=kind)
    weights = np.where(np.arange(96) <= 3 * np.arange(32)[:, None], np.exp(x + bias), np.nan)
    np.testing.assert_allclose(out, weights / np.nansum(weights, 1, keepdims=True), rtol=1e-5)


@on("sm_75", "sm_90")
def test_each_warp_and_warpgroup_has_its_own_tile(machine):
    @tw.kernel(warps=8)
    def sums(x, by_warp, by_group):
        with tw.warpgroup_scope() as group:
            tw.store(by_group.tile(64, (group, 0)), tw.load(x.tile((32, 64), (group, 0))).sum(0))
            with tw.warp_scope() as warp:
                row = 4 * group + warp
                tw.store(by_warp.tile(64, (row, 0)), tw.load(x.tile((8, 64), (row, 0))).sum(0))

    x = np.random.default_rng(0).integers(0, 99, (64, 64), np.int32)
    by_warp, by_group = np.zeros((8, 64), np.int32), np.zeros((2, 64), np.int32)
    machine(sums, x, by_warp, by_group)
    np.testing.assert_array_equal(by_warp, x.reshape(8, 8, 64).sum(1))
    np.testing.assert_array_equal(by_group, x.reshape(2, 32, 64).sum(1))


@on("sm_70", "sm_90")
def test_convert_moves_a_tile_between_layouts(machine):
    @tw.kernel
    def symmetric(x, out):
        tile = tw.load(x.tile((48, 48), (0, 0)))
        tw.store(out.tile((48, 48), (0, 0)), tile + tw.convert(tile.T, like=tile))

    x, out = random((48, 48)), poisoned((48, 48))
    machine(symmetric, x, out)
    np.testing.assert_array_equal(out, x + x.T)


@tw.kernel(warps=1)
def mapped(x, out, *, function):
    tw.store(out.tile(64, 0), function(tw.load(x.tile(64, 0))).astype(out.dtype))


@on("sm_90")
@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "rsqrt"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions(machine, name, dtype):
    x, out = np.linspace(0.1, 7, 64).astype(dtype), poisoned(64, dtype)
    machine(mapped, x, out, function=getattr(tw, name))
    np.testing.assert_allclose(out, x**-0.5 if name == "rsqrt" else getattr(np, name)(x), rtol=4 * np.finfo(dtype).eps)


@on("sm_75", "sm_90")
def test_bfloat16_arithmetic_is_on_values_not_bits(machine):
    x, out = np.resize(np.array([1.5, -3], BF16), 64), poisoned(64)
    machine(mapped, x, out, function=lambda tile: tw.where(tile < -1, 1, tile + 2))
    assert out[:2].tolist() == [3.5, 1]


@on("sm_75", "sm_90")
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float8_e4m3fn, tw.float8_e5m2], ids=str)
def test_narrow_floats_round_to_even_and_fp8_saturates(machine, dtype):
    @tw.kernel
    def there_and_back(x, out):
        for i in tw.tasks(x.grid(1024)[0]):
            tw.store(out.tile(1024, i), tw.load(x.tile(1024, i)).astype(dtype).astype(tw.float32))

    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16)[:: 1 if dtype.size == 1 else 17].view(dtype.numpy)[:4000]
        exact = np.unique(exact.astype(np.float32))
        edges = [448, 464, 465, 1000, -1000, 1e30, np.inf, -np.inf, np.nan, 1e-30]
        x = np.concatenate([exact, exact[1:] / 2 + exact[:-1] / 2, exact * 1.01, edges], dtype=np.float32)
        largest = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.size == 1 else np.inf
        expected = np.clip(x, -largest, largest).astype(dtype.numpy).astype(np.float32)
    out = np.zeros_like(x)
    machine(there_and_back, x, out)
    np.testing.assert_array_equal(out, expected)


@on("sm_90")
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_floats_become_integers_by_truncation_and_clamp(machine, dtype):
    x, out = np.resize(np.float32([1.9, -1.9, 1e30, -1e30, np.nan]), 64), np.ones(64, dtype)
    machine(mapped, x, out, function=lambda tile: tile)
    limits = np.iinfo(dtype)
    assert out[:5].tolist() == [1, max(-1, limits.min), limits.max, limits.min, 0]


@on("sm_90")
def test_later_shared_scopes_reuse_memory(machine):
    @tw.kernel
    def twice(x, out):
        for i in range(3):
            with tw.shared_scope():
                tile = tw.shared((256, 128), x.dtype)
                tw.copy(tile, x.tile((256, 128), (i, 0)))
                tw.sync()
                tw.copy(out.tile((128, 256), (0, i)), tile.T)

    x, out = random((768, 128)), poisoned((128, 768))
    machine(twice, x, out)
    np.testing.assert_array_equal(out, x.T)


@tw.kernel
def product(a, b, c, *, shape, sources, split=None, transposed=False):
    m, n, k = shape

    def operand(tile, source):
        if source == "registers":
            return tw.load(tile)
        held = tw.shared(tile.shape, tile.dtype, order=source)
        tw.copy(held, tile)
        tw.sync()
        return held

    x, y = operand(a.tile((m, k), (0, 0)), sources[0]), operand(b.tile((k, n), (0, 0)), sources[1])
    total = tw.accumulator((m, n), c.dtype, warps=split, transposed=transposed)
    total += 7
    tw.mma(total, x, y, overwrite=True)
    total *= 2
    tw.mma(total, x, y)
    tw.store(c.tile((m, n), (0, 0)), total)


def check_product(machine, shape, dtype=np.float16, total=np.float32, sources=("row", "row"), **options):
    m, n, k = shape
    a, b = (np.random.default_rng(i).integers(-4, 5, s).astype(dtype) for i, s in enumerate([(m, k), (k, n)]))
    c = np.zeros((m, n), total)
    machine(product, a, b, c, shape=shape, sources=sources, **options)
    np.testing.assert_array_equal(c, 3 * a.astype(np.float64) @ b.astype(np.float64))


@on(*GENERATIONS)
@pytest.mark.parametrize("sources", [("registers", "column"), ("column", "registers"), ("registers", "registers")])
@pytest.mark.thinned
def test_mma_takes_operands_from_anywhere(machine, sources):
    check_product(machine, (128, 48, 32), sources=sources)


@on("sm_70", "sm_80", "sm_90")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 176, 48), {}),
        ((64, 64, 24), {}),
        ((48, 64, 32), {"transposed": True}),
        ((64, 96, 16), {"split": (4, 2), "warps": 8}),
        ((192, 32, 128), {"warps": 12}),
        ((16, 16, 16), {"warps": 1}),
    ],
)
@pytest.mark.thinned
def test_mma_shapes(machine, shape, options):
    check_product(machine, shape, **options)
    check_product(machine, shape, sources=("column", "column"), **options)


@on("sm_75", "sm_89", "sm_90")
@pytest.mark.filterwarnings("ignore:(?s).*(has no bfloat16|has no float8|spills)")
@pytest.mark.parametrize(
    ("dtype", "total"),
    [
        (BF16, np.float32),
        (np.float32, np.float32),
        (np.float64, np.float64),
        (np.int8, np.int32),
        (ml_dtypes.float8_e4m3fn, np.float32),
    ],
)
@pytest.mark.thinned
def test_mma_types(machine, dtype, total):
    check_product(machine, (64, 32, 32), dtype, total, ("row", "column"))
    check_product(machine, (64, 32, 32), dtype, total, ("registers", "row"))


@on("sm_90")
def test_float32_operands_are_not_cut_to_tf32(machine):
    a, c = np.eye(64, 16, dtype=np.float32) * (1 + 2**-12), poisoned((64, 16))
    machine(product, a, np.eye(16, dtype=np.float32), c, shape=(64, 16, 16), sources=("row", "row"))
    assert c[0, 0] == 3 * 1.000244140625


@on("sm_80", "sm_90")
def test_store_then_load_of_one_tensor(machine):
    @tw.kernel
    def accumulate(a, c):
        tile = tw.load(a.tile((64, 64), (0, 0)))
        for _ in tw.loop(3):
            total = tw.accumulator((64, 64))
            total += tw.load(c.tile((64, 64), (0, 0)), like=total)
            tw.mma(total, tile, tile.T)
            tw.store(c.tile((64, 64), (0, 0)), total)

    a, c = random((64, 64), np.float16), np.zeros((64, 64), np.float32)
    machine(accumulate, a, c)
    assert relative_error(c, 3 * a.astype(np.float64) @ a.T.astype(np.float64)) < 1e-6


@on("sm_80", "sm_90")
@pytest.mark.parametrize("depth", [32, 48, 96])
def test_mma_on_parts_that_start_in_the_middle_of_a_panel(machine, depth):
    @tw.kernel
    def by_parts(a, out, *, depth):
        whole, total = tw.shared((64, 192), a.dtype), tw.accumulator((64, 64))
        tw.copy(whole, a.tile((64, 192), (0, 0)))
        tw.sync()
        for step in tw.loop(192 // depth):
            tw.mma(total, whole.tile((64, depth), (0, step)), whole.T.tile((depth, 64), (1, 0)))
        tw.store(out.tile((64, 64), (0, 0)), total)

    a, out = random((64, 192), np.float16), poisoned((64, 64))
    machine(by_parts, a, out, depth=depth)
    parts = a.astype(np.float64).reshape(64, -1, depth)
    assert relative_error(out, parts.sum(1) @ parts[:, 1].T) < 1e-6


@on("sm_90")
def test_narrow_types_keep_their_values(machine):
    @tw.kernel(warps=1)
    def narrow(small, half, x, out):
        out[0] = tw.load(x.tile(64, small[0])).max()
        out[1], out[2] = tw.cdiv(small[1], 16), int(small[1]) + int(small[1])
        out[3], out[4] = half[0] == 0.1, half[0] if small[0] == 0 else 1e6

    out = np.zeros(5, np.float32)
    machine(narrow, np.uint8([5, 250]), np.float16([0.1]), np.arange(400, dtype=np.float32), out)
    assert out.tolist() == [383, 16, 500, 1, 1e6]


@on("sm_80")
@pytest.mark.parametrize("size", [5, 32, 256])
def test_update_in_place_where_threads_hold_copies(machine, size):
    @tw.kernel
    def doubled(x, out, *, size):
        for _ in tw.loop(3):
            tw.store(x.tile(size, 0), tw.load(x.tile(size, 0)) * 2)
        out[tw.thread_index()] = tw.load(x.tile(size, 0)).sum()

    x, out = np.ones(size, np.float32), poisoned(128)
    machine(doubled, x, out, size=size)
    assert (x == 8).all()
    assert (out == 8 * size).all()


@on("sm_80")
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 24), (np.float16, 21), (np.int8, 16), (np.float64, 5)])
def test_a_load_fills_what_it_does_not_read(machine, dtype, width):
    @tw.kernel(warps=1)
    def padded(x, rows, out):
        tile = x.tile((16, 32), at=(-2, 0))
        plain = tw.load(tile, fill=-7)
        staged, is_odd = tw.shared((16, 32), x.dtype), tw.indices(plain)[1] % 2 == 1
        tw.store(staged, plain)
        tw.sync()
        loads = plain, tw.load(tile, like=plain, mask=is_odd, fill=5), tw.load(staged, like=plain, mask=is_odd, fill=3)
        for i, loaded in enumerate((*loads, tw.load(x[rows].tile((16, 32), (0, 0)), fill=9))):
            tw.store(out.tile((16, 32), (i, 0, 0)), loaded)

    x, out = (10 * random((11, 32))).astype(dtype)[:, :width], np.zeros((4, 16, 32), dtype)
    machine(padded, x, np.array([4, -1, 11]), out)
    is_odd, edges = np.arange(32) % 2, [(2, 3), (0, 32 - width)]
    np.testing.assert_array_equal(out[0], np.pad(x, edges, constant_values=-7))
    np.testing.assert_array_equal(out[1], np.where(is_odd, np.pad(x, edges, constant_values=5), 5))
    np.testing.assert_array_equal(out[2], np.where(is_odd, out[0], 3))
    np.testing.assert_array_equal(out[3], np.pad(x[4:5], [(0, 15), edges[1]], constant_values=9))


def test_a_complex_load_fills_each_part():
    @tw.kernel(warps=1)
    def padded(x, out):
        for i, fill in enumerate((2, 3 - 4j)):
            z = tw.load(tw.Complex(x[0], x[1]).tile(32, 0), fill=fill)
            tw.store(tw.Complex(out[i, 0], out[i, 1]).tile(32, 0), z)

    x, out = random((2, 31)), np.zeros((2, 2, 32), np.float32)
    with tw.simulate("sm_80"):
        padded(x, out)
    assert (out[..., :31] == x).all()
    assert out[..., 31].tolist() == [[2, 0], [3, -4]]


@pytest.mark.parametrize("start", [0, 1])
def test_a_tile_of_a_tensor_gives_the_layout_that_coalesces(start):
    @tw.kernel(warps=1)
    def move(x, out):
        tile = x.tile(256, 0)
        tw.store(out.tile(256, 0), tw.load(tile, like=tile))

    x, out = random((2, 320), np.float16)
    x, out = (row[-row.ctypes.data % 32 // 2 + start :][:256] for row in (x, out))
    with tw.simulate("sm_80") as run:
        move(x, out)
    np.testing.assert_array_equal(out, x)
    accesses = sum(count for name, count in run.instructions.items() if ".global" in name)
    assert accesses == (16 if start else 2)
    assert sum(line.extra_sectors for line in run.profile.values()) <= start * accesses
