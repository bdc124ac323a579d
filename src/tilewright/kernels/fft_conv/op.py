"""`fft_conv`: a long convolution along each channel, and its gradients."""

from typing import Any

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.fft_conv.plans import plan_convolution, plan_kernel_gradient
from tilewright.runtime.op import op
from tilewright.runtime.planning import arguments
from tilewright.runtime.planning.arguments import NARROW_RESULTS, check_choice, check_tensors, listed
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned

LONGEST = 65536  # the transform from block to block has at most 128 points


def _check(given: dict[str, Any], causal: object) -> None:
    check_tensors(**given)
    check_choice("causal", causal, (True, False))
    u, kernel = given.values()
    if u.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"fft_conv takes {listed(NARROW_RESULTS)}, not {u.dtype}.")
    if kernel.dtype is not u.dtype:
        raise InvalidTypeError(f"`u` is {u.dtype} and `kernel` is {kernel.dtype}.", "Convert one, or use autocast.")
    if len(u.shape) != 3 or len(kernel.shape) != 2 or u.shape[1] != kernel.shape[0]:
        raise InvalidValueError(
            f"fft_conv takes `u` as [batch, channels, length] and `kernel` as [channels, taps]; "
            f"got {u.shape} and {kernel.shape}."
        )
    if u.shape[2] > LONGEST or kernel.shape[1] > LONGEST:
        raise InvalidValueError(
            f"fft_conv takes a length and taps of up to {LONGEST:,}; these are {u.shape[2]} and {kernel.shape[1]}."
        )


def plan_fft_conv(plan: Plan, given: dict[str, Any], causal: bool) -> None:
    _check(given, causal)
    plan_convolution(plan, given, causal)


def _fake(u: Any, kernel: Any, causal: object) -> Any:
    _check(arguments.without_data({"u": u, "kernel": kernel}), causal)
    return u.new_empty(u.shape)


# The three ops are the derivatives of one sum of triple products, so each one's gradients are the other two.
def _backward(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    return {
        "u": _of_input(gradient, saved.kernel, saved.causal) if wanted.u else None,
        "kernel": _of_kernel(gradient, saved.u, saved.kernel.shape[1], saved.causal) if wanted.kernel else None,
    }


def _of_input_backward(saved: Any, wanted: Any, u: Any) -> dict[str, Any]:
    return {
        "gradient": fft_conv(u, saved.kernel, causal=saved.causal) if wanted.gradient else None,
        "kernel": _of_kernel(saved.gradient, u, saved.kernel.shape[1], saved.causal) if wanted.kernel else None,
    }


def _of_kernel_backward(saved: Any, wanted: Any, kernel: Any) -> dict[str, Any]:
    return {
        "gradient": fft_conv(saved.u, kernel, causal=saved.causal) if wanted.gradient else None,
        "u": _of_input(saved.gradient, kernel, saved.causal) if wanted.u else None,
    }


@op(backward=_backward, autocast="low", fake=_fake)
def fft_conv(u: Any, kernel: Any, *, causal: bool = True) -> Any:
    """Convolves `u`, `[batch, channels, length]`, with `kernel`, `[channels, taps]`, by the Fourier transform.

    `out[b, c, t]` is the sum of `kernel[c, s] * u[b, c, t - s]` over the taps `s`.
    Before its start `u` is zero, or with `causal=False` it goes round in a circle.
    """
    return run_planned("fft_conv", plan_fft_conv, {"u": u, "kernel": kernel}, causal)[0]


@op(
    backward=_of_input_backward,
    fake=lambda gradient, **_: gradient.new_empty(gradient.shape),
    name="fft_conv_backward_input",
)
def _of_input(gradient: Any, kernel: Any, causal: bool) -> Any:
    return run_planned("fft_conv", plan_convolution, {"gradient": gradient, "kernel": kernel}, causal, True)[0]


@op(
    backward=_of_kernel_backward,
    fake=lambda u, taps, **_: u.new_empty((u.shape[1], taps)),
    name="fft_conv_backward_kernel",
)
def _of_kernel(gradient: Any, u: Any, taps: int, causal: bool) -> Any:
    return run_planned("fft_conv", plan_kernel_gradient, {"gradient": gradient, "u": u}, taps, causal)[0]
