"""The tiles of the two products that have the activation in their epilogues."""

from tilewright.kernels.gemm.long_epilogues import ping_pong

ACTIVATION_TILE = ping_pong(192, 128, (1, 2))  # 64 columns of the gate, and the same of up
GRADIENT_TILE = ping_pong(128, 128, (2, 1))
