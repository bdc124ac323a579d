"""Distributed shared memory: sending data to the other blocks of a cluster, with no sync of the whole cluster."""

from __future__ import annotations

from itertools import pairwise
from math import gcd
from typing import Any, overload

import numpy as np

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.nodes import Scope
from tilewright.ir.values import Operand
from tilewright.isa.machine import Space
from tilewright.isa.memory import Load
from tilewright.isa.peers import SendBytes, SendWords
from tilewright.isa.resources import Buffer
from tilewright.language.core.addresses import buffer_address, mapped_to_block
from tilewright.language.core.conversions import bitcast
from tilewright.language.core.elementwise import aligned
from tilewright.language.core.trace import current
from tilewright.language.core.values import Cell, Numeric, Value, as_value, assign, constants, repeated
from tilewright.language.memory.load_store import relaid
from tilewright.language.memory.shared import SharedTile
from tilewright.language.memory.shared_access import read_shared, shared_addresses, shared_vectors
from tilewright.language.memory.vectors import runs_layout
from tilewright.language.sync.barriers import Barrier, Barriers
from tilewright.language.sync.scopes import (
    cluster_rank,
    is_first_copy,
    one_thread,
    position_of,
    sync_threads,
    thread_index,
    warp_count,
)
from tilewright.layouts.memory import CHUNK, innermost_axis
from tilewright.layouts.thread import WARP, Factor, Table, ThreadLayout, thread_factors

_WORD = 4


def send(destination: SharedTile, source: Value | SharedTile, barrier: Barrier) -> None:
    """Starts to write a register or shared tile to `tile.in_block(block)`. That block's `barrier` must `expect` it.

    A shared source must stay as it is until that block has waited, and said so.
    """
    if not isinstance(destination, SharedTile) or destination._block is None:
        raise InvalidTypeError(f"send writes to `tile.in_block(block)` in a cluster, not to {destination!r}.")
    if not isinstance(source, Value | SharedTile) or not isinstance(barrier, Barrier):
        raise InvalidTypeError("send takes a destination, a register or shared tile, and one tw.barrier.")
    if (source.shape, source.dtype) != (destination.shape, destination.dtype):
        raise InvalidValueError(f"{source!r} cannot be sent to {destination}: their shapes and types must match.")
    to, credited = destination._reached(by_send=True), barrier._in_block(destination._block)._address._operand
    if isinstance(source, Value):
        return _send_registers(to, source, credited)
    here, there = _offsets(source), _offsets(to)
    if here is None or there is None or (here - here.min() != there - there.min()).any():
        layout = ThreadLayout.spread(to.shape, warp_count(), along=innermost_axis(to._memory))
        return _send_registers(to, read_shared(source, layout), credited)
    with one_thread():
        inputs = (to._address + int(there.min()))._operand, credited, (source._address + int(here.min()))._operand
        current().run(SendBytes(source._size_bytes), *inputs, buffers=(source._buffer, to._buffer))
    return None


def _offsets(tile: SharedTile) -> Table | None:
    """Of its elements, if they are this block's and fill a run of whole chunks."""
    if tile._block is not None or not all(isinstance(start, int) for start in tile._origin):
        return None
    offsets: Table = tile._memory.offsets()[
        tuple(slice(o, o + n) for o, n in zip(tile._origin, tile.shape, strict=True))
    ]
    is_whole = np.ptp(offsets) + tile.dtype.size == tile._size_bytes
    return offsets if is_whole and tile._size_bytes % CHUNK == offsets.min() % CHUNK == 0 else None


def _send_registers(to: SharedTile, source: Value, barrier: Operand) -> None:
    layout, axis = source._tile_layout("send"), innermost_axis(to._memory)
    if gcd(to._run_bytes, to.shape[axis] * to.dtype.size) % _WORD:
        raise InvalidValueError(
            f"send moves whole words, and the rows of {to} do not start and end at multiples of {_WORD} bytes.",
            "tw.store takes any tile.",
        )
    if shared_vectors(to, layout).length * to.dtype.size < _WORD:
        layout = runs_layout(to.shape, axis, _WORD // to.dtype.size, warp_count())
        source = relaid(source, layout)
    vectors = shared_vectors(to, layout)
    addresses = shared_addresses(to, thread_factors(layout), vectors.starts)._operand
    words, count = bitcast(source._frozen()._operand.pick(vectors.order), dtypes.uint32), addresses.count
    inputs = addresses, words, repeated(Value(barrier), count), repeated(is_first_copy(thread_factors(layout)), count)
    current().run(SendWords(words.count // count), *inputs, repeat=count, buffers=(to._buffer,))


@overload
def cluster_gather(values: Numeric) -> list[Value]: ...
@overload
def cluster_gather(values: tuple[Numeric, ...]) -> list[tuple[Value, ...]]: ...
def cluster_gather(values: Numeric | tuple[Numeric, ...]) -> list[Any]:
    """A register tile, or a tuple of ones that broadcast, from every block of the cluster in order of rank.

    So `sum(tw.cluster_gather(x))` adds over the cluster, to the same bits in each block. A scalar must be the same in
    all of a block's threads. Every block must call it equally often; it syncs each block, and orders no other memory.
    """
    trace = current()
    given = [as_value(value) for value in (values if isinstance(values, tuple) else (values,))]
    if not given:
        raise InvalidValueError("cluster_gather takes at least one value.")
    if trace.at.scope != Scope(0, trace.program.consumer_warps):
        raise UnsupportedError("cluster_gather needs the whole block, so it cannot stand in a role or a smaller scope.")
    operands, layout = aligned([value._frozen() for value in given])
    gathered = [tuple(Value(operand, layout) for operand in operands)]
    if trace.program.cluster_size > 1:
        threads = (
            thread_factors(gathered[0][0]._tile_layout("cluster_gather")) if layout else (Factor(warp_count() * WARP),)
        )
        words = [bitcast(value.astype(dtypes.widened(value.dtype))._operand, dtypes.uint32) for value in gathered[0]]
        gathered = [
            tuple(
                Value(bitcast(part, dtypes.widened(value.dtype)), layout).astype(value.dtype)
                for part, value in zip(parts, given, strict=True)
            )
            for parts in _exchanged(words, threads)
        ]
    return gathered if isinstance(values, tuple) else [each[0] for each in gathered]


def _exchanged(parts: list[Operand], threads: tuple[Factor, ...]) -> list[list[Operand]]:
    """Each block's words. Rounds take two slots in turn, so a slot is free once every block has sent the next round."""
    trace, blocks = current(), current().program.cluster_size
    ends = np.cumsum([0, *(part.count for part in parts)]).tolist()
    width = gcd(CHUNK // _WORD, 1 << (ends[-1] - 1).bit_length())
    accesses = -(-ends[-1] // width)
    words = trace.variable(dtypes.uint32, accesses * width).whole
    assign(words, repeated(0, words.count, dtypes.uint32))
    for part, start in zip(parts, ends, strict=False):
        assign(words.pick(range(start, start + part.count)), part)

    # Threads that hold the same elements are copies of one owner, and share out the blocks to send to.
    counts, digits = [1, 1], []
    for factor in threads:
        digits.append(Factor(factor.size, int(factor.axis is None), counts[factor.axis is None]))
        counts[factor.axis is None] *= factor.size
    (owners, copies), (owner, copy) = counts, position_of(thread_index(), tuple(digits), 2)
    step = owners * width * _WORD
    buffer = Buffer("cluster_gather", blocks * accesses * step, CHUNK, trace.line(), 2)
    trace.program.arena.buffers.append(buffer)
    with trace.moved(body=trace.start.body, region=0):
        rounds = Cell.holding(0, "round")
    number = rounds.get()
    rounds.set((number + 1) % 4)
    barrier, first = Barriers(2, lambda: 1)._unchecked(number % 2), buffer_address(buffer, number % 2)
    first += owner * width * _WORD

    sync_threads()  # all have read the last round
    with one_thread():
        barrier._expect_bytes(buffer.part_bytes)
    own = first + cluster_rank() * accesses * step
    for start in range(0, blocks, copies):
        block = as_value(copy + start)
        addresses = mapped_to_block(own, block % blocks) + constants(range(0, accesses * step, step))
        others = (repeated(each, accesses) for each in (barrier._in_block(block % blocks)._address, block < blocks))
        trace.run(SendWords(width), addresses._operand, words, *others, repeat=accesses, buffers=(buffer,))
    barrier._await_parity(number // 2)  # not for the whole cluster, which would empty the L1 cache

    count = blocks * accesses
    inputs = (first + constants(range(0, count * step, step)))._operand, repeated(True, count)
    load = Load(Space.SHARED, dtypes.uint32, width)
    found = trace.compute(load, dtypes.uint32, count * width, *inputs, repeat=count, buffers=(buffer,))
    return [
        [found.pick(range(offset + start, offset + end)) for start, end in pairwise(ends)]
        for offset in range(0, found.count, words.count)
    ]
