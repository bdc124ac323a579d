"""What the two kinds of layout have in common, and the error for taking one for the other."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, ClassVar, TypeVar

from tilewright.errors import InvalidTypeError

DIFFERENCE = (
    "A thread layout says which register of which thread holds each element. "
    "A memory layout says at which offset each element lies."
)


class Layout:
    """The base of `ThreadLayout` and `MemoryLayout`."""

    _kind: ClassVar[str] = "thread layout or a memory layout"

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...

    # The modules that show layouts import both kinds, so these two import them late.

    def text(self) -> str:
        """A grid of the tile: each element's thread and register, or its offset in bytes."""
        from tilewright.layouts.grids import as_text

        return as_text(self)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws that grid in colour, to a .png, .svg or .pdf file. Needs matplotlib."""
        from tilewright.layouts.pictures import save_picture

        save_picture([("", self)], path)


Kind = TypeVar("Kind", bound=Layout)


def require(kind: type[Kind], given: object, what: str) -> Kind:
    """`given`, if it is that kind of layout."""
    if isinstance(given, kind):
        return given
    if isinstance(given, Layout):
        raise InvalidTypeError(f"{what} must be a {kind._kind}, but this is a {given._kind}.", DIFFERENCE)
    raise InvalidTypeError(f"{what} must be a {kind._kind}, not {given!r}.")
