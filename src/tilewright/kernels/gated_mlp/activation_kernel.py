"""A function of several matrices' elements, such as a gated activation or its gradients."""

from collections.abc import Callable, Sequence

import tilewright as tw


@tw.kernel(warps=8, blocks_per_sm=3)
def map_elements(
    sources: tuple[tw.Tensor, ...], outputs: tuple[tw.Tensor, ...], *, function: Callable[..., Sequence[tw.Value]]
) -> None:
    shape = 32 // sources[0].dtype.size, 256
    for place in tw.tasks(outputs[0].grid(*shape), band=1):
        first = tw.load(tile := sources[0].tile(shape, place), like=tile)
        loaded = first, *(tw.load(each.tile(shape, place), like=first) for each in sources[1:])
        for out, values in zip(outputs, function(*(each.astype(tw.float32) for each in loaded)), strict=True):
            tw.store(out.tile(shape, place), values.astype(out.dtype))
