"""Which thread holds an element, and where an element lies in memory."""

from tilewright.layouts.memory import MemoryLayout
from tilewright.layouts.pictures import save_picture
from tilewright.layouts.thread import Factor, ThreadLayout

__all__ = ["Factor", "MemoryLayout", "ThreadLayout", "save_picture"]
