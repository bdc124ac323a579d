"""`c = a @ b`, over any leading batch axes."""

import tilewright as tw


@tw.kernel(warps=8)
def gemm(
    a: tw.Tensor,
    b: tw.Tensor,
    c: tw.Tensor,
    *,
    m: int = 128,
    n: int = 256,
    k: int = 64,
    stages: int | None = None,
    split: tuple[int, int] | None = None,
    band: int = 16,
) -> None:
    for *batch, i, j in tw.tasks(c.grid(m, n), band=band):

        def operands(step: tw.Value) -> tuple[tw.GlobalTile, tw.GlobalTile]:
            return a.tile((m, k), (*batch, i, step)), b.tile((k, n), (*batch, step, j))

        total = tw.accumulator((m, n), warps=split)
        for x, y in tw.stream(operands, tw.cdiv(a.shape[-1], k), stages=stages):
            tw.mma(total, x, y)
        tw.store(c.tile((m, n), (*batch, i, j)), total.astype(c.dtype))
