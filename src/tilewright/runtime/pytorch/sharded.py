"""An op on DTensors: each rank calls it on its own shards, after moving as few bytes as will make that right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.runtime.pytorch.structures import emptied, filled, is_result, leaves

if TYPE_CHECKING:
    from tilewright.runtime.op import Op

Axis = int | str | None  # "sum" for a term of a sum over the ranks, and None for a tensor that each has whole


class _Split(NamedTuple):
    """How a call is divided among the ranks along one axis of the mesh."""

    of_tensors: list[Axis]
    of_results: tuple[Axis, ...] = ()
    sizes: tuple[int, ...] = ()  # of the axes that are cut, that of the results first

    def of_result(self, number: int) -> Axis:
        return self.of_results[number] if number < len(self.of_results) else None


def call_on_shards(op: Op[..., Any], arguments: dict[str, Any], call: Callable[..., Any]) -> Any:
    if op._splits is None or any(emptied(arguments[name])[1] for name in op._mutates):
        cannot = "takes no DTensor" if op._splits is None else "cannot write to an argument if any is a DTensor"
        raise InvalidTypeError(f"{op.__name__} {cannot}.", "Pass its .to_local() or .full_tensor().")
    meshes = {each.device_mesh for each in leaves(arguments) if isinstance(each, DTensor)}
    if len(meshes) > 1:
        raise InvalidValueError(f"The DTensors of one call of {op.__name__} must be on one device mesh.")
    (mesh,) = meshes
    arguments = arguments | (op._before_splitting(**arguments) if op._before_splitting else {})
    template, given = emptied(arguments)
    tensors = [each if isinstance(each, DTensor) else DTensor.from_local(each, mesh) for each in given]
    offered = [_split(arguments, *each) for each in op._splits(**arguments)]
    splits: list[_Split] = []
    for axis in range(mesh.ndim):
        splits.append(_cheapest(offered, splits, tensors, mesh, axis))
    shards = [_shard(each, number, splits) for number, each in enumerate(tensors)]
    structure, results = emptied(call(op, (), filled(template, shards)), is_result)
    return filled(structure, [_whole(each, number, splits, mesh) for number, each in enumerate(results)])


def _split(arguments: dict[str, Any], axes: dict[str, Any], of_results: Any) -> _Split:
    def with_axes(name: str) -> Iterator[tuple[Tensor, Axis]]:
        parts, given = leaves(arguments[name]), axes.get(name)
        for part, axis in zip(parts, given if isinstance(given, tuple) else [given] * len(parts), strict=True):
            if isinstance(part, Tensor):
                yield part, axis % part.ndim if isinstance(axis, int) else axis

    return _Split(
        [axis for name in arguments for _, axis in with_axes(name)],
        of_results if isinstance(of_results, tuple) else (of_results,),
        tuple(tensor.shape[axis] for name in axes for tensor, axis in with_axes(name) if isinstance(axis, int)),
    )


def _placement(axis: Axis) -> Any:
    return Shard(axis) if isinstance(axis, int) else Replicate()


def _ranks(split: _Split, splits: list[_Split], mesh: Any) -> int:
    return prod(mesh.size(axis) for axis, each in enumerate(splits) if each is split)


def _cheapest(offered: list[_Split], so_far: list[_Split], tensors: list[DTensor], mesh: Any, axis: int) -> _Split:
    whole, placements = _Split([None] * len(tensors)), [each.placements[axis] for each in tensors]
    if all(each.is_replicate() or each.is_partial() for each in placements):
        return whole

    def lines_up(split: _Split) -> bool:
        """Axes of different sizes, such as grouped heads, must be cut at the same shares."""
        ranks = _ranks(split, [*so_far, split], mesh)
        return all(size == split.sizes[0] for size in split.sizes) or all(size % ranks == 0 for size in split.sizes)

    def bytes_moved(split: _Split) -> Any:
        return sum(
            tensor.numel() * tensor.itemsize
            for tensor, placement, wanted in zip(tensors, placements, split.of_tensors, strict=True)
            if not placement.is_replicate() and placement != _placement(wanted)
        )

    return min([*filter(lines_up, offered), whole], key=bytes_moved)


def _shard(tensor: DTensor, number: int, splits: list[_Split]) -> Tensor:
    """Of a tensor that all ranks have whole, each finds only its own part's term of the gradient."""
    axes, mesh = [split.of_tensors[number] for split in splits], tensor.device_mesh
    placements = list(map(_placement, axes))
    of_gradient = [
        Partial() if split.sizes and placement.is_replicate() else placement
        for split, placement in zip(splits, placements, strict=True)
    ]
    shard = tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)
    terms = prod(mesh.size(along) for along, axis in enumerate(axes) if axis == "sum")
    return shard if terms == 1 else shard / terms


def _whole(shard: Tensor, number: int, splits: list[_Split], mesh: Any) -> Any:
    axes = [axis % shard.ndim if isinstance(axis := split.of_result(number), int) else axis for split in splits]
    placements = [Partial() if axis == "sum" else _placement(axis) for axis in axes]
    cut = {axis: split for axis, split in zip(axes, splits, strict=True) if isinstance(axis, int)}
    if all(split.sizes[0] % _ranks(split, splits, mesh) == 0 for split in cut.values()):
        whole = DTensor.from_local(shard, mesh, placements)
    else:
        shape = torch.Size(cut[axis].sizes[0] if axis in cut else size for axis, size in enumerate(shard.shape))
        stride = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        whole = DTensor.from_local(shard.contiguous(), mesh, placements, shape=shape, stride=stride)
    return _Sum.apply(whole) if "sum" in axes and whole.requires_grad else whole  # type: ignore[no-untyped-call]


class _Sum(torch.autograd.Function):
    """Each term needs the sum's whole gradient. Some releases of torch would hand it a partial one as it is."""

    @staticmethod
    def forward(context: Any, terms: DTensor) -> DTensor:
        context.placements = [Replicate() if each.is_partial() else each for each in terms.placements]
        return terms.view_as(terms)  # type: ignore[return-value]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return gradients[0].redistribute(placements=context.placements)
