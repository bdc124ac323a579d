"""Runs the GEMM under compute-sanitizer, and holds the simulator's bank conflicts against Nsight Compute's.

Needs a GPU, torch, and both tools on the PATH.
"""

import csv
import subprocess
import sys

import torch

import tilewright as tw
from tilewright import ops
from tilewright.cuda import driver
from tilewright.targets import nearest_target

# Words between lanes, and words in each access.
ACCESSES = {"clean": (1, 1), "every lane in one bank": (32, 1), "wide, two to a bank": (4, 2)}
COUNTERS = [f"l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{kind}.sum" for kind in ("ld", "st")]


@tw.kernel(warps=1)
def strided(x, *, stride):
    tile, lane = tw.shared(1024, x.dtype), tw.lane_index()
    for i in tw.loop(100):
        tile[lane * stride] = x[lane] + i
        tw.sync()
        x[lane] = tile[(31 - lane) * stride]
        tw.sync()


def access_shared_memory(name, device):
    stride, words = ACCESSES[name]
    strided(torch.zeros(32, dtype=torch.int32 if words == 1 else torch.int64, device=device), stride=stride // words)


def multiply():
    native = nearest_target(driver.device(0).capability)
    for target in {min(capability, native.capability) for capability in (60, 70, 75, 80, 90)}:
        for m, n, k in [(2048, 2048, 136), (200, 136, 72), (67, 35, 41)]:
            a, b = torch.randn(m, k, device="cuda").half(), torch.randn(n, k, device="cuda").half()
            with tw.target(target):
                torch.testing.assert_close(ops.matmul(a, b.T), (a.double() @ b.T.double()).half())


def under(*tool, task):
    return subprocess.run([*tool, sys.executable, __file__, task], capture_output=True, text=True, check=True).stdout


def main():
    # Without torch's pool, each tensor is an allocation of its own, with its own bounds.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode", "1"]
    print(under(*sanitizer, "--kernel-name", "kns=tw_", task="multiply").splitlines()[-1])
    profiler = ["ncu", "--clock-control", "none", "--csv", "-k", "tw_strided", "--metrics", ",".join(COUNTERS)]
    rows = list(csv.DictReader(line for line in under(*profiler, task="access").splitlines() if line.startswith('"')))
    for number, name in enumerate(ACCESSES):
        measured = sum(int(row["Metric Value"].replace(",", "")) for row in rows if int(row["ID"]) == number)
        with tw.simulate("sm_90") as run:
            access_shared_memory(name, "cpu")
        print(f"{name}: {run.bank_conflicts} simulated, {measured} measured")


if __name__ == "__main__":
    if sys.argv[1:] == ["multiply"]:
        multiply()
    elif sys.argv[1:] == ["access"]:
        for name in ACCESSES:
            access_shared_memory(name, "cuda")
    else:
        main()
