"""An op's node in autograd's graph. Eager calls and the registered operator share it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.runtime.kernel import skips_launch
from tilewright.runtime.op import Op
from tilewright.runtime.places import chosen
from tilewright.runtime.pytorch.batches import one_by_one
from tilewright.runtime.pytorch.structures import (
    CONTAINERS,
    HOLE,
    NEVER_TENSORS,
    ORDINARY,
    emptied,
    emptied_parts,
    filled,
    functions_in,
    is_result,
    leaves,
    mapped,
)
from tilewright.runtime.state.frozen import Frozen

_FLAT = object()  # stands for a result that is a tuple of tensors and None, which autograd takes as it is
_IN_FLAT_RESULTS = frozenset((Tensor, NoneType))
# While a backward pass is traced: the registered operator of its forward pass.
traced_forward: ContextVar[Any] = ContextVar("traced_forward", default=None)


def are_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether they have data that a kernel can take, which those of tracers and other subclasses may not."""
    for tensor in tensors:  # noqa: SIM110 (twice as quick as all())
        if type(tensor) not in ORDINARY or tensor.is_meta:
            return False
    return True


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def recorded_plainly(op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that needs a gradient, if it has only constants and ordinary tensors, also in tuples, and writes to none.

    Anything else gives NotImplemented. What can wait for the backward pass does, such as naming the arguments.
    """
    tensors: list[Tensor] = []
    unusual: list[Any] = []
    template = emptied_parts(args, tensors, unusual)
    named = dict(zip(kwargs, emptied_parts(kwargs.values(), tensors, unusual))) if kwargs else kwargs  # noqa: B905
    if unusual or not op._has_plain_defaults:
        return NotImplemented
    for place, name in op._places_mutated:
        if (args[place] if place < len(args) else kwargs.get(name)) is not None:
            return NotImplemented
    try:
        if op._decompose and (result := op._decompose(*args, **kwargs)) is not NotImplemented:
            return result
    except TypeError:
        op._bound(args, kwargs)  # if the arguments do not fit, this names the op
        raise
    record = _Record(op, template, named)
    results = _apply(op.__name__)(*tensors, (record, op._function, args, kwargs))
    return results if record.result is HOLE or record.result is _FLAT else filled(record.result, results)


def recorded(
    op: Op[..., Any],
    arguments: dict[str, Any],
    template: dict[str, Any],
    tensors: list[Tensor],
    compute: Callable[..., Any],
    traced: object = None,
) -> Any:
    """`compute(**arguments)`, with a backward pass. `template` and `tensors` are `emptied(arguments)`."""
    for name in op._mutates:
        if template[name] is not None and any(leaf is HOLE for leaf in leaves(template[name])):
            raise InvalidValueError(
                f"A tensor requires a gradient, and {op.__name__} records none when it writes to `{name}`.",
                "Use torch.no_grad(), or the form that gives a new tensor.",
            )
    record = _Record(op, (), template, traced)
    if op._backward:
        record.frozen = {id(leaf): Frozen(leaf) for leaf in functions_in(template)}
    results = _apply(op.__name__)(*tensors, (record, compute, (), arguments))
    return results if record.result is HOLE or record.result is _FLAT else filled(record.result, results)


class _Record:
    """What a backward pass needs besides tensors, which autograd keeps. Each structure has holes in their place."""

    __slots__ = ("args", "choice", "frozen", "kwargs", "op", "result", "saved", "traced")

    def __init__(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], traced: object = None) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.traced, self.choice = traced, chosen.get()  # the backward pass runs later, and on another thread
        self.result: Any = HOLE
        self.saved: Any = NotImplemented  # then it is all the arguments
        self.frozen: dict[int, Frozen] | None = None

    def arguments(self) -> dict[str, Any]:
        """By name, in the order of their tensors. Defaults that were left out have none."""
        given = dict(zip(self.op._positional, self.args, strict=False), **self.kwargs)
        return given | self.op._defaults | given

    def as_result(self, parts: Iterable[Any]) -> Any:
        return tuple(parts) if self.result is _FLAT else filled(self.result, parts)

    def as_in_forward(self, saved: Any) -> Any:
        """With each function in it reading what it read then."""
        if not self.frozen:
            return saved
        thawed = {key: frozen.thawed() for key, frozen in self.frozen.items()}
        return mapped(lambda leaf: thawed.get(id(leaf), leaf), saved)


@functools.cache
def _apply(name: str) -> Any:
    """A class for each name, which is what `grad_fn` and profiles show."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    node: Any = type(name, (torch.autograd.Function,), methods)
    return super(torch.autograd.Function, node).apply  # Function.apply only adds torch.func's checks


def _forward(context: Any, *inputs: Any) -> Any:
    """The inputs are the tensors, and then the call."""
    tensors, (record, compute, args, kwargs) = inputs[:-1], inputs[-1]
    op, result = record.op, compute(*args, **kwargs)
    context.record, context.materialize_grads = record, False
    returned = result
    if type(result) is Tensor:
        results: Sequence[Any] = (result,)
    elif type(result) is tuple and _IN_FLAT_RESULTS.issuperset(map(type, result)):
        record.result, results = _FLAT, result
    else:
        record.result, results = emptied(result, is_result)
        returned = result if record.result is HOLE else tuple(results)
    if op._save and (saved := op._save(result, *args, **kwargs)) is not NotImplemented:
        kept: list[Tensor] = []
        record.saved = emptied_parts(saved, kept, []) if type(saved) is tuple else emptied_parts((saved,), kept, [])[0]
        # Anything else would be a constant to a second derivative, which would then be silently wrong.
        known = *tensors, *results
        for tensor in kept:  # in a third of the time that sets of ids take
            for other in known:
                if tensor is other:
                    break
            else:
                raise InvalidValueError(
                    f"The `save` of {op.__name__} gave a tensor that is neither an argument nor a result.",
                    "Compute it in `backward`, or make it a result.",
                )
        context.to_save = tuple(kept)
    elif op._backward:
        context.to_save = (*tensors, *results) if op._saves_all else tensors
    return returned


def _backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    record: _Record = context.record
    op, needed = record.op, context.needs_input_grad
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return (None,) * len(needed)
    if any(map(is_legacy_batchedtensor, present)):
        return one_by_one(functools.partial(_backward, context), gradients)
    if not op._backward:
        raise UnsupportedError(
            f"{op.__name__} has no backward pass.",
            "Give @tw.op a `backward`. One that launches kernels itself cannot be differentiated again.",
        )
    arguments, tensors = record.arguments(), context.saved_tensors
    holders = {name: template for name, template in arguments.items() if type(template) not in NEVER_TENSORS}
    needs = iter(needed)
    wanted = dict.fromkeys(arguments, False) | {name: _wanted(template, needs) for name, template in holders.items()}
    if record.saved is NotImplemented:
        saved = SimpleNamespace(**arguments)
        vars(saved).update(zip(holders, filled(tuple(holders.values()), tensors), strict=True))
        if op._saves_all:
            saved.result = record.as_result(tensors[len(needed) - 1 :])
    else:
        saved = filled(record.saved, tensors)
    given = record.as_in_forward(saved), SimpleNamespace(**wanted), record.as_result(map(_in_memory, gradients))
    by_name = copy_context().run(_run_backward, record, op._backward, given)
    if not isinstance(by_name, dict) or not by_name.keys() <= wanted.keys():
        raise InvalidTypeError(f"The backward of {op.__name__} must give a dict of gradients by parameter name.")
    ordered: list[Tensor | None] = []
    for name, template in holders.items():
        if name in by_name:
            _collect(template, by_name[name], ordered, name)
        elif count := _count_holes(template):
            if any(needed[len(ordered) : len(ordered) + count]):
                raise InvalidValueError(
                    f"`{name}` requires a gradient, and the backward of {op.__name__} gave none.",
                    "None stands for zeros.",
                )
            ordered += [None] * count
    return tuple([each if is_needed else None for each, is_needed in zip([*ordered, None], needed, strict=True)])


def _wanted(template: Any, needs: Iterator[bool]) -> Any:
    if template is HOLE:
        return next(needs)
    if type(template) is tuple:
        return tuple([type(part) not in NEVER_TENSORS and _wanted(part, needs) for part in template])
    return mapped(lambda leaf: leaf is HOLE and next(needs), template)


def _count_holes(template: Any) -> int:
    if type(template) is tuple:
        return sum([_count_holes(part) for part in template if type(part) not in NEVER_TENSORS])
    return 1 if template is HOLE else sum(leaf is HOLE for leaf in leaves(template))


def _in_memory(gradient: Tensor | None) -> Tensor | None:
    """Autograd may pass one that is only marked as negated, or as zero."""
    if gradient is None:
        return None
    return gradient.clone() if gradient.is_neg() or gradient._is_zerotensor() else gradient


def _collect(template: Any, gradient: Any, ordered: list[Tensor | None], name: str) -> None:
    if template is HOLE:
        ordered.append(gradient)
    elif isinstance(template, CONTAINERS):
        holes = [leaf is HOLE for leaf in leaves(template)]
        parts = [None] * len(holes) if gradient is None else leaves(gradient)
        if len(parts) != len(holes):
            raise InvalidValueError(f"`{name}` has {len(holes)} parts, and its gradient has {len(parts)}.")
        ordered += [part for part, is_tensor in zip(parts, holes, strict=True) if is_tensor]


class _UnseenLaunch(BaseException):
    """Not an Exception, so that the author's own `except` lets it pass."""


def _stop_if_unseen(arguments: list[Any]) -> bool:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if needs_gradient(tensors) or not are_ordinary(tensors):
        raise _UnseenLaunch
    return False


def _run_backward(record: _Record, backward: Callable[..., Any], given: tuple[Any, ...]) -> Any:
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():
            return _run_backward(record, backward, given)
    chosen.set(record.choice)
    traced_forward.set(record.traced)
    if not (record.traced or torch.is_grad_enabled()):
        return backward(*given)
    # Neither a trace nor a second derivative would see a bare launch. A backward that has one becomes an op itself.
    skips_launch.set(_stop_if_unseen)
    try:
        return backward(*given)
    except _UnseenLaunch:
        skips_launch.set(None)
        return _as_op(record.op)(*given)


@functools.cache
def _as_op(op: Op[..., Any]) -> Op[..., Any]:
    def backward(saved: Any, wanted: Any, gradient: Any) -> Any:
        assert op._backward
        return op._backward(saved, wanted, gradient)

    backward.__name__ = f"{op.__name__}_backward"
    return Op(backward)
