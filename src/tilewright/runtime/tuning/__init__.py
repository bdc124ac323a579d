"""`@tw.autotune`."""

import functools
import hashlib
import json
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.caches import BoundedCache, Lock
from tilewright.cuda import cache, nvrtc
from tilewright.cuda.driver import Device
from tilewright.cuda.printer import cuda_source, without_line_marks
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.ir.program import Program
from tilewright.isa.resources import Argument, TensorArgument
from tilewright.runtime.calls import Call
from tilewright.runtime.kernel import REMEMBERED_SHAPES, Kernel
from tilewright.runtime.options import LAUNCH_KEYWORDS
from tilewright.runtime.reloading import LikeAFunction
from tilewright.runtime.tuning.search import Search, Trial, with_config
from tilewright.runtime.variants import type_of


class TunedKernel(LikeAFunction):
    """A kernel that is called as before, and uses the fastest of some configurations. `kernel` is the plain one."""

    __name__: str

    def __init__(
        self, kernel: Kernel, configs: list[dict[str, Any]], key: Callable[..., Hashable] | None, progress: bool
    ) -> None:
        if not isinstance(kernel, Kernel):
            raise InvalidTypeError(f"autotune takes a kernel, not {kernel!r}.", "It stands above @tw.kernel.")
        functools.update_wrapper(self, kernel, updated=())
        self._tuned = {name for config in configs for name in config}
        parameters = kernel._signature.parameters.values()
        constants = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
        if unknown := sorted(map(str, self._tuned - constants - {*LAUNCH_KEYWORDS})):
            raise InvalidTypeError(f"{self.__name__}{kernel._signature} has no keyword-only parameter `{unknown[0]}`.")
        kernel._key_of({f"{i}.{name}": value for i, config in enumerate(configs) for name, value in config.items()})
        self.kernel: Kernel = kernel
        self._configs, self._key, self._progress = configs, key, progress
        self._by_call: BoundedCache[int] = BoundedCache(REMEMBERED_SHAPES)
        self._by_file: BoundedCache[tuple[int, str]] = BoundedCache(REMEMBERED_SHAPES)  # with its program's digest
        self._lock = Lock()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._importable_name() or (TunedKernel, (self.kernel, self._configs, self._key, self._progress))

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        call, keywords = self.kernel._call_to_launch(args, kwargs)
        if call:
            self.kernel._launch(call, with_config(self.kernel, keywords, self._choice(call, keywords)))

    def config(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The configuration that a call with these arguments uses. It tunes if it must."""
        return dict(self._choice(*self.kernel._call(args, kwargs)))

    def tune(self, /, *args: Any, **kwargs: Any) -> list[Trial]:
        """Times the configurations anew, and remembers the fastest. It comes first, and the skipped ones last."""
        call, keywords = self.kernel._call(args, kwargs)
        search = self._search(call, keywords)
        if not isinstance(search.place.machine, Device):
            raise UnsupportedError("The simulator does not tell how fast a kernel is, so tune needs a GPU.")
        with self._lock:
            self._by_call.clear()
            return self._measure(search, self._file(search, search.place.machine))

    def _search(self, call: Call, keywords: dict[str, Any]) -> Search:
        if fixed := sorted(self._tuned & keywords.keys()):
            raise InvalidTypeError(f"`{fixed[0]}` is tuned, so a call cannot give it.", "Call the .kernel for that.")
        if any(tensor.peers for tensor in call.tensors().values()):
            raise UnsupportedError("A kernel that spans GPUs cannot be tuned: the ranks might choose differently.")
        return Search(self.kernel, call, keywords, self._configs, call.place())

    def _choice(self, call: Call, keywords: dict[str, Any]) -> dict[str, Any]:
        kinds, inputs = call.kinds_and_inputs()
        kinds = kinds, self.kernel._key_of(keywords | {"grid": None})
        known = self._by_call.get(key := (kinds, *inputs))
        if known is not None:
            return self._configs[known]
        alike = kinds, repr(self._size_class(call)), *map(type_of, call.arguments)
        if (known := self._by_call.get(alike)) is None:
            with self._lock:
                search = self._search(call, keywords)
                known = self._remembered_or_measured(search)
            if not isinstance(search.place.machine, Device):
                return self._configs[known]
        self._by_call[key] = self._by_call[alike] = known
        return self._configs[known]

    def _size_class(self, call: Call) -> object:
        if self._key:
            return self._key(*call.as_given())
        return [[(n - 1).bit_length() for n in _sizes_of(argument)] for argument in call.arguments]

    def _remembered_or_measured(self, search: Search) -> int:
        if not isinstance(search.place.machine, Device):
            return search.first_that_fits()
        path = self._file(search, search.place.machine)
        if path not in self._by_file and (stored := cache.read(path)):
            self._by_file[path] = tuple(json.loads(stored))
        number, digest = self._by_file.get(path, (None, ""))
        if number is None or not search.fits(number) or digest != _digest(search.traced(number).program):
            self._measure(search, path)
        return self._by_file[path][0]

    def _measure(self, search: Search, path: Path) -> list[Trial]:
        trials = search.trials(self._progress)
        fastest = next(iter(trials))
        self._by_file[path] = fastest, _digest(search.traced(fastest).program)
        cache.write(path, json.dumps(self._by_file[path]).encode())
        return list(trials.values())

    def _file(self, search: Search, device: Device) -> Path:
        """One program stands for the kernel, its helpers and its arguments' types."""
        program, sizes = search.traced(search.first_that_fits()).program, self._size_class(search.call)
        constants = self._configs, sorted((search.keywords | {"grid": None}).items()), sizes
        # A function's address differs between processes.
        described = re.sub(r" at 0x\w+", "", repr(constants)), repr((device.name, device.sms, nvrtc.version()))
        return cache.path_for(_digest(program), *described).with_suffix(".tuning")


def _sizes_of(argument: Argument) -> tuple[int, ...]:
    if isinstance(argument, TensorArgument):
        return argument.shape
    return (int(argument),) if isinstance(argument, int | np.integer) else ()


_digests: weakref.WeakKeyDictionary[Program, str] = weakref.WeakKeyDictionary()


def _digest(program: Program) -> str:
    if program not in _digests:
        _digests[program] = hashlib.sha256(without_line_marks(cuda_source(program)).encode()).hexdigest()
    return _digests[program]


def autotune(
    configs: Iterable[Mapping[str, Any]], *, key: Callable[..., Hashable] | None = None, progress: bool = True
) -> Callable[[Kernel], TunedKernel]:
    """Makes a kernel choose among `configs`, which are dicts of its constants and launch keywords, by timing them.

    A choice holds for one GPU model and for all sizes and integers that round up to the same powers of two, or else
    for all positional arguments of which `key` gives the same. `progress=False` prints nothing.
    """
    given = list(configs) if isinstance(configs, Iterable) and not isinstance(configs, Mapping) else [None]
    if not all(isinstance(config, Mapping) for config in given):
        raise InvalidTypeError(f"autotune takes a list of dicts, one for each configuration; got {configs!r}.")
    if not given:
        raise InvalidValueError("autotune needs at least one configuration.")
    if key is not None and not callable(key):
        raise InvalidTypeError(f"key is a function of the kernel's positional arguments, not {key!r}.")
    return lambda kernel: TunedKernel(kernel, [dict(config or {}) for config in given], key, progress)
