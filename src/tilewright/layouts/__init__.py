"""Which thread holds an element, and where an element lies in memory."""

from tilewright.layouts.access import bank_conflicts, partition, vector_width
from tilewright.layouts.algebra import compose, divide, inverse, tile
from tilewright.layouts.memory import MemoryLayout, swizzle
from tilewright.layouts.pictures import save_picture
from tilewright.layouts.thread import Factor, ThreadLayout

__all__ = [
    "Factor",
    "MemoryLayout",
    "ThreadLayout",
    "bank_conflicts",
    "compose",
    "divide",
    "inverse",
    "partition",
    "save_picture",
    "swizzle",
    "tile",
    "vector_width",
]
