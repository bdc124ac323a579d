"""How the examples time a call on the GPU. `tilewright bench` takes more care."""

import torch

import tilewright as tw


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


def check_and_time(check, simulated_length):
    """For a linear attention, whose `check` gives its error and the two calls to time."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        with tw.simulate("sm_90"):
            error, _ = check("cpu", torch.bfloat16, 1, 1, simulated_length, 64)
        print(f"{simulated_length} tokens in the simulator: error {error:.1e}")
        return
    dtype, width = (torch.bfloat16, 64) if torch.cuda.get_device_capability() >= (8, 0) else (torch.float16, 32)
    for batch, length in ((16, 1024), (4, 4096)):
        error, rivals = check("cuda", dtype, batch, 16, length, 64, width=width)
        print(f"{batch} x 16 heads x {length} tokens on the GPU: error {error:.1e}")
        print_times(*rivals)
