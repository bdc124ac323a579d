"""The decoding kernel, which runs all the stages; and the same one stage at a time."""

from collections.abc import Callable

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder import stages
from tilewright.kernels.decoder.arguments import Model, ModelShape, Request
from tilewright.kernels.decoder.attention import attend
from tilewright.kernels.decoder.configs import WARPS, Config
from tilewright.kernels.decoder.progress import Step

Stage = Callable[[Step, Index], None]  # of the step, and how many layers come before

FIRST: tuple[Stage, ...] = (stages.embed,)
LAYER: tuple[Stage, ...] = stages.project_qkv, attend, stages.project_out, stages.project_up, stages.project_down
LAST: tuple[Stage, ...] = stages.project_logits, stages.summarise_logits, stages.draw


def _run(step: Step, some: tuple[Stage, ...], layer: Index) -> None:
    for stage in some:
        with tw.span(stage.__name__):
            stage(step, layer)


@tw.kernel(warps=WARPS)
def decode_step(model: Model, request: Request, number: tw.Value, *, shape: ModelShape, config: Config) -> None:
    """All the stages have one ring, so the producer goes on loading weights while a stage waits for the one before."""
    step, layers = Step(model, request, number, shape, config, is_fused=True), request.cache.shape[0]
    with tw.shared_scope():
        _run(step, FIRST, 0)
        for layer in range(layers):
            _run(step, LAYER, layer)
    with tw.shared_scope():
        _run(step, LAST, layers)


@tw.kernel(warps=WARPS)
def decode_stage(
    model: Model,
    request: Request,
    number: tw.Tensor,
    layer: tw.Value,
    *,
    shape: ModelShape,
    config: Config,
    stage: Stage,
) -> None:
    """The step's number is in memory, so that one CUDA graph serves every step."""
    _run(Step(model, request, number[0], shape, config, is_fused=False), (stage,), layer)
