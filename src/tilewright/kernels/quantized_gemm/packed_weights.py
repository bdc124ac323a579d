"""The object that `pack_weights` gives, and the ways back from it to plain tensors."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import as_dtype
from tilewright.errors import InvalidTypeError
from tilewright.kernels.common.repacking import padded_scratch
from tilewright.kernels.quantized_gemm.activations import permute_columns
from tilewright.kernels.quantized_gemm.pack_kernels import list_groups, unpack_codes, unpack_groups
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS, Description, PackedViews
from tilewright.kernels.quantized_gemm.plans import plan_dequantized
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning.plans import Plan
from tilewright.runtime.planning.running import run_planned
from tilewright.runtime.planning.specs import TensorSpec, fakes


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """What `pack_weights` gives. Its order in memory is private and may change, so save `unpack()` instead."""

    _arrays: tuple[Any, ...]
    _described: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """`(n, k)`."""
        description = Description(*self._described)
        return description.rows, description.columns

    @property
    def format(self) -> str:
        """As it was given."""
        return Description(*self._described).format

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return Description(*self._described).group

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(array.nbytes for array in self._arrays if array is not None)

    @property
    def device(self) -> Any:
        """That of its arrays."""
        return self._arrays[0].device

    def to(self, device: Any) -> "PackedWeights":
        """The same weights on another device. One order serves every GPU."""
        if arrays.is_torch(self._arrays[0]):
            return self._changed(lambda array: array.to(device=device))
        return self._changed(lambda array: array.to_device(device))

    def _changed(self, change: Any) -> "PackedWeights":
        return PackedWeights(tuple(None if x is None else change(x) for x in self._arrays), self._described)

    def unpack(self) -> dict[str, Any]:
        """Plain arguments for `pack_weights` that give these same weights. Integer codes come back unsigned."""
        plain = dict(zip(PLAIN, _unpack_weights(self._arrays, self._described), strict=True))
        return {name: array for name, array in plain.items() if array is not None} | self._settings

    @property
    def _settings(self) -> dict[str, Any]:
        return {"format": self.format, "group_size": self.group_size}

    def dequantize(self, dtype: object) -> Any:
        """The weights as `[n, k]` float16 or bfloat16, such as for merging an adapter."""
        if (element := as_dtype(dtype)) not in (dtypes.float16, dtypes.bfloat16):
            raise InvalidTypeError(f"Weights are dequantized to float16 or bfloat16, not {element}.")
        return _dequantize_weights(self._arrays, self._described, element.name)

    def as_linear(self, bias: Any = None) -> Any:
        """A `torch.nn.Module` for `quantized_matmul`. It moves with its model, and its `state_dict` is plain."""
        from tilewright.kernels.quantized_gemm.linear import QuantizedLinear  # which imports torch

        return QuantizedLinear(self, bias)

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidTypeError(
            "Packed weights cannot be pickled, since a later release may pack them in another order.",
            "Save what their unpack() gives, or their model's state_dict().",
        )

    def __copy__(self) -> "PackedWeights":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeights":
        return self._changed(lambda array: deepcopy(array, memo))

    def __repr__(self) -> str:
        return f"<packed {self.format} weights {self.shape}, in groups of {self.group_size}>"


PLAIN = "codes", "scales", "zeros", "tensor_scale", "group_index"


def plain_specs(held: tuple[Any, ...], described: tuple[Any, ...]) -> list[TensorSpec | None]:
    """Of the arrays in `PLAIN`."""
    form, scale_type, zero_type, n, k, _ = description = Description(*described)
    return [
        TensorSpec((n, k), dtypes.float8_e4m3fn if form == "e4m3" else dtypes.uint8),
        TensorSpec((n, description.groups), as_dtype(scale_type)),
        TensorSpec((n, description.groups), as_dtype(zero_type)) if zero_type else None,
        TensorSpec((n,), dtypes.float32) if form == "nvfp4" else None,
        None if held[-1] is None else TensorSpec((k,), dtypes.int32),
    ]


def _fake_unpacked(held: tuple[Any, ...], described: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(spec and fakes(held[0], [spec])[0] for spec in plain_specs(held, described))


@op(fake=_fake_unpacked, name="unpack_weights")
def _unpack_weights(held: tuple[Any, ...], described: tuple[Any, ...]) -> tuple[Any, ...]:
    results = iter(run_planned("unpack", _plan_unpacking, dict(zip(ARRAYS, held, strict=True)), described))
    return tuple(spec and next(results) for spec in plain_specs(held, described))


def _plan_unpacking(plan: Plan, given: dict[str, Any], described: tuple[Any, ...]) -> None:
    packed, specs = PackedViews.of(given, described), plain_specs(tuple(given.values()), described)
    description, encoding = packed.description, packed.description.encoding
    codes, scales, zeros, tensor_scale, group_index = (spec and plan.result(*spec) for spec in specs)
    assert scales
    if description.rows:
        arguments = packed.stored, packed.factors, scales, zeros, tensor_scale, description.repeats
        plan.launch(unpack_groups, *arguments, encoding=encoding)
    if description.rows and description.columns:
        signs = tensor_scale and replace(scales, dtype=dtypes.uint8)
        plan.launch(unpack_codes, packed.words, signs, packed.order, codes, encoding=encoding)
        if group_index:
            plan.launch(list_groups, packed.order, group_index, description.group)


def _fake_dequantized(held: tuple[Any, ...], described: tuple[Any, ...], dtype: str) -> Any:
    return arrays.empty(held[0], PackedWeights(held, described).shape, as_dtype(dtype))


@op(fake=_fake_dequantized, name="dequantize_weights")
def _dequantize_weights(held: tuple[Any, ...], described: tuple[Any, ...], dtype: str) -> Any:
    return run_planned("dequantize", _plan_dequantizing, dict(zip(ARRAYS, held, strict=True)), described, dtype)[0]


def _plan_dequantizing(plan: Plan, given: dict[str, Any], described: tuple[Any, ...], dtype: str) -> None:
    packed = PackedViews.of(given, described)
    out = plan.result((packed.description.rows, packed.description.columns), as_dtype(dtype))
    if 0 in out.shape:
        return
    plan_dequantized(plan, packed, in_order := padded_scratch(plan, out.shape, out.dtype) if packed.order else out)
    if packed.order:
        plan.launch(permute_columns, in_order, packed.order, out, undoes=True)
