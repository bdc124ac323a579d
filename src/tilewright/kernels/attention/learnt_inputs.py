"""Gradients of the tensors that a score function reads, such as learned slopes or a table of relative positions."""

from typing import Any, NamedTuple

import tilewright as tw
from tilewright.errors import UnsupportedError


class Read(NamedTuple):
    sums: tw.Tensor  # float32, in the shape of the tensor that was read
    indices: tuple[Any, ...]
    value: tw.Value

    def add_gradient(self, by_score: tw.Value) -> None:
        """From each score's gradient by the element that it has read."""
        if not self.value.shape:
            total = by_score.sum()
            if tw.thread_index() == 0:
                tw.atomic_add(self.sums, self.indices, total)
            return
        for axis, side in enumerate(self.value.shape):
            by_score = by_score.sum(axis, keepdims=True) if side == 1 else by_score
        tw.atomic_add(self.sums, self.indices, by_score)


class Learnt:
    """Stands in for such a tensor, and notes each read."""

    def __init__(self, tensor: tw.Tensor, sums: tw.Tensor, reads: list[Read], leading: tuple[Any, ...] = ()) -> None:
        self._tensor, self._sums, self._reads, self._leading = tensor, sums, reads, leading
        self.shape, self.dtype, self.ndim = tensor.shape[len(leading) :], tensor.dtype, tensor.ndim - len(leading)

    def __getitem__(self, key: Any) -> Any:
        indices = (*self._leading, *(key if isinstance(key, tuple) else (key,)))
        if any(isinstance(index, slice) for index in indices):
            raise _only_by_indices("a slice")
        if len(indices) < self._tensor.ndim:
            return Learnt(self._tensor, self._sums, self._reads, indices)
        self._reads.append(Read(self._sums, indices, self._tensor[indices]))
        return self._reads[-1].value

    def __getattr__(self, name: str) -> Any:
        raise _only_by_indices(f"`.{name}`") if hasattr(tw.Tensor, name) and name[0] != "_" else AttributeError(name)


def _only_by_indices(what: str) -> UnsupportedError:
    return UnsupportedError(f"A score function's input that requires a gradient is read by indices, and not by {what}.")
