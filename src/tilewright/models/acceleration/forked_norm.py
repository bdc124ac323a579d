"""The RMS norm at the start of a branch. It also gives the residual stream, and for fp8 its result rounded."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tilewright.kernels.fp8_linear.after_norm import plan_norm_for_fp8
from tilewright.kernels.rows.norm_op import norm_backward, norm_forward
from tilewright.runtime.op import op
from tilewright.runtime.planning.running import run_planned


def _saved(result: Any, x: Tensor, scale: Tensor, residual: Tensor | None, settings: Any, **_: Any) -> Any:
    total, of_residual = (x, None) if residual is None else (result[1], residual.dtype)
    return SimpleNamespace(total=total, scale=scale, gain=result[2], settings=settings, types=(x.dtype, of_residual))


def _gradients(saved: Any, wanted: Any, gradient: tuple[Any, ...]) -> dict[str, Any]:
    (d_out, d_total), (of_x, of_residual), scale = gradient[:2], saved.types, saved.scale
    if d_out is None:
        return {"x": d_total, "scale": None, "residual": d_total if wanted.residual else None}
    types = of_x, None if of_residual == of_x else of_residual, scale.dtype if wanted.scale else None, None
    d_x, d_residual, d_scale, _ = norm_backward(
        saved.total, scale, None, saved.gain, None, d_out, d_total, saved.settings, types
    )
    return {"x": d_x, "scale": d_scale, "residual": d_x if of_residual == of_x else d_residual}


@op(backward=_gradients, save=_saved)
def forked_rms_norm(
    x: Tensor, scale: Tensor, residual: Tensor | None, settings: tuple[Any, ...], fp8: bool, transposes: bool
) -> tuple[Tensor, ...]:
    """Gives the result, `x + residual` and the gains; and with `fp8`, the operands of `plan_norm_for_fp8`."""
    if not fp8:
        out, total, _, gain = norm_forward(x, scale, None, residual, None, settings, True)
        return out, x.view_as(x) if residual is None else total, gain
    matrices = [None if each is None else each.flatten(0, -2) for each in (x, residual)]
    given = {"input": matrices[0], "weight": scale, "bias": None, "residual": matrices[1], "seed": None}
    out, *others = run_planned("rms_norm", plan_norm_for_fp8, given, settings, transposes)
    total, gain = x.view_as(x) if residual is None else others.pop(0).view_as(x).detach(), others.pop(0)
    # Detached, they no longer count as views, which a hook could not change in place.
    return out.view_as(x).detach(), total, gain.view(*x.shape[:-1], 1), *others
