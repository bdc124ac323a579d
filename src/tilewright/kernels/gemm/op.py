"""`matmul`: checks the arguments, and shapes them for the GEMM."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.gemm import gradients
from tilewright.kernels.gemm.activations import ACTIVATIONS
from tilewright.kernels.gemm.epilogues import ElementwiseFunction, add
from tilewright.kernels.gemm.plans import Product, plan_product
from tilewright.kernels.gemm.steps import Step
from tilewright.kernels.gemm.tile_scheduler import Schedule
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import arguments, views
from tilewright.runtime.planning.arguments import RESULT_TYPES, check_choice, check_tensors, listed, surely
from tilewright.runtime.planning.outputs import apart_from, check_output
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.user_functions import check_function, numbered
from tilewright.symbols import calculated


class _Settings(NamedTuple):
    activation: Any = None
    out_dtype: object = None
    precision: Any = "ieee"
    epilogue: Any = None
    schedule: Any = None
    batch_invariant: Any = False


def _fake(a: Any, b: Any, bias: Any, out: Any, epilogue_inputs: Any, **settings: Any) -> Any:
    given = {"a": a, "b": b, "bias": bias, "out": out} | numbered("epilogue_inputs", epilogue_inputs)
    shape, dtype = _checked_result(arguments.without_data(given), _Settings(**settings))
    return arrays.empty(a, shape, dtype) if out is None else out


def product_flops(result: Any, a: Any, **_: Any) -> Any:
    return 2 * result.numel() * a.shape[-1]


@op(
    backward=gradients.matmul_backward,
    save=gradients.matmul_saved,
    decompose=gradients.matmul_in_steps,
    autocast={"a": "low", "b": "low", "bias": "low"},
    mutates="out",
    fake=_fake,
    flops=product_flops,
)
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    out_dtype: object = None,
    out: Any = None,
    precision: str = "ieee",
    epilogue: ElementwiseFunction | None = None,
    epilogue_inputs: Sequence[Any] = (),
    schedule: Callable[..., Any] | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`epilogue(activation(a @ b + bias), *epilogue_inputs)`, with `a @ b` as `torch.matmul` does it.

    `activation` is "relu", "gelu" or "silu". float32 is rounded to tf32 only with `precision="tf32"`.
    With "split" it is multiplied on tensor cores too, as accurately as by default.
    The result goes to `out`, or to a new array of `out_dtype`: by default the operands' type, and int32 for int8.
    `schedule(number, rows, columns)` gives the row and column of the tile that is computed `number`th.
    With `batch_invariant`, a row's bits do not depend on how many rows there are, where it stands, or on the others.
    """
    given = {"a": a, "b": b, "bias": bias, "out": None}
    if type(epilogue_inputs) is not tuple or epilogue_inputs:
        given |= numbered("epilogue_inputs", epilogue_inputs)
    if out is not None:
        given = apart_from(out, "out", given)
        given["out"] = out
    results = run_planned(
        "matmul", plan_matmul, given, activation, out_dtype, precision, epilogue, schedule, batch_invariant
    )
    return results[0] if out is None else out


def plan_matmul(plan: Plan, given: dict[str, Any], *constants: Any) -> None:
    settings = _Settings(*constants)
    shape, dtype = _checked_result(given, settings)
    a, b, bias, out, *inputs = given.values()

    def as_matrices(x: Any) -> Any:
        if not isinstance(x, View):
            return calculated(np.float64, x) if isinstance(x, float) and a.dtype is dtypes.float64 else x
        x = x.broadcast_to(shape)
        x = views.with_axis(x, len(x.shape)) if len(b.shape) == 1 else x
        return views.with_axis(x, len(x.shape) - 1) if len(a.shape) == 1 else x

    epilogues: list[tuple[ElementwiseFunction, tuple[Any, ...]]] = []
    if bias:
        epilogues.append((add, (as_matrices(bias),)))
    if settings.activation:
        epilogues.append((ACTIVATIONS[settings.activation].function, ()))
    if settings.epilogue is not None:
        epilogues.append((settings.epilogue, tuple(map(as_matrices, inputs))))
    product = Product.with_epilogues(
        views.with_axis(a, 0) if len(a.shape) == 1 else a,
        views.with_axis(b, 1) if len(b.shape) == 1 else b,
        as_matrices(out or plan.result(shape, dtype)),
        epilogues,
        schedule=Schedule() if settings.schedule is None else Schedule(settings.schedule),
        step=Step("tf32" if settings.precision == "tf32" and a.dtype is dtypes.float32 else "ieee"),
        batch_invariant=settings.batch_invariant,
    )
    plan_product(plan, product, may_split=settings.precision == "split")


def _checked_result(given: dict[str, Any], settings: _Settings) -> tuple[tuple[int, ...], DType]:
    a, b, bias, out, *inputs = given.values()
    check_tensors(a=a, b=b, **{name: given[name] for name in ("bias", "out") if given[name] is not None})
    if a.dtype is not b.dtype or a.dtype not in RESULT_TYPES:
        hint = "scaled_matmul multiplies fp8." if a.dtype in dtypes.FP8 else ""
        raise InvalidTypeError(
            f"matmul takes two operands of one type ({listed(RESULT_TYPES)}), not {a.dtype} and {b.dtype}.", hint
        )
    _check_settings(settings, a.dtype, len(inputs))
    shape = _result_shape(a.shape, b.shape)
    dtype = arguments.result_type(settings.out_dtype, out, "out", RESULT_TYPES[a.dtype][0])
    if settings.epilogue is None:
        arguments.check_product_type(a.dtype, dtype)
    if bias and bias.dtype not in RESULT_TYPES[a.dtype]:
        raise InvalidTypeError(f"The bias of a {a.dtype} product is {listed(RESULT_TYPES[a.dtype])}, not {bias.dtype}.")
    if out:
        check_output("out", out, shape)
    for name, each in [("bias", bias), *list(given.items())[4:]]:
        if each is None and name != "bias":
            raise InvalidTypeError(f"`{name}` must be a tensor or a number, not None.")
        if isinstance(each, View) and not arguments.broadcasts_to(each.shape, shape):
            raise InvalidValueError(
                f"`{name}` has shape {each.shape}, which does not broadcast to the product's, {shape}."
            )
    return shape, dtype


def _check_settings(settings: _Settings, operand: DType, inputs: int) -> None:
    check_choice("activation", settings.activation, (None, *ACTIVATIONS))
    check_choice("precision", settings.precision, ("ieee", "tf32", "split"))
    check_choice("batch_invariant", settings.batch_invariant, (False, True))
    if not operand.is_float and settings.activation not in (None, "relu"):
        raise InvalidValueError(f"The only activation of an {operand} product is relu, not {settings.activation}.")
    check_precision(settings.precision, operand)
    if settings.epilogue is not None:
        check_function("epilogue", settings.epilogue, 1 + inputs, f"the product and {inputs} epilogue_inputs")
    elif inputs:
        raise InvalidValueError("There are epilogue_inputs, but no epilogue to take them.")
    if settings.schedule is not None:
        check_function("schedule", settings.schedule, 3, "a number, rows and columns")


def check_precision(precision: str, operand: DType) -> None:
    """16-bit floats meet any as they are. Autocast makes such calls."""
    if precision != "ieee" and operand not in arguments.NARROW_RESULTS:
        raise InvalidValueError(f'precision="{precision}" is for float32 operands, and these are {operand}.')


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise InvalidValueError(f"matmul needs at least one axis in each operand; the shapes are {a} and {b}.")
    depth = b[-2] if len(b) > 1 else b[0]
    if surely(a[-1] != depth):
        raise InvalidValueError(f"matmul cannot multiply {a} by {b}: `a` has {a[-1]} columns and `b` has {depth} rows.")
    batch = [m if surely(n == 1) or surely(m > 1) else n for n, m in zip_longest(a[-3::-1], b[-3::-1], fillvalue=1)][
        ::-1
    ]
    if not (arguments.broadcasts_to(a[:-2], batch) and arguments.broadcasts_to(b[:-2], batch)):
        raise InvalidValueError(f"The batch axes of {a} and {b} do not broadcast.")
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
