"""The collectives by the group's own backend, for ranks that cannot map each other's memory."""

from __future__ import annotations

import sys
from typing import Any

from tilewright.distributed.collective_plans import Exchange


def agree(group: Any, like: Any, call: str) -> None:
    """A backend would hang, or mix up bytes, where the ranks' calls differ. So the hosts compare them first."""
    if not (like.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()):
        group.roll_calls.agree(call)


def exchange(group: Any, x: Any, how: Exchange) -> Any:
    agree(group, x, how.described(x))
    torch, ranks, theirs = sys.modules["torch"], group.size, group.torch_group
    distributed, piece, x = torch.distributed, how.piece(x.shape, ranks), x.detach()
    if 0 in piece:
        return x.new_empty(how.result(x.shape, ranks))
    if how.split_dim is not None:
        x = x.unflatten(how.split_dim, (ranks, -1)).movedim(how.split_dim, 0)
    if how.name == "all_reduce":
        out = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(out, getattr(distributed.ReduceOp, how.op.upper()), theirs)
        return out
    x = x.contiguous().view(-1)
    if how.name == "reduce_scatter":
        out = x.new_empty(piece)
        distributed.reduce_scatter(
            out.view(-1), list(x.chunk(ranks)), getattr(distributed.ReduceOp, how.op.upper()), theirs
        )
        return out
    # As bytes, since a backend may not know the type.
    came, x = x.new_empty((ranks, *piece)), x.view(torch.uint8)
    if how.name == "all_gather":
        distributed.all_gather(list(came.view(-1).view(torch.uint8).chunk(ranks)), x, theirs)
    else:
        distributed.all_to_all_single(came.view(-1).view(torch.uint8), x, group=theirs)
    return came.movedim(0, how.join_dim).flatten(how.join_dim, how.join_dim + 1).contiguous().detach()
