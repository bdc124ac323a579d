"""One request's buffers, and the launches of its steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.errors import CudaError, ResourceError
from tilewright.kernels.decoder.arguments import Model, ModelShape, Request, buffer_shapes
from tilewright.kernels.decoder.configs import Config
from tilewright.kernels.decoder.kernel import FIRST, LAST, LAYER, decode_stage, decode_step
from tilewright.runtime.arrays import current_stream


def new_request(model: Any, shape: ModelShape, config: Config, batch: int, given: dict[str, Any]) -> Request:
    """`given` has the fields that are not buffers. The cache is zeros, since a NaN times a weight of 0 would spread."""
    embedding = model.embedding
    narrow, wide = buffer_shapes(shape, len(model.windows), batch, len(given["cos"]), config.most_splits)
    buffers = {name: embedding.new_zeros(sizes) for name, sizes in narrow.items()}
    for name, (*others, length) in wide.items():  # with aligned rows, so that one kernel serves one sequence and many
        buffers[name] = embedding.new_zeros((*others, length + -length % 4), dtype=torch.float32)[..., :length]
    return Request(**given, **buffers)


class Generation:
    """`run(0)`, `run(1)`, ... each draw a token for every sequence. None of them waits for the GPU."""

    def __init__(
        self, model: Model, request: Any, shape: ModelShape, config: Config, blocks: int, *, fused: bool
    ) -> None:
        self.request, self.is_fused = request, fused
        self._model, self._how = model, {"shape": shape, "config": config, "grid": blocks}
        self._call, _ = decode_step._call(
            (model, request, 0), {}
        )  # to look at its tensors takes most of a launch's time
        self._number = request.starts.new_zeros(1)
        self._replay: Callable[[], object] | None = None

    def run(self, number: int) -> None:
        if self.is_fused:
            self._call.arguments[-1], self._call.stream = number, current_stream(self._call.devices["model.embedding"])
            try:
                return decode_step._launch(self._call, self._how)
            except (ResourceError, CudaError) as error:
                # Our own count of the blocks that fit says the first, and the driver's, as under MPS, the second.
                if not any(sign in str(error) for sign in ("fit at once", "COOPERATIVE_LAUNCH_TOO_LARGE")):
                    raise
                self.is_fused = False
        self._number.fill_(number)
        self._replay = self._replay or self._in_a_graph()
        self._replay()
        return None

    def _launch_stages(self) -> None:
        launch, layers = (
            partial(decode_stage, self._model, self.request, self._number, **self._how),
            len(self.request.cache),
        )
        for layer, stages in ((0, FIRST), *((layer, LAYER) for layer in range(layers)), (layers, LAST)):
            for stage in stages:
                launch(layer, stage=stage)

    def _in_a_graph(self) -> Callable[[], object]:
        if not self._number.is_cuda:  # the simulator has no graphs
            return self._launch_stages
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            self._launch_stages()
        return graph.replay
