"""Real ranks under torchrun, on the loopback interface."""

import os
import subprocess
import sys


def torchrun(ranks, *arguments, **environment):
    launcher = f"--nproc-per-node={ranks} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher.split(), *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr
