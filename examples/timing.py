"""How the examples time a call on the GPU. `tilewright bench` takes more care."""

import torch


def milliseconds(call, repeats=20):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def print_times(our_call, torch_call):
    ours, theirs = milliseconds(our_call), milliseconds(torch_call)
    print(f"  {ours:.3f} ms, and torch {theirs:.3f} ms: {theirs / ours:.2f} times as fast")
