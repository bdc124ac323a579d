"""tcgen05's encodings and layouts, against those of Triton and CUTLASS.

No Blackwell GPU has run our programs, and one misreading of the PTX ISA could sit in both the compiler and the
simulator. So each is held apart against these values. The simulator is given the others' operands, in memory that is
filled by the others' layouts; and the operands that our compiler emits must equal theirs.

The values come from Triton 3.9.0, by tools/tcgen05_from_triton.py, and from CUTLASS 4.7.0 (commit 7107b05), by
tools/tcgen05_from_cutlass.cpp. The two differ only in fields that the hardware ignores in those layouts.
"""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from products import force

import tilewright as tw
from tilewright import ops
from tilewright.dtypes import DType
from tilewright.isa.machine import RANK_SHIFT, Space
from tilewright.isa.tcgen05 import Tcgen05Mma
from tilewright.isa.tensor_memory import CopyToTensorMemory, LoadTensorMemory, StoreTensorMemory
from tilewright.targets import as_target

F16, BF16, TF32, INT8 = tw.float16, tw.bfloat16, tw.float32, tw.int8
E4M3, E5M2, E8M0, FP4 = tw.float8_e4m3fn, tw.float8_e5m2, tw.float8_e8m0fnu, tw.float4_e2m1fn_x2

# A layout lists the addresses of index 1, 2, 4 and so on along an axis. Any other's is the XOR of those of its bits.

# CUTLASS: UMMA::Layout_{K,MN}_SW{32,64,128}_Atom, tiled by tile_to_mma_shape. By major axis, swizzle and, if that
# matters, element size: the descriptor of make_umma_desc, the bytes along M or N, and those along K.
# A K-major layout counts K in bytes.
IN_SHARED = {
    ("K", 128): (0x4000404000010000, (0x90, 0x120, 0x240, 0x400, 0x800, 0x1000, 0x2000, 0x4000),
                 (1, 2, 4, 8, 16, 32, 64)),
    ("K", 64): (0x8000402000010000, (0x40, 0x90, 0x120, 0x200, 0x400, 0x800, 0x1000), (1, 2, 4, 8, 16, 32, 0x2000)),
    ("K", 32): (0xC000401000010000, (0x20, 0x40, 0x90, 0x100, 0x200, 0x400, 0x800), (1, 2, 4, 8, 16, 0x1000, 0x2000)),
    ("M", 128, 2): (0x4000404002000000, (2, 4, 8, 16, 32, 64, 0x2000), (0x90, 0x120, 0x240, 0x400, 0x800, 0x1000)),
    ("M", 64, 2): (0x8000402001000000, (2, 4, 8, 16, 32, 0x1000, 0x2000), (0x40, 0x90, 0x120, 0x200, 0x400, 0x800)),
    ("M", 32, 2): (0xC000401000800000, (2, 4, 8, 16, 0x800, 0x1000, 0x2000), (0x20, 0x40, 0x90, 0x100, 0x200, 0x400)),
    ("M", 128, 1): (0x4000404004000000, (1, 2, 4, 8, 16, 32, 64, 0x4000),
                    (0x90, 0x120, 0x240, 0x400, 0x800, 0x1000, 0x2000)),
}  # fmt: skip

# CUTLASS: UMMA::tmem_frg. An address has the column from bit 0, the lane from bit 16, and the byte from bit 30.
ROWS_IN_LANES = {  # by a block's rows, for both D and A. Triton's TensorMemoryLayout gives the same
    128: (0x10000, 0x20000, 0x40000, 0x80000, 0x100000, 0x200000, 0x400000),
    64: (0x10000, 0x20000, 0x40000, 0x80000, 0x200000, 0x400000),
}
COLUMNS_IN_CELLS = {  # by element size: of 32-bit sums and of the A of SM100_MMA_{TF32,F16BF16,F8F6F4}_TS
    4: (1, 2, 4, 8, 0x10, 0x20, 0x40, 0x80),
    2: (0x80000000, 1, 2, 4, 8, 0x10),
    1: (0x40000000, 0x80000000, 1, 2, 4, 8, 0x10),
}
# CUTLASS: {A,B,C}Layout of MMA_Traits<SM100_MMA_F16BF16_2x1SM_SS> for 256 x 256. The odd block's first of each.
ODD_BLOCKS_ROW, ODD_BLOCKS_COLUMN = 128, 128

# CUTLASS: UMMA::tmem_sf_frg, for A and B alike. Each block of a pair has the scales of its own rows of A, and of all
# B's columns. Triton's TensorMemoryScalesLayout gives the same.
SCALE_ROWS = (0x10000, 0x20000, 0x40000, 0x80000, 0x100000, 1, 2, 4)
SCALE_COPIES = (0x200000, 0x400000)
SCALES_OF_A_ROW = {128: (0x40000000, 0x80000000, 4, 8), 256: (0x40000000, 0x80000000, 8, 0x10)}
# CUTLASS: Sm1xxBlockScaledConfig::deduce_smem_layoutSFB and SM100_UTCCP_4x32dp128bit, for NVFP4. Each copy takes the
# next 512 bytes to the next 4 columns.
SCALE_ROWS_IN_SHARED = (0x10, 0x20, 0x40, 0x80, 0x100, 4, 8, 0x200)
SCALE_COPY_OPERANDS = [(0, 0x400800010000), (4, 0x400800010020), (8, 0x400800010040), (0xC, 0x400800010060)]
# Triton: tcgen05_copy of float32 128 x 32 with the 128-byte swizzle, by tcgen05.cp 128x256b.
TILE_COPY_OPERANDS = [
    (0, 0x4000404000000000),
    (8, 0x4000404000000002),
    (16, 0x4000404000000004),
    (24, 0x4000404000000006),
]

# CUTLASS: Copy_Traits<SM100_TMEM_LOAD_{32dp32b,16dp128b,16dp256b}4x>. The cells of a warp's threads, and of a thread's
# registers. Triton's get_reg_layout gives the same, and has the further repeats.
MOVES = {
    "32x32b": ((0x10000, 0x20000, 0x40000, 0x80000, 0x100000), (1, 2, 4, 8, 16)),
    "16x128b": ((1, 2, 0x10000, 0x20000, 0x40000), (0x80000, 4, 8, 16)),
    "16x256b": ((2, 4, 0x10000, 0x20000, 0x40000), (1, 0x80000, 8, 16)),
}


class Product(NamedTuple):
    """Triton's four MMAs for 128 bytes of depth, with D at address 0."""

    dtype: DType
    m: int  # 256 is a pair's
    n: int
    majors: str  # for A and B: K, M for MN-major, or T for tensor memory
    swizzle: int
    kind: str
    a: list[int]
    b: list[int]
    instructions: list[int]
    scale: DType | None = None
    scales_a: tuple[int, ...] = ()
    scales_b: tuple[int, ...] = ()

    @property
    def blocks(self):
        return 2 if self.m == 256 else 1

    @property
    def scale_block(self):
        return {None: 0, E8M0: 32, E4M3: 16}[self.scale]

    def __str__(self):
        types = "-".join(dtype.short for dtype in (self.dtype, self.scale) if dtype)
        return f"{types}-{self.m}x{self.n}-{self.majors}-{self.swizzle}"


def stepping(first, *steps):
    return [first, *(first + step for step in steps)]


def k128(start):
    return stepping(0x4000404000000000 + start, 2, 4, 6)


def k64(start):
    return stepping(0x8000402000000000 + start, 2, 0x200, 0x202)


def k32(start):
    return stepping(0xC000401000000000 + start, 0x100, 0x200, 0x300)


def m128(start):
    return stepping(0x4000404002000000 + start, 0x80, 0x100, 0x180)


def m64(start):
    return stepping(0x8000402001000000 + start, 0x40, 0x80, 0xC0)


def m32(start):
    return stepping(0xC000401000800000 + start, 0x20, 0x40, 0x60)


IN_TENSOR_MEMORY = [0x80, 0x88, 0x90, 0x98]
MXFP8_IDS, MXFP4_IDS = (0x20000010, 0x40000020, 0x60000030), (0x40000020, 0, 0x40000020)
PRODUCTS = [
    Product(F16, 128, 128, "KK", 128, "f16", k128(0), k128(0x400), [0x8200010] * 4),
    Product(F16, 128, 128, "KK", 64, "f16", k64(0), k64(0x400), [0x8200010] * 4),
    Product(F16, 128, 128, "KK", 32, "f16", k32(0), k32(0x400), [0x8200010] * 4),
    Product(F16, 128, 128, "MM", 128, "f16", m128(0), m128(0x400), [0x8218010] * 4),
    Product(F16, 128, 128, "MM", 64, "f16", m64(0), m64(0x400), [0x8218010] * 4),
    Product(F16, 128, 128, "MM", 32, "f16", m32(0), m32(0x400), [0x8218010] * 4),
    Product(F16, 64, 128, "KK", 128, "f16", k128(0x400), k128(0), [0x4200010] * 4),
    Product(BF16, 128, 128, "MK", 128, "f16", m128(0), k128(0x400), [0x8208490] * 4),
    Product(TF32, 128, 128, "KK", 128, "tf32", k128(0), k128(0x400), [0x8200910] * 4),
    Product(E5M2, 128, 128, "KK", 128, "f8f6f4", k128(0), k128(0x400), [0x8200490] * 4),
    Product(INT8, 128, 128, "KK", 128, "i8", k128(0), k128(0x400), [0x82004A0] * 4),
    Product(E4M3, 128, 256, "MM", 128, "f8f6f4", stepping(0x4000404000000800, 0x100, 0x200, 0x300),
            stepping(0x4000404004000000, 0x100, 0x200, 0x300), [0x8418010] * 4),
    Product(BF16, 128, 128, "TK", 128, "f16", IN_TENSOR_MEMORY, k128(0), [0x8200490] * 4),
    Product(TF32, 128, 128, "TK", 128, "tf32", IN_TENSOR_MEMORY, k128(0), [0x8200910] * 4),
    Product(E4M3, 128, 128, "TK", 128, "f8f6f4", IN_TENSOR_MEMORY, k128(0), [0x8200010] * 4),
    Product(BF16, 256, 256, "KK", 128, "f16", k128(0), k128(0x400), [0x10400490] * 4),
    Product(BF16, 256, 256, "KM", 128, "f16", k128(0), m128(0x400), [0x10410490] * 4),
    Product(E4M3, 128, 128, "KK", 128, "mxf8f6f4", k128(0), k128(0x400), stepping(0x8A00000, *MXFP8_IDS),
            E8M0, (0x80,) * 4, (0x84,) * 4),
    Product(E4M3, 128, 256, "KK", 128, "mxf8f6f4", k128(0x800), k128(0), stepping(0x8C00000, *MXFP8_IDS),
            E8M0, (0x100,) * 4, (0x104,) * 4),
    Product(E4M3, 256, 256, "KK", 128, "mxf8f6f4", k128(0), k128(0x400), stepping(0x10C00000, *MXFP8_IDS),
            E8M0, (0x100,) * 4, (0x104,) * 4),
    # For MXFP4 both write kind::mxf4, of which mxf4nvf4 is a superset with the same descriptor.
    Product(FP4, 128, 128, "KK", 128, "mxf4nvf4", k128(0), k128(0x400), stepping(0x8A00480, *MXFP4_IDS),
            E8M0, (0x80, 0x80, 0x84, 0x84), (0x88, 0x88, 0x8C, 0x8C)),
    Product(FP4, 256, 256, "KK", 128, "mxf4nvf4", k128(0), k128(0x400), stepping(0x10C00480, *MXFP4_IDS),
            E8M0, (0x100, 0x100, 0x104, 0x104), (0x108, 0x108, 0x110, 0x110)),
    Product(FP4, 128, 128, "KK", 128, "mxf4nvf4", k128(0), k128(0x400), [0x8200480] * 4,
            E4M3, (0x80, 0x84, 0x88, 0x8C), (0x90, 0x94, 0x98, 0x9C)),
    Product(FP4, 128, 256, "KK", 128, "mxf4nvf4", k128(0x800), k128(0), [0x8400480] * 4,
            E4M3, (0x100, 0x104, 0x108, 0x10C), (0x110, 0x118, 0x120, 0x128)),
    Product(FP4, 256, 256, "KK", 128, "mxf4nvf4", k128(0), k128(0x400), [0x10400480] * 4,
            E4M3, (0x100, 0x104, 0x108, 0x10C), (0x110, 0x118, 0x120, 0x128)),
]  # fmt: skip
every_product = pytest.mark.parametrize("product", PRODUCTS, ids=str)
START, LEADING = 0x3FFF, 0x3FFF << 16  # two fields of a matrix descriptor


def addresses(shape, *layouts):
    found = np.zeros(shape, np.int64)
    for index, bases in zip(np.indices(shape), layouts, strict=True):
        assert index.max() < 2 ** len(bases)
        for bit, address in enumerate(bases):
            found ^= (index >> bit & 1) * address
    return found


def bytes_of(values):
    return np.ascontiguousarray(values)[..., None].view(np.uint8)


class Memories:
    """All of a machine that these instructions use: for each block of a pair, shared and tensor memory."""

    target, exact = as_target("sm_100"), False

    def __init__(self, threads=range(1)):
        self.threads = np.array(threads)
        self.shared, self.cells = np.full((2, 2**16), 0x55, np.uint8), np.full((2, 128, 512, 4), 0x55, np.uint8)

    def special(self, name):
        return {"cluster_ctarank": 0}[name]

    def _places(self, space, addresses, size):
        rank, offset = np.divmod(addresses[..., None] + np.arange(size), 1 << RANK_SHIFT)
        return (self.cells if space is Space.TENSOR else self.shared).reshape(2, -1), (rank, offset)

    def load(self, space, addresses, size):
        memory, places = self._places(space, addresses, size)
        return memory[places]

    def store(self, space, addresses, data):
        memory, places = self._places(space, addresses, data.shape[-1])
        memory[places] = data

    def _in_cells(self, rank, at, size):
        at = at[..., None]
        return rank, at >> 16 & 0x3FFF, at & 0xFFFF, (at >> 30) + np.arange(size)

    def put_in_cells(self, rank, at, values):
        self.cells[self._in_cells(rank, at, values.itemsize)] = bytes_of(values)

    def from_cells(self, rank, at, dtype):
        return self.cells[self._in_cells(rank, at, dtype.itemsize)].view(dtype)[..., 0]

    def put_in_shared(self, rank, descriptor, rows, major, swizzle):
        """A, or B transposed."""
        _, down, along = IN_SHARED[(major, swizzle, rows.itemsize)[: 2 if major == "K" else 3]]
        data = bytes_of(rows).reshape(len(rows), -1, 1 if major == "K" else rows.itemsize)
        at = (descriptor & START) * 16 + addresses(data.shape[:2], down, along)
        self.shared[rank, at[..., None] + np.arange(data.shape[2])] = data

    def run(self, instruction, *operands):
        return instruction.execute(self, *(np.array([[operand]], np.uint64) for operand in operands))


def cells_of(tile):
    return addresses(tile.shape, ROWS_IN_LANES[len(tile)], COLUMNS_IN_CELLS[tile.itemsize])


def cells_of_scales(scales):
    """`[copy, row, block]`."""
    return addresses((4, *scales.shape), SCALE_COPIES, SCALE_ROWS, SCALES_OF_A_ROW[len(scales)])


def operands_of(product):
    """A and B transposed, their scales or None, and the product, which is exact in float32."""
    rng, stored, scales, exact = np.random.default_rng(0), [], [], []
    for rows in (product.m, product.n):
        numbers = rng.integers(-3, 4, (rows, 256 if product.dtype is FP4 else 128 // product.dtype.size))
        if product.dtype is FP4:
            codes = (np.array([0, 2, 4, 5])[abs(numbers)] + 8 * (numbers < 0)).astype(np.uint8)
            stored.append((codes[:, ::2] | codes[:, 1::2] << 4).view(FP4.numpy))
        else:
            stored.append(numbers.astype(product.dtype.numpy))
        factors = 2.0 ** rng.integers(-2, 3, (rows, numbers.shape[1] // product.scale_block)) if product.scale else None
        scales.append(factors.astype(product.scale.numpy) if product.scale else None)
        exact.append(numbers * factors.repeat(product.scale_block, 1) if product.scale else numbers)
    return *stored, *scales, (exact[0] @ exact[1].T).astype(np.int32 if product.dtype is INT8 else np.float32)


@every_product
def test_the_simulator_multiplies_with_their_operands(product):
    (a, b_rows, scales_a, scales_b, expected), machine = operands_of(product), Memories()
    rows = [slice(ODD_BLOCKS_ROW), slice(ODD_BLOCKS_ROW, None)] if product.blocks == 2 else [slice(None)]
    columns = [slice(ODD_BLOCKS_COLUMN), slice(ODD_BLOCKS_COLUMN, None)] if product.blocks == 2 else [slice(None)]
    for rank in range(product.blocks):
        if product.majors[0] == "T":
            machine.put_in_cells(rank, product.a[0] + cells_of(a), a)
        else:
            machine.put_in_shared(rank, product.a[0], a[rows[rank]], product.majors[0], product.swizzle)
        machine.put_in_shared(rank, product.b[0], b_rows[columns[rank]], product.majors[1], product.swizzle)
        if product.scale:
            for first, scales in ((product.scales_a[0], scales_a[rows[rank]]), (product.scales_b[0], scales_b)):
                machine.put_in_cells(rank, first + cells_of_scales(scales), scales)
    mma = Tcgen05Mma(product.kind, product.blocks, product.majors[0] == "T", product.scale_block)
    for step in range(4):
        scales = (product.scales_a[step], product.scales_b[step]) if product.scale else ()
        machine.run(mma, 0, product.a[step], product.b[step], product.instructions[step], step > 0, *scales)
    for rank, own in enumerate(rows):
        np.testing.assert_array_equal(machine.from_cells(rank, cells_of(expected[own]), expected.dtype), expected[own])


def test_the_simulator_keeps_float16_sums_one_to_a_cell():
    """CUTLASS: SM100_MMA_F16BF16_SS<half_t, half_t, half_t, 64, 128>."""
    product, machine = next(product for product in PRODUCTS if product.m == 64), Memories()
    a, b_rows, _, _, expected = operands_of(product)
    machine.put_in_shared(0, product.a[0], a, "K", 128)
    machine.put_in_shared(0, product.b[0], b_rows, "K", 128)
    for step in range(4):
        machine.run(Tcgen05Mma("f16"), 0, product.a[step], product.b[step], 0x4200000, step > 0)
    np.testing.assert_array_equal(machine.from_cells(0, cells_of(expected), F16.numpy), expected)


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize(("rows", "further"), [(128, (0x200, 0x400)), (256, (0x400,))])
def test_the_simulator_copies_scales_with_their_operands(rows, further, blocks):
    machine = Memories()
    scales = np.random.default_rng(0).integers(0, 256, (blocks, rows, 4 << len(further)), np.uint8)
    machine.shared[:blocks, addresses(scales.shape[1:], SCALE_ROWS_IN_SHARED, (1, 2, *further))] = scales
    for operands in SCALE_COPY_OPERANDS:
        machine.run(CopyToTensorMemory("32x128b.warpx4", blocks), *operands)
    for rank, own in enumerate(scales):
        np.testing.assert_array_equal(machine.from_cells(rank, cells_of_scales(own), own.dtype), [own] * 4)


def test_the_simulator_copies_a_tile_with_their_operands():
    machine, tile = Memories(), np.arange(128 * 32, dtype=np.float32).reshape(128, 32)
    machine.put_in_shared(0, 0, tile, "K", 128)
    for operands in TILE_COPY_OPERANDS:
        machine.run(CopyToTensorMemory("128x256b", 1), *operands)
    np.testing.assert_array_equal(machine.from_cells(0, cells_of(tile), tile.dtype), tile)


@pytest.mark.parametrize(("shape", "registers", "lane"), [("32x32b", 4, 32), ("16x128b", 8, 48), ("16x256b", 16, 32)])
def test_the_simulator_moves_their_cells(shape, registers, lane):
    words, corner = np.arange(32 * registers, dtype=np.int32).reshape(32, -1), np.full((32, 1), lane << 16 | 64)
    cells, producer, storer = corner + addresses(words.shape, *MOVES[shape]), *(Memories(range(32, 64)) for _ in "ls")
    producer.put_in_cells(0, cells, words)
    np.testing.assert_array_equal(LoadTensorMemory(shape, 4, tw.int32).execute(producer, corner), words)
    StoreTensorMemory(shape, 4, tw.int32).execute(storer, corner, words)
    np.testing.assert_array_equal(storer.cells, producer.cells)


@pytest.fixture
def issued(monkeypatch):
    """For each of three kinds of instruction, those that the simulator runs, each with its operands."""
    seen = {kind: [] for kind in (Tcgen05Mma, CopyToTensorMemory, StoreTensorMemory)}
    for kind in seen:

        def execute(self, machine, *inputs, real=kind.execute):
            seen[type(self)].append((self, [np.array(values) for values in inputs]))
            return real(self, machine, *inputs)

        monkeypatch.setattr(kind, "execute", execute)
    return seen


def by_operand(instructions):
    return [
        [int(values[0, 0]) for values in each] for each in zip(*(inputs for _, inputs in instructions), strict=True)
    ]


def relative(places):
    return [place - places[0] for place in places]


def as_triton(descriptors, theirs):
    """Moved to their address. A leading offset that the hardware ignores is 0 in Triton, and 1 in CUTLASS."""
    kept = -1 if theirs[0] & LEADING else ~LEADING
    return [(each & kept) - (descriptors[0] & START) + (theirs[0] & START) for each in descriptors]


def assert_emitted(product, mmas):
    assert {mma.opcode for mma, _ in mmas} == {
        f"tcgen05.mma.cta_group::{product.blocks}.kind::{product.kind}"
        + f".block_scale.block{product.scale_block}" * bool(product.scale)
    }
    d, a, b, instructions, adds, *scales = by_operand(mmas)
    assert (instructions, adds, relative(d)) == (product.instructions, [0, 1, 1, 1], [0] * 4)
    assert d[0] >> 16 == 0
    if product.majors[0] == "T":
        assert (relative(a), a[0] >> 16) == (relative(product.a), 0)
    else:
        assert as_triton(a, product.a) == product.a
    assert as_triton(b, product.b) == product.b
    key = (product.majors[1], product.swizzle, product.dtype.size)[: 2 if product.majors[1] == "K" else 3]
    assert b[0] & ~START == IN_SHARED[key][0]
    assert [*map(relative, scales)] == [relative(each) for each in (product.scales_a, product.scales_b) if each]


def in_patches(scales):
    """As `tw.as_scales` takes them: CUTLASS's patches, in the order in which it keeps them in global memory."""
    patches = scales.reshape(-1, 128, scales.shape[1] // 4, 4).swapaxes(1, 2).reshape(-1, 128, 4)
    vector = np.zeros((len(patches), 512), np.uint8)
    vector[:, addresses((128, 4), SCALE_ROWS_IN_SHARED, (1, 2))] = patches.view(np.uint8)
    return vector.ravel()


@tw.kernel(warps=4)
def by_hand(a, b, scales_a, scales_b, out, *, form):
    dtype, m, n, majors, swizzle, scale, blocks = form
    is_pair, rank, k = m == 256, tw.cluster_rank(), 128 // dtype.size
    rows, columns = m // (1 + is_pair), n // (1 + is_pair)
    total, done = tw.tensor_memory((rows, n), out.dtype, pair=is_pair), tw.barrier()
    if majors[0] == "T":
        x = tw.tensor_memory((rows, k), dtype)
        tw.tcgen05_store(x, tw.load(a.tile((rows, k), (0, 0))))
    else:
        x = tw.shared((rows, k), dtype, order="row" if majors[0] == "K" else "column", swizzle=swizzle)
        tw.copy(x, a.tile((rows, k), (rank, 0)))
    y = tw.shared((k, columns), dtype, order="column" if majors[1] == "K" else "row", swizzle=swizzle)
    tw.copy(y, b.tile((k, columns), (0, rank)))
    sources = []
    for scales, count, part in ((scales_a, rows, rank), (scales_b, n, 0)) if scale else ():
        vector = tw.shared(count * blocks, tw.uint8, swizzle=0)
        tw.copy(vector, scales.tile((count * blocks,), (part,)))
        sources.append(tw.as_scales(vector, count, scale))
    tw.cluster_sync() if is_pair else tw.sync()
    held = tuple(tw.tensor_memory(source.shape, scale, pair=is_pair, scales=True) for source in sources)
    for tile, source in zip(held, sources, strict=True):
        tw.tcgen05_copy(tile, source)
    tw.tcgen05_mma(total, x, y, overwrite=True, scales=held or None)
    tw.tcgen05_commit(done)
    done.wait(0)
    tw.store(out.tile((rows, n), (rank, 0)), tw.tcgen05_load(total))


@every_product
@pytest.mark.thinned
def test_the_compiler_emits_their_operands(product, issued):
    a, b_rows, *scales, expected = operands_of(product)
    out, form = np.zeros_like(expected), (*product[:5], product.scale, scales[0].shape[1] if product.scale else 0)
    a, b_rows = (
        np.asfortranarray(x) if major == "M" else x for x, major in zip((a, b_rows), product.majors, strict=True)
    )
    vectors = [None if each is None else in_patches(each) for each in scales]
    if product.dtype is FP4:  # which NumPy has no type for
        a, b_rows = (torch.from_numpy(x).view(torch.float4_e2m1fn_x2) for x in (a, b_rows))
    with tw.simulate("sm_100"):
        by_hand(a, b_rows.T, *vectors, out, form=form, grid=product.blocks, cluster=(product.blocks, 1))
    np.testing.assert_array_equal(out, expected)
    assert_emitted(product, issued[Tcgen05Mma])
    if product.scale:
        # Our patches lie along the depth first, and theirs do not; so only A's, of 128 rows, step alike.
        places, descriptors = by_operand(issued[CopyToTensorMemory])
        theirs = SCALE_COPY_OPERANDS[: scales[0].shape[1] // 4]
        assert [*zip(relative(places), relative(descriptors), strict=True)][: len(theirs)] == [
            (place, descriptor & START) for place, descriptor in theirs
        ]
        assert {each & ~START for each in descriptors} == {0x400800000000}  # Triton's first, with no leading offset


@pytest.mark.parametrize("product", [p for p in PRODUCTS if p.blocks == 2 and not p.scale], ids=str)
def test_the_gemm_emits_their_operands(product, issued, monkeypatch):
    force(monkeypatch, config=0)
    a, b_rows, _, _, expected = operands_of(product)
    with tw.simulate("sm_100"):
        out = ops.matmul(a, b_rows.T if product.majors[1] == "K" else b_rows.T.copy(), out_dtype=np.float32)
    np.testing.assert_array_equal(out, expected)
    assert_emitted(product, issued[Tcgen05Mma])


def test_the_compiler_copies_a_tile_with_their_operands(issued):
    @tw.kernel(warps=4)
    def copy(x):
        source, done = tw.shared((128, 32), x.dtype), tw.barrier()
        tw.copy(source, x.tile((128, 32), (0, 0)))
        tw.sync()
        tw.tcgen05_copy(tw.tensor_memory((128, 32), x.dtype), source)
        tw.tcgen05_commit(done)
        done.wait(0)

    with tw.simulate("sm_100"):
        copy(np.ones((128, 32), np.float32))
    (places, descriptors), theirs = by_operand(issued[CopyToTensorMemory]), [each for _, each in TILE_COPY_OPERANDS]
    assert [*zip(relative(places), as_triton(descriptors, theirs), strict=True)] == TILE_COPY_OPERANDS


@pytest.mark.parametrize(
    ("dtype", "rows", "warps", "by_rows", "shape"),
    [
        (np.int32, 128, 4, True, "32x32b"),
        (np.int32, 128, 8, False, "16x256b"),
        (np.int32, 64, 4, False, "16x256b"),
        (np.int16, 128, 8, False, "16x128b"),
        (np.int16, 64, 4, False, "16x128b"),
        (np.int8, 128, 4, False, "16x128b"),
    ],
)
def test_the_compiler_puts_a_tile_in_their_cells(issued, dtype, rows, warps, by_rows, shape):
    @tw.kernel
    def there_and_back(x, out):
        tile = tw.tensor_memory(values.shape, x.dtype)
        like = tw.tcgen05_load(tile, by_rows=by_rows)
        tw.tcgen05_store(tile, tw.load(x.tile(tile.shape, (0, 0)), like=like))
        tw.store(out.tile(tile.shape, (0, 0)), tw.tcgen05_load(tile, by_rows=by_rows))

    values = np.random.default_rng(0).integers(0, 256, (rows, 64), np.uint8).view(dtype)
    out, machine = np.zeros_like(values), Memories()
    with tw.simulate("sm_100", check=False):  # the first load reads garbage, only to have its layout
        there_and_back(values, out, warps=warps)
    np.testing.assert_array_equal(out, values)
    first = min(corners.min() for _, (corners, _) in issued[StoreTensorMemory])
    for store, (corners, words) in issued[StoreTensorMemory]:
        assert store.shape == shape
        by_warp = words.reshape(-1, 32, words.shape[1])
        cells = corners.reshape(-1, 32, 1) - (first & 0xFFFF) + addresses(by_warp.shape[1:], *MOVES[shape])
        machine.put_in_cells(0, cells, by_warp)
    np.testing.assert_array_equal(machine.from_cells(0, cells_of(values), values.dtype), values)
