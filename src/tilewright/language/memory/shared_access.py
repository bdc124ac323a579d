"""Moving tiles between registers and shared memory, with instructions derived from the two layouts."""

from math import gcd
from typing import NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.ir.nodes import Publish
from tilewright.ir.values import Operand
from tilewright.isa.matrix_move import LoadMatrix, StoreMatrix
from tilewright.isa.memory import Load, Store
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Value, constants, repeated
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.vectors import Vectors, widest_vectors
from tilewright.language.sync.scopes import is_first_copy, position_of, thread_index
from tilewright.layouts.memory import CHUNK, innermost_axis, swizzle_mask
from tilewright.layouts.thread import Factor, Factors, Table, ThreadLayout, positions, thread_factors
from tilewright.targets import Feature


def shared_addresses(tile: SharedTile, threads: Factors, starts: Table) -> Value:
    """Each thread's address for each of `starts`."""
    tile._check_own()
    rank, memory = len(tile.shape), tile._memory
    position = position_of(thread_index(), threads, rank)
    if all(isinstance(start, int) for start in tile._origin):
        # Nearly always an address is the thread's own offset, with a few bits flipped, plus a constant.
        # The GPU then keeps a handful of addresses, and the constants go into the instructions.
        places = positions(threads, rank)[:, None] + np.vstack([np.zeros(rank, int), starts + np.array(tile._origin)])
        firsts, offsets = np.hsplit(memory.offset(list(np.moveaxis(places, 2, 0))), [1])
        flips = offsets[0] & swizzle_mask(memory.swizzle)
        rest = offsets[0] - flips
        if (offsets == (firsts ^ flips) + rest).all():
            first: Index = memory.offset(position)
            distinct, which = np.unique(flips, return_inverse=True)
            return (tile._address + (constants(distinct) ^ first))._pick(which) + constants(rest)
    elif not memory.swizzle and all(len(axis) == 1 for axis in memory.axes):
        return tile._address_of(position) + constants(memory.offset(list(starts.T)))
    return tile._address_of([p + constants(starts[:, axis]) for axis, p in enumerate(position)])


def shared_vectors(tile: SharedTile, layout: ThreadLayout) -> Vectors:
    return widest_vectors(layout, innermost_axis(tile._memory), tile.dtype, gcd(tile._run_bytes, CHUNK))


class _Matrices(NamedTuple):
    """A layout as ldmatrix and stmatrix see it."""

    vectors: Vectors  # the registers of each instruction
    number: int
    transposed: bool
    row_threads: Factors  # which row's address each thread gives


def _as_matrices(tile: SharedTile, layout: ThreadLayout) -> _Matrices | None:
    if tile._run_bytes % CHUNK or tile._block is not None:
        return None
    axis, size = innermost_axis(tile._memory), tile.dtype.size
    word = widest_vectors(layout, axis, tile.dtype, 4)
    if word.length * size == 4 and layout.lanes[:2] == (Factor(2, axis, word.length), Factor(2, axis, 2 * word.length)):
        inner, rows, transposed = word.inner, layout.lanes[2:], False
    elif size == 2 and layout.lanes[2:] == tuple(Factor(2, axis, step) for step in (1, 2, 4)):
        inner, rows, transposed = layout.registers[:1], layout.registers[:1] + layout.lanes[:2], True
        if not inner or inner[0].size != 2:
            return None
    else:
        return None
    more = tuple(factor for factor in layout.registers if factor not in inner and factor.size == 2)[:2]
    unused = (Factor(2),) * (2 - len(more))
    return _Matrices(Vectors(layout, inner + more), 2 ** len(more), transposed, rows + more + unused + layout.warps)


def read_shared(tile: SharedTile, layout: ThreadLayout, mask: Operand | None = None) -> Value:
    trace = current()
    matrices = _as_matrices(tile, layout) if trace.target.has(Feature.LDMATRIX) and not mask else None
    if matrices:
        vectors, unit, width = matrices.vectors, dtypes.uint32, matrices.number
        addresses = shared_addresses(tile, matrices.row_threads, vectors.starts)._operand
        instruction, inputs = LoadMatrix(width, matrices.transposed), [addresses]
        loaded = trace.compute(
            instruction, unit, width * addresses.count, *inputs, repeat=addresses.count, buffers=(tile._buffer,)
        )
    else:
        vectors = Vectors(layout, ()) if mask else shared_vectors(tile, layout)
        unit, width = vectors.unit(tile.dtype)
        addresses = shared_addresses(tile._reached(), thread_factors(layout), vectors.starts)._operand
        count = addresses.count
        loaded = trace.compute(
            Load(tile._space, unit, width),
            unit,
            width * count,
            addresses,
            mask or repeated(True, count),
            repeat=count,
            buffers=(tile._buffer,),
        )
    return Value(bitcast(loaded, tile.dtype).pick(vectors.inverse), layout)


def write_shared(tile: SharedTile, layout: ThreadLayout, elements: Operand, mask: Operand | None = None) -> None:
    trace = current()
    has_copies = any(factor.axis is None for factor in thread_factors(layout))
    matrices = _as_matrices(tile, layout) if trace.target.has(Feature.STMATRIX) and not (mask or has_copies) else None
    if matrices:
        addresses = shared_addresses(tile, matrices.row_threads, matrices.vectors.starts)._operand
        words = bitcast(elements.pick(matrices.vectors.order), dtypes.uint32)
        trace.run(
            StoreMatrix(matrices.number, matrices.transposed),
            addresses,
            words,
            repeat=addresses.count,
            buffers=(tile._buffer,),
        )
    else:
        vectors = Vectors(layout, ()) if mask else shared_vectors(tile, layout)
        unit, width = vectors.unit(tile.dtype)
        addresses = shared_addresses(tile._reached(), thread_factors(layout), vectors.starts)._operand
        first = is_first_copy(thread_factors(layout))
        guard = repeated(Value(mask) & first if mask else first, addresses.count)
        units = bitcast(elements.pick(vectors.order), unit)
        trace.run(
            Store(tile._space, unit, width), addresses, units, guard, repeat=addresses.count, buffers=(tile._buffer,)
        )
    trace.add(Publish(tile._buffer))
