"""A checked call of attention, as the planners of both passes take it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tilewright import dtypes
from tilewright.kernels.attention.block_lists import Blocks, MaskFunction
from tilewright.kernels.attention.score_functions import unchanged
from tilewright.kernels.attention.scores import LEAST_PLAIN_SCALE, ScoreFunction, rescales
from tilewright.kernels.common.repacking import repacked
from tilewright.kernels.common.types import LOG2_E
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View

MOST_TOKENS = 2**29  # positions and windows are added in 32 bits
_MOST_EVEN_QUERIES = 128  # up to here, a counter costs more than dynamic tasks gain


@dataclass(frozen=True)
class Attention:
    """Tensors are `[batch, heads, tokens, size]`, with a batch of one if sequences are packed.

    `batch`, `rules` and `scales` are the kernels' own tuples, with views for tensors and Python's numbers for values.
    The mask is broadcast to `[batch, heads, queries, keys]`.
    """

    q: View
    k: View
    v: View
    batch: Any
    rules: Any
    function: ScoreFunction | None = None
    deterministic: bool = False
    mask_function: MaskFunction | None = None
    blocks_by_keys: Blocks | None = None  # those of `rules` are by queries
    scales: Any = None
    launch: Callable[..., None] | None = None  # in place of the plan's own, for the two main kernels

    @property
    def sequences(self) -> int:
        offsets: View | None = self.batch.query_offsets
        return max(offsets.shape[0] - 1, 1) if offsets else self.q.shape[0]

    @property
    def exponent(self) -> float:
        return LOG2_E * (1.0 if rescales(self.rules, self.function) else self.rules.scale)

    @property
    def tiles_per_task(self) -> int:
        """Under a causal mask, a short tile and a long one make a task as long as any other."""
        return 2 if (self.rules.left is None) != (self.rules.right is None) else 1

    @property
    def hides_only_keys(self) -> bool:
        """As padding does. The kernels then load one row of the mask for a tile."""
        mask: View | None = self.rules.mask
        return bool(mask and mask.dtype is dtypes.bool_ and mask.strides[2] == 0)

    @property
    def kernel_rules(self) -> Any:
        return self.rules._replace(mask=views.without_axis(self.rules.mask, 2)) if self.hides_only_keys else self.rules

    def config_options(self, *, is_backward: bool = False) -> dict[str, Any]:
        """In the backward pass a thread has few keys, so a row of the mask takes few registers."""
        is_additive = bool(self.rules.mask and self.rules.mask.dtype.is_float)
        return {
            "depth": self.q.shape[3],
            "width": self.v.shape[3],
            "dtype": self.q.dtype,
            "is_plain": not (is_additive or self.rules.dropout or self.function),
            "is_masked": bool(self.mask_function or (self.rules.mask and not (is_backward and self.hides_only_keys))),
        }

    def constants(self) -> dict[str, Any]:
        """Of both main kernels. Only the GPU knows how long a masked or packed task is, so they go to free blocks."""
        is_uneven = bool(self.rules.blocks or self.batch.query_offsets) and self.q.shape[2] > _MOST_EVEN_QUERIES
        return {"function": self.function, "mask_function": self.mask_function, "dynamic": is_uneven}


def loadable(plan: Plan, tensor: View) -> View:
    if 0 in tensor.shape:
        shape = *(max(size, 1) for size in tensor.shape[:3]), cdiv(tensor.shape[3], 16) * 16
        return plan.scratch(shape, tensor.dtype)  # it only picks the tiles, and is never read
    return repacked(plan, tensor, True)


def padded_tiles(tensor: View, offsets: View | None, side: int) -> int:
    """How many there are in scratch memory, where each sequence of a packed batch starts a new one."""
    return tensor.shape[2] // side + offsets.shape[0] + 1 if offsets else cdiv(tensor.shape[2], side)


def with_safe_scale(call: Attention) -> Attention:
    is_safe = call.rules.scale >= LEAST_PLAIN_SCALE or rescales(call.rules, call.function)
    return call if is_safe else replace(call, function=unchanged)


def for_kernels(plan: Plan, call: Attention, loadable_q: View | None = None) -> Attention:
    if 0 in (call.q.shape[2], call.k.shape[2]):
        call = replace(call, rules=call.rules._replace(right=-2 * MOST_TOKENS, blocks=None), blocks_by_keys=None)
    q = loadable_q or loadable(plan, call.q)
    return replace(with_safe_scale(call), q=q, k=loadable(plan, call.k), v=loadable(plan, call.v))
