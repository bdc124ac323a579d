"""Single tensor-core instructions, by name, on plain matrices or on a kernel's tiles."""

from tilewright.atoms.atom import Atom
from tilewright.atoms.catalogue import get, names

__all__ = ["Atom", "get", "names"]
