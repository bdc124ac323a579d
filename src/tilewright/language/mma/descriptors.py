"""Which shared tiles wgmma and tcgen05 can read where they lie, and the descriptors that point at them."""

from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.ir.values import Operand
from tilewright.isa.descriptors import ADDRESS_MASK, DEPTH_BYTES, descriptor_fields
from tilewright.language.core.trace import current
from tilewright.language.core.values import Index, Value, opaque
from tilewright.language.memory.shared import SharedTile
from tilewright.layouts.memory import innermost_axis, linear_offset
from tilewright.targets import Feature


def is_mn_major(operand: SharedTile) -> bool:
    return innermost_axis(operand._memory) == 0


def is_readable(operand: SharedTile, rows: int) -> bool:
    """Whether a descriptor can point at `rows` of A, or of B transposed."""
    return not why_not_readable(operand, rows, "")


def why_not_readable(operand: SharedTile, rows: int, name: str) -> str | None:
    width, size = operand._memory.swizzle, operand.dtype.size
    if not width:
        return f"{name} must be swizzled"
    if not operand._starts_at(unit := width if is_mn_major(operand) else DEPTH_BYTES, 8):
        return f"{name} is a slice that must start at a multiple of 8 rows, and of {unit} bytes"
    if not is_mn_major(operand):
        return None
    if size != 2 and not (size == 1 and current().target.has(Feature.TCGEN05)):
        return f"in {operand.dtype}, {name} must be contiguous along the depth"
    if size * rows % width and width % (size * rows):
        return f"each warpgroup's {rows} elements across {name} must fit its swizzle of {width} bytes"
    return None


def descriptor(low_word: Value, high_word: int) -> Operand:
    return (low_word.view(dtypes.uint32).astype(dtypes.uint64) | high_word << 32)._operand


def start_field(address: Value) -> Value:
    return (address & ADDRESS_MASK) >> 4


def descriptors(operand: SharedTile, first_row: Index) -> Callable[[Sequence[int]], Operand]:
    """Descriptors for A, or B transposed, at offsets from `first_row`."""
    memory = operand._memory
    panel_bytes = memory.axes[innermost_axis(memory)][1][1] * memory.element_size
    leading = panel_bytes if is_mn_major(operand) else 16
    low, high = descriptor_fields(current().target, leading, 8 * memory.swizzle, memory.swizzle)
    panel, width = memory.axes[innermost_axis(memory)][0][0], operand.shape[innermost_axis(memory)]
    starts_panels_alike = (width % panel == 0 or panel % width == 0) and operand._starts_at(
        min(width, panel) * memory.element_size, 1
    )

    def low_word(row: Index, depth: int) -> Value:
        return start_field(operand._unswizzled_address([row, depth])) | low

    first = opaque(low_word(first_row, 0))

    def at(offset: Sequence[int]) -> Operand:
        # Adding to the low word keeps this in 32 bits; a shared address cannot carry out of its field.
        if starts_panels_alike:
            return descriptor(first + (linear_offset(memory, offset) >> 4), high)
        return descriptor(low_word(first_row + offset[0], offset[1]), high)

    return at
