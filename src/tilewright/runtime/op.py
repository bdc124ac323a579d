"""`@tw.op`. It works without torch, and hands over to `pytorch/` only if the caller has imported that."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from types import NoneType
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.runtime.reloading import LikeAFunction

P = ParamSpec("P")
R = TypeVar("R")
Precision = Literal["low", "float32"]
Splits = Iterable[tuple[dict[str, Any], Any]]

by_serial: weakref.WeakValueDictionary[str, Op[..., Any]] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Options(TypedDict, total=False):
    backward: Callable[[Any, Any, Any], Mapping[str, Any]]
    save: Callable[..., Any] | Literal["all"]
    decompose: Callable[..., Any]
    autocast: Precision | Mapping[str, Precision]
    mutates: str | tuple[str, ...]
    fake: Callable[..., Any]
    flops: Callable[..., Any]
    name: str


def _call_eagerly(op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Puts the real one in its own place, since that imports torch."""
    global _call_eagerly
    from tilewright.runtime.pytorch.eager import call as _call_eagerly

    return _call_eagerly(op, args, kwargs)


def _is_plain(default: object) -> bool:
    """Whether it surely holds no tensor, and no function whose state may change."""
    if type(default) is tuple:
        return all(map(_is_plain, default))
    return isinstance(default, NoneType | int | float | str | type)


def _are_alike(parameters: Collection[inspect.Parameter], callee: Callable[..., Any], leading: int) -> bool:
    theirs = list(inspect.signature(callee, follow_wrapped=False).parameters.values())[leading:]
    return len(theirs) == len(parameters) and all(
        one.name == other.name and one.kind is other.kind and one.default is other.default
        for one, other in zip(parameters, theirs, strict=True)
    )


def _by_name(signature: inspect.Signature, title: str, callee: Callable[..., Any], *leading: str) -> Any:
    """A function with these parameters, which passes them all on by name. Python binds them far sooner than we could.

    The `leading` ones come before them, and are passed on by position. A callee that has just these serves as it is.
    """
    parameters = signature.parameters.values()
    if inspect.isfunction(callee) and _are_alike(parameters, callee, len(leading)):
        return callee
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    listed = "".join(f"{name}, " for name in leading) + str(inspect.Signature(bare))[1:-1]
    passed = ", ".join([*leading, *(f"{name}={name}" for name in signature.parameters)])
    function = eval(f"lambda {listed}: __callee({passed})", {"__callee": callee})
    optional = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    function.__qualname__ = title
    return function


class Op(LikeAFunction, Generic[P, R]):
    """A function that launches kernels, and that torch treats as one of its own operators."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(
        self,
        function: Callable[P, R],
        *,
        backward: Callable[[Any, Any, Any], Mapping[str, Any]] | None = None,
        save: Callable[..., Any] | Literal["all"] | None = None,
        decompose: Callable[..., Any] | None = None,
        autocast: Precision | Mapping[str, Precision] | None = None,
        mutates: str | tuple[str, ...] = (),
        fake: Callable[..., Any] | None = None,
        flops: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise InvalidTypeError(
                f"@tw.op takes a plain function, not {function!r}.", "It allocates the results, and calls kernels."
            )
        self._saves_all, save = (True, None) if save == "all" else (False, save)
        for option, given in (("backward", backward), ("save", save), ("decompose", decompose), ("flops", flops)):
            if given is not None and not callable(given):
                raise InvalidTypeError(f"The `{option}` of an op is a function, not {given!r}.")
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise InvalidValueError(f"An op's name is one that a function could have, not {name!r}.")
        functools.update_wrapper(self, function)
        self.__name__ = name or self.__name__
        self._function: Callable[P, R] = function
        self._backward, self._fake, self._flops = backward, fake, flops
        self._splits: Callable[..., Splits] | None = None
        self._before_splitting: Callable[..., dict[str, Any]] | None = None
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        for parameter in parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UnsupportedError(
                    f"An op cannot have the parameter `{parameter}`.", "It takes no *, ** or positional-only ones."
                )
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}
        self._positional = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._has_plain_defaults = all(_is_plain(each.default) for each in parameters.values())
        # These three take the arguments as the function does.
        self._named = _by_name(self._signature, self.__qualname__, dict)
        self._save = save and _by_name(self._signature, self.__qualname__, save, "__result")
        self._decompose = decompose and _by_name(self._signature, self.__qualname__, decompose)
        self._mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        self._autocast = dict.fromkeys(parameters, autocast) if isinstance(autocast, str) else dict(autocast or {})
        if unknown := sorted({*self._mutates, *self._autocast} - parameters.keys()):
            raise InvalidValueError(f"{self.__name__}{self._signature} has no parameter `{unknown[0]}`.")
        if self._saves_all and "result" in parameters:
            raise InvalidValueError('With save="all", `saved.result` is the result, so no parameter has that name.')
        places = {name: place for place, name in enumerate(parameters)}
        self._places_mutated = [(places[name], name) for name in self._mutates]
        self._places_cast = [(places[name], name, precision) for name, precision in self._autocast.items()]
        if not set(self._autocast.values()) <= {"low", "float32"}:
            raise InvalidValueError(f'autocast is "low" or "float32", or a dict of them by name; got {autocast!r}.')
        # torch.compile guards on this, so a redefined op is compiled again. It would make an int symbolic.
        self._serial = str(next(_serials))
        by_serial[self._serial] = self

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        if torch is None:
            return self._function(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            from tilewright.runtime.pytorch.dynamo import call_in_graph

            return cast(R, call_in_graph(self._serial, args, kwargs))
        return _call_eagerly(self, args, kwargs)  # type: ignore[no-any-return]

    def as_torch_op(self, /, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, tuple[Any, ...]]:
        """The `torch.ops` operator for this call, and its arguments: what `torch.library.opcheck` takes."""
        from tilewright.runtime.pytorch.library import registered

        entry, operands = registered(self, self._bound(args, kwargs))
        return entry.operator, operands

    def register_splits(
        self, splits: Callable[..., Splits], *, before: Callable[..., dict[str, Any]] | None = None
    ) -> None:
        """Lets the op take DTensors. `splits(**arguments)` gives the ways in which ranks can divide a call.

        Each way is a pair: the axis along which each argument is cut, by name, and that of the result, or a tuple for
        several. An argument that is left out stays whole, and "sum" is for a result to which each rank adds a term.
        `before(**arguments)` gives other values for some arguments, where those depend on the whole tensors.
        """
        self._splits, self._before_splitting = splits, before

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every argument by name."""
        try:
            return self._named(*args, **kwargs)  # type: ignore[no-any-return]
        except TypeError as error:
            raise InvalidTypeError(f"{error}.") from None

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<tw.op {self.__qualname__}>"


@overload
def op(function: Callable[P, R], /, **options: Unpack[Options]) -> Op[P, R]: ...
@overload
def op(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> Any:
    """Makes a function that allocates its results and calls kernels work with autograd, autocast and torch.compile.

    `backward(saved, wanted, gradient)` gives a dict of gradients by parameter name. `saved` is what
    `save(result, **arguments)` gave, or else all the arguments. `autocast` is "low" or "float32", or a dict of
    those by name. `mutates` names the arguments that are written to. `fake(**arguments)` stands in for the function
    on tensors that have no data; without it the function itself runs, with its launches skipped.
    Where a gradient is needed, `decompose(**arguments)` may give the result by other ops, or else NotImplemented.
    `save="all"` keeps the arguments, and the result as `saved.result`.
    `flops(result, **arguments)` is what torch's FLOP counter counts. Profiles show `name`, by default the function's.
    """
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise InvalidTypeError(f"tw.op has no option `{unknown[0]}`.", f"It has {', '.join(Options.__annotations__)}.")
    return functools.partial(op, **options) if function is None else Op(function, **options)
