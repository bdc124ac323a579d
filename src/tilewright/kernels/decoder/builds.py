"""What `tilewright build` compiles."""

from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.cuda.nvrtc import Binary
from tilewright.dtypes import DType
from tilewright.harness.building import Build
from tilewright.kernels.decoder.arguments import Linear, Model, ModelShape, Norm, Request, buffer_shapes
from tilewright.kernels.decoder.configs import INT4_GROUP, MOST_SEQUENCES, config_for
from tilewright.kernels.decoder.kernel import decode_step
from tilewright.kernels.decoder.weight_formats import INT4
from tilewright.kernels.quantized_gemm.formats import CHUNK_WORDS, PANEL_ROWS
from tilewright.kernels.sampling.settings import Settings
from tilewright.runtime.places import place_for

LLAMA_1B = ModelShape(2048, 8192, 32, 8, 64, 128256, 1e-5)
LLAMA_8B = ModelShape(4096, 14336, 32, 8, 128, 128256, 1e-5)
_LAYERS, _LENGTH, _BLOCKS = 2, 1024, 132


def untouched_arguments(shape: ModelShape, dtype: DType, splits: int, *, is_int4: bool) -> tuple[Model, Request]:
    """They take no memory, and serve only to build for."""

    def empty(*sides: int, kind: DType = dtype) -> Any:
        return np.empty(sides, kind.numpy)

    def linear(name: str, stacked: int = 1) -> Linear:
        rows, columns = stacked * shape.matrices[name][0], shape.matrices[name][1]
        if not is_int4:
            return Linear(empty(_LAYERS, rows, columns))
        words = empty(_LAYERS, rows // PANEL_ROWS, columns // INT4.format.chunk, CHUNK_WORDS, kind=dtypes.uint32)
        scales, zeros = (empty(_LAYERS, columns // INT4_GROUP, rows, kind=kind) for kind in (dtype, dtypes.uint8))
        return Linear(words, None, scales, zeros, empty(_LAYERS, 2, rows, kind=dtypes.float32))

    def norm(layers: int = _LAYERS) -> Norm:
        return Norm(empty(layers, shape.hidden), empty(layers, kind=dtypes.float32))

    head = empty(1, shape.vocabulary, shape.hidden)
    attention = norm(), linear("qkv"), None, empty(_LAYERS, kind=dtypes.int32), linear("out")
    model = Model(head[0], *attention, norm(), linear("up", 2), linear("down"), norm(1), Linear(head))
    narrow, wide = buffer_shapes(shape, _LAYERS, 1, _LENGTH, splits)
    wide |= dict.fromkeys(("cos", "sin"), (_LENGTH, shape.head_size // 2))
    given = {name: empty(*sides) for name, sides in narrow.items()}
    given |= {name: empty(*sides, kind=dtypes.float32) for name, sides in wide.items()}
    given["tokens"], given["seeds"] = (
        empty(_LENGTH, MOST_SEQUENCES, kind=dtypes.int64),
        empty(MOST_SEQUENCES, kind=dtypes.int64),
    )
    given["starts"], given["settings"] = (
        empty(MOST_SEQUENCES, kind=dtypes.int32),
        Settings._make((0.0, None, None, None)),
    )
    return model, Request(**given)


def built(dtype: DType, shape: ModelShape = LLAMA_1B, *, is_int4: bool = False, filters: bool = False) -> Binary:
    target = place_for({}).target
    config = config_for(target, _BLOCKS, shape, is_int4=is_int4)
    model, request = untouched_arguments(shape, dtype, config.most_splits, is_int4=is_int4)
    if filters:
        request = request._replace(settings=Settings._make((1.0, np.int64(50), 0.9, 0.1)))
    return decode_step.build(target, model, request, 0, shape=shape, config=config)


BUILDS = {"decoder": Build(built)}
