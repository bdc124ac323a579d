"""Checks on a function that a user gives an op, such as an epilogue, and on that function's inputs."""

import inspect
from typing import Any

from tilewright.errors import InvalidTypeError


def numbered(name: str, inputs: object) -> dict[str, Any]:
    """Each by the name that an error gives it."""
    if not isinstance(inputs, (tuple, list)):
        raise InvalidTypeError(f"{name} is a tuple or list, not {inputs.__class__.__name__}.")
    return {f"{name}[{number}]": each for number, each in enumerate(inputs)}


def check_function(name: str, function: Any, count: int, takes: str) -> None:
    if not callable(function):
        raise InvalidTypeError(f"{name} must be a function, not {function.__class__.__name__}.")
    try:
        hash(function)
    except TypeError as error:
        raise InvalidTypeError(f"{name} is a constant of the kernel, so it must be hashable ({error}).") from None
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise InvalidTypeError(f"{name} is called with {takes}: {error}.") from None
    except ValueError:
        pass  # a built-in function that shows no signature
