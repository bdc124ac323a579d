"""Gives each buffer its place in shared memory, and each scope its hardware barriers."""

from collections.abc import Iterator

from tilewright.errors import ResourceError
from tilewright.ir.program import Arena, Program
from tilewright.isa.barriers import BLOCK_BARRIERS
from tilewright.isa.resources import Buffer

_RESERVED_BYTES = 1024  # of each block after an SM's first, by the driver


def lay_out(arena: Arena, start: int = 0) -> int:
    """Sets the buffers' offsets, the most aligned first, and returns where the last one ends."""
    start = _in_a_row(sorted(arena.buffers, key=lambda buffer: -buffer.alignment), start)
    inner = [buffer for each in arena.inner for buffer in buffers_of(each)]
    if not any(buffer.copies_are_stages for buffer in inner):
        return max((lay_out(each, start) for each in arena.inner), default=start)
    # What the scopes' rings overlap must not change with the buffers that come before them.
    start = _aligned(start, max(buffer.alignment for buffer in inner))
    ends = [_lay_out_scope(each, start) for each in arena.inner]
    # A ring that overlaps only rings can start to load early. So other buffers move to the far end.
    for each, end in zip(arena.inner, ends, strict=True):
        others = [buffer for buffer in buffers_of(each) if not buffer.copies_are_stages and not each.inner]
        unit = max((buffer.alignment for buffer in others), default=1)
        for buffer in others:
            buffer.offset += (max(ends) - end) // unit * unit
    return max(ends)


def _lay_out_scope(arena: Arena, start: int) -> int:
    rings = [buffer for buffer in arena.buffers if buffer.copies_are_stages]
    return lay_out(
        Arena([buffer for buffer in arena.buffers if buffer not in rings], arena.inner), _in_a_row(rings, start)
    )


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _in_a_row(buffers: list[Buffer], start: int) -> int:
    for buffer in buffers:
        buffer.offset = _aligned(start, buffer.alignment)
        start = buffer.offset + buffer.size
    return start


def overlapping(program: Program, buffer: Buffer) -> list[Buffer]:
    """Those of other scopes that share memory with it."""
    lay_out(program.arena)
    others = (other for other in buffers_of(program.arena) if other is not buffer)
    return [other for other in others if buffer.offset - other.size < other.offset < buffer.offset + buffer.size]


def buffers_of(arena: Arena) -> Iterator[Buffer]:
    yield from arena.buffers
    for inner in arena.inner:
        yield from buffers_of(inner)


def spare_shared_bytes(program: Program) -> int:
    """What is left for each block, if `blocks_per_sm` of them are to fit."""
    share = (program.target.shared_bytes + _RESERVED_BYTES) // program.blocks_per_sm - _RESERVED_BYTES
    return share - lay_out(program.arena)


def blocks_that_fit(program: Program) -> int:
    """In one SM: `blocks_per_sm`, unless its shared memory holds fewer."""
    by_memory = (program.target.shared_bytes + _RESERVED_BYTES) // (program.shared_bytes + _RESERVED_BYTES)
    return min(program.blocks_per_sm, by_memory)


def allocate(program: Program) -> None:
    program.shared_bytes = lay_out(program.arena)
    if program.shared_bytes > program.target.shared_bytes:
        raise _too_much_shared_memory(program)
    number = 1  # barrier 0 is the whole block's
    for barriers in program.block_barriers:
        barriers.first, number = number, number + barriers.count
        if number > BLOCK_BARRIERS:
            raise ResourceError(
                f"{program.name} needs more than the {BLOCK_BARRIERS} hardware barriers that a block has.",
                "Every role, and every warpgroup of a scope, takes one if it calls tw.sync().",
                barriers.line,
            )


def _too_much_shared_memory(program: Program) -> ResourceError:
    limit = program.target.shared_bytes
    buffers = sorted(buffers_of(program.arena), key=lambda buffer: -buffer.size)
    largest = buffers[0]
    if largest.copies_are_stages:
        stages, size = largest.copies // largest.rings, largest.stride * largest.rings
        fitting = stages - -(-(program.shared_bytes - limit) // size)
        advice = f"stages={fitting} fits." if fitting > 0 else "Not even one stage fits: use smaller tiles."
        hint = f"{stages} stages of {size:,} bytes. {advice}"
    else:
        hint = "The largest: " + ", ".join(f"{b.name} ({b.line}), {b.size:,} bytes" for b in buffers[:3]) + "."
    message = f"{program.name} needs {program.shared_bytes:,} bytes of shared memory; {program.target} has {limit:,}."
    return ResourceError(message, hint, largest.line)
