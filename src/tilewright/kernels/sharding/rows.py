"""The norms, softmax and rotary: each rank takes some of the rows."""

from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.kernels.rows.norm_op import _layer_norm, _rms_norm
from tilewright.kernels.rows.norm_plans import Settings
from tilewright.kernels.rows.rotary_op import rotated
from tilewright.kernels.rows.softmax_op import softmax
from tilewright.runtime.op import Splits


def refuse_dropout(seed: Any) -> None:
    if seed is not None:
        raise UnsupportedError(
            "Dropout takes no DTensor: ranks with one seed would drop the same places, and with several, disagree.",
            "Pass .to_local() of each, with a generator that is seeded as your parallelism needs.",
        )


def _of_norm(input: Any, seed: Any, settings: tuple[Any, ...], **_: Any) -> Splits:
    refuse_dropout(seed)
    for axis in range(input.ndim - len(Settings.of(settings).shape)):
        yield {"input": axis, "residual": axis}, (axis,) * 4


def _of_softmax(input: Any, dim: int | None, **_: Any) -> Splits:
    for axis in range(input.ndim):
        if axis != (-1 if dim is None else dim) % input.ndim:
            yield {"input": axis}, axis


def _of_rotary(x: Any, cos: Any, **_: Any) -> Splits:
    if x.ndim == 4 and cos.ndim in (2, 3):
        yield {"x": 1}, 1
        yield {"x": 0} | ({"cos": 0, "sin": 0} if cos.ndim == 3 and cos.shape[0] != 1 else {}), 0
        yield {"x": 2, "cos": -2, "sin": -2}, 2


_layer_norm.register_splits(_of_norm)
_rms_norm.register_splits(_of_norm)
softmax.register_splits(_of_softmax)
rotated.register_splits(_of_rotary)
