"""From an op's `group` argument to its `Group`. In between it is a name, which torch's tracers can carry."""

import gc
import sys
from typing import Any

from tilewright.distributed.groups import Group
from tilewright.distributed.simulated import SimulatedGroup
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.runtime import arrays
from tilewright.runtime.places import chosen
from tilewright.runtime.planning.running import forget_plans_with
from tilewright.simulator.run import Run, fabric_of, machine_of
from tilewright.simulator.turns import own_rank

_groups: dict[tuple[Any, Any], Group] = {}


def name_of(group: Any) -> str | None:
    if group is None:
        return None
    try:  # torch 2.11 cannot trace `hasattr` on a group
        return str(group.group_name)
    except AttributeError:
        message = f"group is a process group of torch.distributed that has this rank, not {group!r}."
        raise InvalidTypeError(message) from None


def _simulated(name: str | None) -> Group | None:
    run, rank = chosen.get(), own_rank.get()
    if rank is None or not isinstance(run, Run):
        return None
    if name is not None:
        raise InvalidValueError("A simulation's devices are one group, so there an op takes no `group`.")
    if rank not in fabric_of(run).groups:
        fabric_of(run).groups[rank] = SimulatedGroup(fabric_of(run), rank, machine_of(run)[1])
    group: Group = fabric_of(run).groups[rank]
    return group


def _of_torch(name: str | None) -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        raise InvalidValueError(
            "There are no other ranks: torch.distributed has not been set up.",
            "Start with torchrun and call torch.distributed.init_process_group(). With no GPU, use "
            "`with tw.simulate(devices=2) as run:` and run.on_each_device.",
        )
    return distributed.group.WORLD if name is None else distributed.distributed_c10d._resolve_process_group(name)


def _is_destroyed(theirs: Any) -> bool:
    try:
        return _of_torch(theirs.group_name) is not theirs
    except RuntimeError:  # no group has its name
        return True


def _free_destroyed_groups() -> None:
    if destroyed := [key for key in _groups if _is_destroyed(key[0])]:
        for key in destroyed:
            forget_plans_with(_groups.pop(key))
        gc.collect()  # now, since freeing symmetric memory waits for the GPU, which would break a graph's capture


def size_of(name: str | None) -> int:
    """It asks nothing of the other ranks."""
    return group.size if (group := _simulated(name)) else int(_of_torch(name).size())


def group_for(name: str | None, like: Any = None) -> Group:
    """On the device of `like`, or else on the current GPU."""
    if group := _simulated(name):
        return group
    theirs, torch = _of_torch(name), sys.modules["torch"]
    if like is None:
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    elif arrays.is_torch(like) and (like.is_cuda or like.is_cpu):
        device = like.device
    else:
        given = f"one on {like.device}" if arrays.is_torch(like) else type(like).__name__
        raise InvalidTypeError(f"A process group takes torch's CUDA or CPU tensors, not {given}.")
    if (theirs, device) not in _groups:
        from tilewright.distributed.processes import ProcessGroup

        _groups[theirs, device] = ProcessGroup(theirs, device)
        _free_destroyed_groups()
    return _groups[theirs, device]
