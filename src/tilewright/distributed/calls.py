"""What the planners share: a call's key, its room in symmetric memory, and how much a block moves at a time."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from tilewright.distributed.groups import Group
from tilewright.distributed.kernels.collectives import meet
from tilewright.dtypes import DType
from tilewright.isa.resources import row_major_strides
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import LINE_BYTES
from tilewright.language.core.elementwise import cdiv
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import WARP
from tilewright.runtime.planning.plans import Plan, View

ACCESSES_IN_FLIGHT = 8  # for each thread, over all the ranks' pieces
# A guess, from the SMs that NCCL takes to fill NVLink: what one sends with plain stores, in a microsecond.
_SENT_BY_ONE_SM = 16_000
_LEAST_RANKS_FOR_THE_SWITCH = 3  # a rank's own share crosses its link too, which two ranks do not make up for


def described(op: str, given: dict[str, Any], /, **settings: object) -> str:
    """All that must be the same on every rank."""
    tensors = [f"{name}={tuple(x.shape)} {str(x.dtype).removeprefix('torch.')}" for name, x in given.items()]
    return f"{op}({', '.join([*tensors, *(f'{name}={value!r}' for name, value in settings.items())])})"


class Call:
    """A planner's choices may depend on its description alone, and never on strides or addresses."""

    def __init__(self, plan: Plan, group: Group, description: str) -> None:
        self._plan, self._group = plan, group
        description += f" for {plan.place.target}"
        self.key, self.signals = zlib.crc32(description.encode()) >> 1, plan.kept(group.signals)
        group.describe(self.key, description)  # making room may meet the ranks
        plan.in_each_call(partial(group.describe, self.key, description))

    def meet(self) -> None:
        self._plan.launch(meet, self.signals, self.key)

    def room(self, *tensors: tuple[Sequence[int], DType], multicast: bool = False) -> list[View]:
        """Symmetric tensors of these shapes and types, which hold garbage. Rows are widened to whole chunks.

        Another op may still be using the memory until this call has met the ranks.
        """
        shapes = [(*shape[:-1], cdiv(shape[-1] * dtype.size, CHUNK) * CHUNK // dtype.size) for shape, dtype in tensors]
        sizes = [prod(shape) * dtype.size for shape, (_, dtype) in zip(shapes, tensors, strict=True)]
        *starts, end = accumulate((cdiv(size, LINE_BYTES) * LINE_BYTES for size in sizes), initial=0)
        whole = self._plan.kept(self._group.room(end, lambda: meet(self._group.signals, self.key)))
        assert whole.peers
        if not (multicast and self._group.size >= _LEAST_RANKS_FOR_THE_SWITCH):
            whole = replace(whole, peers=whole.peers._replace(multicast=None))
        return [
            replace(whole, address=whole.address + start, shape=shape, strides=row_major_strides(shape), dtype=dtype)
            for start, shape, (_, dtype) in zip(starts, shapes, tensors, strict=True)
        ]


def slab(columns: int, dtype: DType, warps: int, accesses: int, most_rows: int = 2**16) -> tuple[int, int]:
    """A tile for rows of this length, of which each thread moves its part in that many accesses."""
    vector = min(CHUNK // dtype.size, 8)
    elements = power_of_two(warps) * WARP * vector * accesses
    across = min(max(power_of_two(columns), CHUNK // dtype.size), elements)
    return min(elements // across, most_rows), across


def senders_for(sent_bytes: int, computing: float, sms: int) -> int:
    """How many SMs send that much while the rest do what one would take `computing` microseconds for."""
    sending = sent_bytes / _SENT_BY_ONE_SM
    wanted = power_of_two(round(sms * sending / max(sending + computing, 1e-9)))  # few counts, and so few kernels
    return max(min(wanted, sms // 2), 1)
