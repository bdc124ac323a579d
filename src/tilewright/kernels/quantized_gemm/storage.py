"""Where the codes and zero points lie in the tensors that are given to be packed."""

from dataclasses import dataclass, replace

import tilewright as tw
from tilewright.kernels.common.types import Index, Shape


@dataclass(frozen=True)
class Storage:
    """A matrix of numbers, of which several may share an element, from its low bits up."""

    axis: int | None = None  # along which they share one, if they do
    is_transposed: bool = False
    evens_first: bool = False  # in each word: numbers 0, 2, 4, 6, and then the odd ones
    is_less_one: bool = False  # whether 1 was taken from each number, by one subtraction from the whole word

    def shape(self, shape: Shape, dtype: tw.DType, bits: int) -> Shape:
        """Of the tensor that holds a matrix of that shape."""
        count = 8 * dtype.size // bits
        sides = tuple((side + count - 1) // count if axis == self.axis else side for axis, side in enumerate(shape))
        return sides[::-1] if self.is_transposed else sides

    def read(self, tensor: tw.Tensor, row: tw.Value, column: Index, bits: int) -> tw.Value:
        """By tiles of indices. Past the tensor's edges it is zero, or 1 if `is_less_one`."""
        matrix, place = tensor.T if self.is_transposed else tensor, [row, column]
        if self.axis is None:
            return matrix[row, column]  # type: ignore[no-any-return]
        place[self.axis], number = divmod(place[self.axis], 8 * tensor.dtype.size // bits)
        word = matrix[place[0], place[1]].view(tw.uint32 if tensor.dtype.size == 4 else tw.uint8).astype(tw.uint32)
        if self.is_less_one:
            word += (2**32 - 1) // (2**bits - 1)
        if self.evens_first:
            number = number % 2 * 4 + number // 2
        return (word >> number * bits & 2**bits - 1).astype(tw.uint8)  # type: ignore[no-any-return]


_GPTQ_CODES, _GPTQ_ZEROS = Storage(1, is_transposed=True), Storage(0, is_transposed=True)
_AWQ = Storage(0, is_transposed=True, evens_first=True)
STORAGES = {  # of the codes, and of the zero points
    "plain": (Storage(), Storage()),
    "packed": (Storage(1), Storage(0)),
    "gptq": (_GPTQ_CODES, replace(_GPTQ_ZEROS, is_less_one=True)),
    "gptq_v2": (_GPTQ_CODES, _GPTQ_ZEROS),
    "awq": (_AWQ, _AWQ),
}
