"""The quick way from an op's torch tensors to its recorded plans: a function that is generated for one kind of call.

A loop over the arguments that built a key from them would take as long as the launch.
"""

import sys
from collections.abc import Callable
from types import NoneType
from typing import Any

from tilewright.cuda.driver import context_key
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.calls import NUMBERS
from tilewright.runtime.replays import Call, Replays

Reader = Callable[[dict[str, Any], list[Any]], Any]  # takes the arguments, and the numbers among the constants
_SOURCE = """
def read(given, numbers):
    try:
        {arguments}, = given.values()
        if not ({are_alike}):
            return None
        {reads}
    except (RuntimeError, ValueError):  # there is no storage, or the ranks differ
        return None
    if {are_aligned} and context_key(stream := current_stream({device})) == context:
        known, finish, kept = recent[hash(inputs := ({inputs}{numbers})) % len(recent)]
        if known == inputs:
            return finish(kept, ({tensors},), ({addresses},), stream)
        return replays.first(inputs, ({tensors},), ({addresses},), stream)
"""


def reader_for(given: dict[str, Any], call: Call, replays: Replays) -> Reader | None:
    """It gives the results of a call like this one, if its plan is recorded. None but for torch's CUDA tensors."""
    _, held, _, stream = call
    if not held or not all(arrays.is_torch(each) and each.is_cuda for each in held):
        return None
    device, current_stream = held[0].get_device(), sys.modules["torch"]._C._cuda_getCurrentRawStream
    names = {"replays": replays, "current_stream": current_stream, "context_key": context_key}
    names["context"] = context_key(stream)
    # A number that is equal to the last may still differ, as -0.0 does.
    names["recent"] = (
        replays.remember() if len(held) + [*map(type, given.values())].count(NoneType) == len(given) else [(None,) * 3]
    )
    alike, reads, aligned, inputs, tensors = [], [], [], [], []
    for i, each in enumerate(given.values()):
        names[f"type{i}"] = type(each)
        alike.append(f"x{i} is None" if each is None else f"type(x{i}) is type{i}")
        if isinstance(each, NUMBERS):
            inputs.append(f"x{i}")
        elif each is not None:
            names[f"dtype{i}"] = each.dtype
            alike += [
                f"x{i}.dtype is dtype{i}",
                f"x{i}.is_cuda",
                f"x{i}.get_device() == {device}",
                f"not x{i}.is_neg()",
            ]
            sizes = [f"size{i}_{axis}" for axis in range(each.ndim)]
            strides = [f"stride{i}_{axis}" for axis in range(each.ndim)]
            reads += [f"[{', '.join(sizes)}] = x{i}.shape", f"[{', '.join(strides)}] = x{i}.stride()"]
            reads.append(f"at{i} = x{i}.data_ptr()")
            aligned += [f"at{i} > {arrays.LARGEST_OFFSET}", f"at{i} & {CHUNK - 1} == {each.data_ptr() % CHUNK}"]
            inputs += sizes + strides
            tensors.append(i)
    source = _SOURCE.format(
        arguments=", ".join(f"x{i}" for i in range(len(given))),
        are_alike=" and ".join(alike),
        reads="; ".join(reads),
        are_aligned=" and ".join(aligned),
        device=device,
        inputs="".join(f"{name}, " for name in inputs),
        numbers="*numbers," * (len(call[0]) > len(inputs)),
        tensors=", ".join(f"x{i}" for i in tensors),
        addresses=", ".join(f"at{i}" for i in tensors),
    )
    exec(compile(source, "<a reader of arguments>", "exec"), names)
    return names["read"]  # type: ignore[no-any-return]
