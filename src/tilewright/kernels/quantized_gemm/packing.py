"""`pack_weights`: checks the tensors, and has kernels put them in the packed order."""

import sys
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.quantized_gemm.formats import FORMATS, Format
from tilewright.kernels.quantized_gemm.pack_kernels import (
    LARGEST_FLOAT_ZERO,
    Finding,
    pack_codes,
    pack_groups,
    reset_bad_order,
    sort_columns,
)
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS, Description, PackedViews
from tilewright.kernels.quantized_gemm.packed_weights import PackedWeights
from tilewright.kernels.quantized_gemm.storage import STORAGES, Storage
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning import views
from tilewright.runtime.planning.arguments import NARROW_RESULTS, as_float, check_choice, listed, refuse_gradients
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes

_SHORTEST_GROUP = 16
_FINDINGS = TensorSpec((len(Finding),), dtypes.int32)
_CODE_TYPES = {
    "int4": (dtypes.uint8, dtypes.int8),
    "int8": (dtypes.int8, dtypes.uint8),
    "e4m3": (dtypes.float8_e4m3fn, dtypes.uint8),
    "mxfp4": (dtypes.uint8, dtypes.float4_e2m1fn_x2),
    "nvfp4": (dtypes.uint8, dtypes.float4_e2m1fn_x2),
}


class Source(NamedTuple):
    """How the tensors were saved, and what to call them in an error."""

    storage: str = "plain"
    codes: str = "codes"
    scales: str = "scales"
    zeros: str = "zeros"
    group_index: str = "group_index"
    tensor_scale: str = "tensor_scale"
    divides: bool = False  # by the tensor's scale


def pack_weights(
    codes: Any, scales: Any, zeros: Any = None, *, format: str = "int4",
    group_size: int | tuple[int, int] | None = None, group_index: Any = None, tensor_scale: Any = None,
    check: bool = True,
) -> PackedWeights:  # fmt: skip
    """Weights for `quantized_matmul`, each of which is `(code - zero) * scale`.

    `codes` is `[n, k]`, one to a byte, and `scales` and `zeros` are `[n, k / group]`. `format` is "int4", "int8",
    "e4m3", "mxfp4" or "nvfp4". The zero defaults to 8 in int4; in int8, to 0, or to 128 for unsigned codes.
    `group_size` is needed only if the last group is short, or as `(rows, columns)` if rows share their scales.
    `group_index` has each column's group, as with act-order. NVFP4's weights are multiplied by `tensor_scale`.
    `check` waits for the GPU, to report values that are out of range. Without it, their rows give NaN.
    """
    check_choice("format", format, FORMATS)
    n, k = matrix_shape("codes", codes)
    if (dtype := as_dtype(codes.dtype)) not in _CODE_TYPES[format]:
        hint = "pack_gptq, pack_awq and pack_compressed_tensors take words of several." * (dtype is dtypes.int32)
        raise InvalidTypeError(f"The codes of {format} are {listed(_CODE_TYPES[format])}, not {dtype}.", hint)
    source, shape = Source("packed" if dtype.is_packed else "plain"), (n, k * dtype.numbers)
    return pack(source, format, shape, codes, scales, zeros, group_size, group_index, tensor_scale, check)


def shape_of(name: str, array: Any) -> tuple[int, ...]:
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise arrays.no_array(name, array)
    return tuple(array.shape)


def matrix_shape(name: str, array: Any) -> tuple[int, ...]:
    if len(shape := shape_of(name, array)) != 2:
        raise InvalidValueError(f"`{name}` must be a matrix, and has shape {shape}.")
    return shape


def pack(
    source: Source, format: str, shape: tuple[int, ...], codes: Any, scales: Any, zeros: Any,
    group_size: Any, group_index: Any, tensor_scale: Any, check: bool,
) -> PackedWeights:  # fmt: skip
    """`shape` is that of the weights."""
    check_choice("check", check, (False, True))
    form, (n, k) = FORMATS[format], shape
    scale_type = _scale_type(source, form, scales)
    rows_per_scale, group = _block_of(source, form, shape, scales, group_size)
    _check_stored(source.codes, codes, STORAGES[source.storage][0], form, shape)
    zero_type = None if zeros is None else _zero_type(source, form, scales, zeros)
    if group_index is not None:
        _check_group_index(source.group_index, group_index, k)
    if tensor_scale is not None:
        tensor_scale = _checked_tensor_scale(source.tensor_scale, form, tensor_scale, n)
    description = Description(format, scale_type.name, zero_type.name if zero_type else None, n, k, group)
    settings = tuple(description), source.storage, rows_per_scale, source.divides
    *held, findings = _pack_weights(codes, scales, zeros, group_index, tensor_scale, *settings)
    packed = PackedWeights(tuple(held), tuple(description))
    return _as_found(source, packed, findings.tolist()) if check and _can_be_read(findings) else packed


def _scales_shape(source: Source, scales: Any) -> tuple[int, ...]:
    if prod(shape_of(source.scales, scales)) == 1:
        return 1, 1
    return matrix_shape(source.scales, scales)[:: -1 if STORAGES[source.storage][0].is_transposed else 1]


def _scale_type(source: Source, form: Format, scales: Any) -> DType:
    shape_of(source.scales, scales)
    allowed = (form.scale_type, dtypes.uint8) if form.scale_type else NARROW_RESULTS
    if (dtype := as_dtype(scales.dtype)) not in allowed:
        raise InvalidTypeError(f"In {form.name}, `{source.scales}` is {listed(allowed)}, not {dtype}.")
    return form.scale_type or dtype


def _block_of(source: Source, form: Format, shape: tuple[int, ...], scales: Any, size: Any) -> tuple[int, int]:
    """The rows and the columns that share a scale."""
    (n, k), (down, across) = shape, _scales_shape(source, scales)
    if size is None:
        if not form.group and (k % across if across else k):
            raise InvalidValueError(
                f"`{source.scales}` has shape {tuple(scales.shape)}, and {k} columns do not divide into {across} "
                "groups.",
                "If the last group is short, give group_size.",
            )
        size = max(n, 1) if (down, across, form.group) == (1, 1, None) else 1, form.group or max(k // max(across, 1), 1)
    sides = size if isinstance(size, tuple) else (1, size)
    if len(sides) != 2 or not all(isinstance(x, Integral) and not isinstance(x, bool) and int(x) > 0 for x in sides):
        raise InvalidValueError(f"group_size is a whole number above 0, or (rows, columns), not {size!r}.")
    rows, group = int(sides[0]), int(sides[1])
    if form.group and (rows, group) != (1, form.group):
        raise InvalidValueError(f"A group of {form.name} is {form.group} columns of one row, not {rows} x {group}.")
    wanted = (n + rows - 1) // rows, (k + group - 1) // group
    if (down, across) != wanted and (k or down != wanted[0]):
        raise InvalidValueError(
            f"`{source.scales}` has scales for {down} rows and {across} groups. {form.name} weights of shape {shape}, "
            f"in groups of {rows} x {group}, need {wanted[0]} and {wanted[1]}."
        )
    if group < k and group % _SHORTEST_GROUP:
        raise InvalidValueError(f"A group is a multiple of {_SHORTEST_GROUP} columns, or a whole row; not {group}.")
    return rows, group


def _check_stored(name: str, array: Any, storage: Storage, form: Format, shape: tuple[int, ...]) -> None:
    wanted = storage.shape(shape, as_dtype(array.dtype), form.bits)
    if (found := tuple(array.shape)) != wanted and not prod(found) == prod(wanted) == 1:
        raise InvalidValueError(f"`{name}` has shape {found}. For {shape} numbers in {form.name}, it has {wanted}.")


def _zero_storage(storage: str, dtype: DType) -> Storage:
    """Checkpoints may leave zero points unpacked beside packed codes."""
    return STORAGES[storage][1] if dtype is dtypes.int32 else Storage()


def _zero_type(source: Source, form: Format, scales: Any, zeros: Any) -> DType:
    shape_of(source.zeros, zeros)
    if form.exponent_bits:
        raise InvalidValueError(f"{form.name} has no zero points, and `{source.zeros}` was given.")
    if not ((dtype := as_dtype(zeros.dtype)).is_integer or dtype in NARROW_RESULTS):
        raise InvalidTypeError(f"`{source.zeros}` has integers, or is {listed(NARROW_RESULTS)}; not {dtype}.")
    _check_stored(source.zeros, zeros, _zero_storage(source.storage, dtype), form, _scales_shape(source, scales))
    return dtype if dtype.is_float and form.bits == 4 else dtypes.uint8


def _check_group_index(name: str, group_index: Any, k: int) -> None:
    if (shape := shape_of(name, group_index)) != (k,):
        raise InvalidValueError(f"`{name}` has a group for each of the {k} columns, not shape {shape}.")
    if (dtype := as_dtype(group_index.dtype)) not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`{name}` is int32 or int64, not {dtype}.")


def _checked_tensor_scale(name: str, form: Format, scale: Any, n: int) -> Any:
    if form.name != "nvfp4":
        raise InvalidValueError(f"Only nvfp4 has a `{name}`, and these weights are {form.name}.")
    if not hasattr(scale, "__dlpack__"):
        return as_float(f"`{name}`", scale)
    if (dtype := as_dtype(scale.dtype)) is not dtypes.float32:
        raise InvalidTypeError(f"`{name}` must be float32, not {dtype}.")
    if (shape := tuple(scale.shape)) != (n,) and prod(shape) != 1:
        raise InvalidValueError(f"`{name}` has one element, or one for each of the {n} rows; not shape {shape}.")
    return scale


def _can_be_read(findings: Any) -> bool:
    if not arrays.is_torch(findings):
        return hasattr(findings, "tolist")  # as those of NumPy, CuPy and JAX have
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or type(findings) is not torch.Tensor or findings.is_meta:
        return False
    return not (findings.is_cuda and torch.cuda.is_current_stream_capturing())


def _as_found(source: Source, packed: PackedWeights, findings: list[int]) -> PackedWeights:
    """Refuses bad values, and leaves out what a checkpoint has saved needlessly, since it would cost time."""
    held, description = dict(zip(ARRAYS, packed._arrays, strict=True)), Description(*packed._described)
    if row := findings[Finding.BAD_CODE]:
        hint = "Add 8 to signed ones." * (description.format == "int4")
        raise InvalidValueError(f"Four-bit codes go from 0 to 15, and row {row - 1} of `codes` has another.", hint)
    if row := findings[Finding.BAD_ZERO]:
        raise InvalidValueError(
            f"`{source.zeros}` has a value for row {row - 1} that is out of range.",
            "Zero points are whole numbers from 0 to 255, or beside signed int8 codes from -128 to 127. In int4 they "
            f"may be any floats from {-LARGEST_FLOAT_ZERO} to {LARGEST_FLOAT_ZERO}.",
        )
    if group := findings[Finding.BAD_GROUP]:
        raise InvalidValueError(
            f"`{source.group_index}` must give {description.group} columns to each of {description.groups} groups, "
            f"or the rest to the last, and does not to group {group - 1}.",
            "If its groups have another size, give group_size. Weights in act-order cannot be cut along k.",
        )
    if not findings[Finding.REORDERED_GROUP]:
        held["order"] = None
    if not findings[Finding.UNUSUAL_ZERO]:
        held["zeros"], description = None, description._replace(zero_type=None)
    return PackedWeights(tuple(held.values()), tuple(description))


def _specs(group_index: Any, described: tuple[Any, ...]) -> list[TensorSpec | None]:
    return [*Description(*described).specs(has_order=group_index is not None), _FINDINGS]


def _fake(codes: Any, group_index: Any, described: tuple[Any, ...], **_: Any) -> tuple[Any, ...]:
    return tuple(spec and fakes(codes, [spec])[0] for spec in _specs(group_index, described))


@op(decompose=lambda **given: refuse_gradients("pack_weights", given), fake=_fake, name="pack_weights")
def _pack_weights(
    codes: Any, scales: Any, zeros: Any, group_index: Any, tensor_scale: Any,
    described: tuple[Any, ...], storage: str, rows_per_scale: int, divides: bool,
) -> tuple[Any, ...]:  # fmt: skip
    given = {"codes": codes, "scales": scales, "zeros": zeros, "group_index": group_index, "tensor_scale": tensor_scale}
    results = iter(run_planned("pack_weights", plan_packing, given, described, storage, rows_per_scale, divides))
    return tuple(spec and next(results) for spec in _specs(group_index, described))


def _as_matrix(x: View) -> View:
    return x if len(x.shape) == 2 else replace(x, shape=(1, 1), strides=(0, 0))


def plan_packing(
    plan: Plan, given: dict[str, Any], described: tuple[Any, ...], storage: str, rows_per_scale: int, divides: bool
) -> None:
    codes, scales, zeros, group_index, tensor_scale = given.values()
    *held, findings = (spec and plan.result(*spec) for spec in _specs(group_index, described))
    packed = PackedViews.of(dict(zip(ARRAYS, held, strict=True)), described)
    description, of_codes = packed.description, STORAGES[storage][0]
    assert findings
    fill(plan, views.with_axis(findings, 0))
    if description.rows == 0:
        return
    if packed.order and description.columns:
        plan.launch(sort_columns, group_index, packed.order, findings, description.group)
        plan.launch(reset_bad_order, packed.order, findings)
    scales = replace(_as_matrix(scales), dtype=as_dtype(description.scale_type))
    scales = views.transposed(scales) if of_codes.is_transposed else scales
    if isinstance(tensor_scale, View) and tensor_scale.shape != (description.rows,):
        tensor_scale = replace(tensor_scale, shape=(description.rows,), strides=(0,))
    is_signed = description.format == "int8" and codes.dtype is dtypes.int8
    plan.launch(
        pack_groups,
        *(scales, zeros and _as_matrix(zeros), 1.0 if tensor_scale is None else tensor_scale),
        *(packed.stored, packed.factors, findings, description.repeats, rows_per_scale),
        encoding=description.encoding,
        storage=_zero_storage(storage, zeros.dtype) if zeros else Storage(),
        is_signed=is_signed or bool(storage == "packed" and zeros and zeros.dtype is dtypes.int8),
        divides=divides,
    )
    if description.columns:
        signs = replace(scales, dtype=dtypes.uint8) if description.format == "nvfp4" else None
        plan.launch(
            pack_codes,
            *(codes, signs, packed.order, packed.words, packed.factors, findings),
            encoding=description.encoding,
            storage=of_codes,
            is_signed=is_signed,
        )
