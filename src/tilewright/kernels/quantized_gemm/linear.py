"""Packed weights in a `torch.nn.Module`."""

from typing import Any

import torch

from tilewright.errors import InvalidTypeError
from tilewright.kernels.quantized_gemm.op import quantized_matmul
from tilewright.kernels.quantized_gemm.packed_views import ARRAYS
from tilewright.kernels.quantized_gemm.packed_weights import PLAIN, PackedWeights
from tilewright.kernels.quantized_gemm.packing import pack_weights

_BUFFERS = tuple(f"_packed_{name}" for name in ARRAYS)


class QuantizedLinear(torch.nn.Module):
    """The packed arrays are buffers that are never saved. Its `state_dict` has the plain tensors instead."""

    def __init__(self, packed: PackedWeights, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        if not all(isinstance(each, torch.Tensor | None) for each in (*packed._arrays, bias)):
            raise InvalidTypeError("A module holds torch tensors, and these weights or their bias are other arrays.")
        self.out_features, self.in_features = packed.shape
        self.batch_invariant = False
        if not isinstance(bias, torch.nn.Parameter | None):
            bias = torch.nn.Parameter(bias, bias.requires_grad)
        self.register_parameter("bias", bias)
        self._hold(packed._changed(torch.clone))  # a load writes to them, so no other layer may have them

    def _hold(self, packed: PackedWeights) -> None:
        self._described = packed._described
        for name, array in zip(_BUFFERS, packed._arrays, strict=True):
            self.register_buffer(name, array, persistent=False)

    @property
    def packed(self) -> PackedWeights:
        return PackedWeights(tuple([self._buffers[name] for name in _BUFFERS]), self._described)

    def forward(self, x: torch.Tensor) -> Any:
        return quantized_matmul(x, self.packed, bias=self.bias, batch_invariant=self.batch_invariant)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The packed arrays follow a move, and no cast: `Module.type` casts integers too."""
        before = self.packed
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        pairs = zip(before._arrays, self.packed._arrays, strict=True)
        if any(old is not None and old.dtype != new.dtype for old, new in pairs):
            self._hold(before.to(self.packed.device))
        return self

    def _kind(self) -> dict[str, torch.Tensor]:
        """What the plain tensors' shapes and types do not tell."""
        packed = self.packed
        name = torch.tensor(list(packed.format.encode()), dtype=torch.uint8, device="cpu")
        return {"format": name, "group_size": torch.tensor(packed.group_size, device="cpu")}

    def extra_repr(self) -> str:
        return f"{self.packed!r}, bias={self.bias is not None}"

    def __getstate__(self) -> dict[str, Any]:
        """With the weights as one object, which can be copied and refuses to be pickled."""
        return super().__getstate__() | {"_pickled": self.packed}  # type: ignore[no-any-return, no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        del state["_pickled"]
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """On the CPU, since a whole model's plain tensors would not fit on the GPU beside its packed ones."""
        plain = {name: x.cpu() if x.is_cuda else x for name, x in self.packed.unpack().items() if name in PLAIN}
        destination.update((prefix + name, array) for name, array in (plain | self._kind()).items())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        metadata, _, missing, _, errors = others
        held, kind = self.packed, self._kind()
        keys = {name: prefix + name for name in (*PLAIN, *kind) if prefix + name in state_dict}
        if absent := [prefix + name for name in (*PLAIN[:2], *kind) if name not in keys]:
            missing += absent
        elif others_kind := [keys[name] for name in kind if state_dict[keys[name]].tolist() != kind[name].tolist()]:
            errors.append(f"{others_kind[0]} is not that of the layer, which has {held!r}.")
        elif (shape := tuple(state_dict[keys["codes"]].shape)) != held.shape:
            errors.append(f"size mismatch for {keys['codes']}: it has shape {shape}, and the layer {held.shape}.")
        else:
            is_assigned = held.device.type == "meta" and metadata.get("assign_to_params_buffers")
            device = state_dict[keys["codes"]].device if is_assigned else held.device
            plain = {name: state_dict[key].to(device) for name, key in keys.items() if name in PLAIN}
            self._load(pack_weights(**plain, **held._settings), held)
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(rest, prefix, *others)

    def _load(self, new: PackedWeights, held: PackedWeights) -> None:
        """In place if it can be, as torch loads: a CUDA graph has the old addresses."""
        pairs = list(zip(held._arrays, new._arrays, strict=True))
        is_alike = new._described == held._described and new.device == held.device
        if not (is_alike and all((old is None) == (array is None) for old, array in pairs)):
            return self._hold(new)
        for old, array in pairs:
            if old is not None:
                old.copy_(array)
        return None
