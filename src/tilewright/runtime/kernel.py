"""`@tw.kernel`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any, overload

from tilewright.caches import BoundedCache, Lock
from tilewright.cuda import nvrtc
from tilewright.cuda.driver import Device
from tilewright.cuda.launch import Launcher
from tilewright.cuda.modules import Built, LoadedKernel, check_has_features
from tilewright.cuda.nvrtc import Binary, compile_program
from tilewright.cuda.timeline import DeviceLogs
from tilewright.errors import FileError, InvalidTypeError, InvalidValueError, SourceLine, UnsupportedError
from tilewright.ir.program import Overlaps, Program
from tilewright.isa.resources import Argument
from tilewright.isa.timeline import LOG_BYTES
from tilewright.language.core.trace import active
from tilewright.language.frontend import control
from tilewright.language.frontend.rewriter import rewritten
from tilewright.language.frontend.source import blaming_missing_source, check_supported, source_of
from tilewright.language.tracing import ArgumentType, trace_kernel
from tilewright.runtime import arrays
from tilewright.runtime.builds import background, stored
from tilewright.runtime.builds.background import Jobs
from tilewright.runtime.calls import Call, NestedArgument
from tilewright.runtime.export import header
from tilewright.runtime.export.preconditions import pairs_relied_on
from tilewright.runtime.nesting import Nesting, flattened, identifiers, leaf_names, nested, taking_leaves
from tilewright.runtime.options import (
    LAUNCH_KEYWORDS,
    Shape,
    checked_starts_early,
    compiled_keywords,
    grid_sides,
    launch_shape,
)
from tilewright.runtime.overlaps import overlaps_among
from tilewright.runtime.places import Place, chosen
from tilewright.runtime.reloading import LikeAFunction
from tilewright.runtime.replays import Exit, Replays, Script
from tilewright.runtime.state.snapshot import Snapshot, key_of
from tilewright.runtime.variants import (
    Prepared,
    Specialisation,
    Variant,
    in_simulator,
    moved_to,
    on_gpu,
    timeline_reader,
    type_of,
)
from tilewright.simulator.run import Run
from tilewright.targets import Feature, Target, TargetName, as_target

REMEMBERED_SHAPES = 4096
REMEMBERED_TRACES = 256  # of each kernel. One takes up to a few MB
# Set by an op while torch traces it. It is shown each call's arguments, and says whether to leave the launch out.
skips_launch: ContextVar[Callable[[list[Any]], bool] | None] = ContextVar("skips_launch", default=None)


class Kernel(LikeAFunction):
    """A function that runs on the GPU. Positional arguments are run-time values; keyword-only ones are constants.

    A call also takes `grid`, `starts_early`, `warps`, `cluster` and `blocks_per_sm`.
    """

    __name__: str

    def __init__(self, function: Callable[..., None], defaults: dict[str, Any]) -> None:
        if not isinstance(function, FunctionType) or inspect.iscoroutinefunction(function):
            raise InvalidTypeError(f"@tw.kernel takes a plain function, not {function!r}.")
        functools.update_wrapper(self, function)
        self._function, self._defaults, self._signature = function, defaults, inspect.signature(function)
        self._line = SourceLine(function.__code__, 0, function.__code__.co_firstlineno)
        for parameter in self._signature.parameters.values():
            if parameter.name in LAUNCH_KEYWORDS or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise UnsupportedError(
                    f"A kernel cannot have the parameter `{parameter}`.",
                    f"It takes no * or ** parameters, and {', '.join(LAUNCH_KEYWORDS)} are the launch's.",
                    self._line,
                )
        self._names = function.__code__.co_varnames[: function.__code__.co_argcount]
        self._positional = self._signature.replace(parameters=[self._signature.parameters[n] for n in self._names])
        # Read now: the file may be edited before the first call.
        self._source = source_of(function)
        self._specialisations: BoundedCache[Specialisation] = BoundedCache(REMEMBERED_TRACES)
        self._launchers: BoundedCache[tuple[Launcher, DeviceLogs | None]] = BoundedCache(REMEMBERED_TRACES)
        self._replays: BoundedCache[Replays] = BoundedCache(REMEMBERED_SHAPES)
        self._latest_state: Snapshot | None = None
        self._lock = Lock()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._importable_name() or (Kernel, (self._function, self._defaults))

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        call, keywords = self._call_to_launch(args, kwargs)
        if call:
            self._launch(call, keywords)

    def build(self, target: TargetName, /, *args: Any, **kwargs: Any) -> Binary:
        """Compiles for `target` without running, and with no GPU. Arrays only show their types: "meta" ones do."""
        call, keywords = self._call(args, kwargs, needs_data=False)
        program = self._program(call.nested(), as_target(target), **keywords)
        return compile_program(program, program.target.capability)

    def export(self, path: str | os.PathLike[str], target: TargetName, /, *args: Any, **kwargs: Any) -> None:
        """Writes a CUDA C++ header with the kernel and a function that launches it. It needs no GPU.

        The arguments only show their types. For `gemm.cuh`, the function is `tw_gemm::launch`.
        """
        call, keywords = self._call(args, kwargs, needs_data=False)
        if "grid" in keywords:
            raise InvalidValueError("export takes no grid=.", "The header works it out, or takes it at each launch.")
        starts_early = checked_starts_early(keywords.get("starts_early", True))
        specialised = functools.partial(
            self._specialised, call.nested(), as_target(target), compiled_keywords(keywords)
        )
        apart, arguments = specialised()
        types = dict(zip(identifiers(apart.names), map(type_of, arguments), strict=True))
        # Tensors with no data are all at address 0.
        shown = overlaps_among([None if getattr(a, "address", 0) == 0 else a for a in arguments], apart.facts.written)
        program, tensors = specialised(shown)[0].program, list(call.tensors())
        relied_on = pairs_relied_on(program, tensors, lambda overlaps: specialised(overlaps)[0].program)
        text = header(Path(path).stem, program, types, starts_early, relied_on)
        try:
            Path(path).write_text(text)
        except OSError as error:
            raise FileError(f"{path} cannot be written: {error.strerror}.") from error

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], needs_data: bool = True
    ) -> tuple[Call, dict[str, Any]]:
        values, keywords = self._bound(args, kwargs)
        leaves: list[Any] = []
        return Call(self._names, flattened(values, leaves), leaves, needs_data), keywords

    def _call_to_launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call | None, dict[str, Any]]:
        """No call if torch is only tracing an op."""
        if active.get(None):
            raise UnsupportedError("A kernel cannot launch another.", "A helper is a plain function.")
        if skips := skips_launch.get():
            leaves: list[Any] = []
            flattened(self._bound(args, kwargs)[0], leaves)
            if skips(leaves):
                return None, kwargs
        return self._call(args, kwargs)

    def _launch(self, call: Call, keywords: dict[str, Any]) -> None:
        kinds, inputs = call.kinds_and_inputs()
        if (grid := keywords.get("grid")) is not None:
            inputs += grid_sides(grid)
            keywords = keywords | {"grid": True}
        key, addresses = (kinds, self._key_of(keywords)), call.addresses()
        replays = self._replays.get(key) or Replays()

        def record(script: Script) -> None:
            given = keywords if grid is None else keywords | {"grid": tuple(script.inputs[-3:])}
            self._record(script, call, call.arguments_from(script.inputs), given)

        def run(stream: int) -> None:
            if type(left_at := replays.first(inputs, call.leaves, addresses, stream)) is Exit:
                if not isinstance(chosen.get(), Run):  # a simulated launch would keep its run and its program alive
                    self._replays[key] = replays
                replays.run_recorded(left_at, record, inputs, call.leaves, addresses, stream)

        call.run(run)

    def _record(self, script: Script, call: Call, arguments: list[Argument], keywords: dict[str, Any]) -> None:
        given, place = nested(call.nesting, iter(arguments)), call.place()
        addresses = [script.define(address, f"addresses[{i}]") for i, address in enumerate(call.addresses())]
        prepared = self._prepare(given, place, **keywords)
        if overlaps := overlaps_among(moved_to(arguments, addresses), prepared.written):
            prepared = self._prepare(given, place, overlaps, **keywords)
        launch = prepared.at(addresses, script.variable("stream"))
        for number in prepared.written:
            script.call(arrays.note_write, [script.variable(f"held[{number}]"), call.names[number]])
        if launch:
            script.call(*launch)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Every positional argument, and the keywords that are left: those may lack what a tuner will add."""
        if len(args) == len(self._names):
            return args, kwargs
        named = {name: value for name, value in kwargs.items() if name in self._names}
        return self._bind(self._positional, args, named).args, {n: v for n, v in kwargs.items() if n not in named}

    def _bind(
        self, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> inspect.BoundArguments:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidTypeError(f"{self._function.__name__}{self._signature}: {error}.") from None
        bound.apply_defaults()
        return bound

    def _state(self) -> Snapshot:
        if self._latest_state is None or self._latest_state.changed():
            self._latest_state = Snapshot([self._function])
        return self._latest_state

    def _key_of(self, keywords: dict[str, Any]) -> Hashable:
        """Of these constants, and of all that they and the kernel read from outside."""
        state = self._state()
        try:
            return state.key, key_of(keywords, state) if keywords else None
        except TypeError as error:
            raise InvalidTypeError(
                f"The keyword arguments of {self._function.__name__} are constants, and must be hashable ({error})."
            ) from None

    def _program(self, given: Sequence[NestedArgument], target: Target, /, **keywords: Any) -> Program:
        return self._specialised(given, target, compiled_keywords(keywords))[0].program

    def _prepare(
        self,
        given: Sequence[NestedArgument],
        place: Place,
        overlaps: Overlaps = (),
        /,
        grid: object = None,
        starts_early: object = True,
        **keywords: Any,
    ) -> Prepared:
        """The arguments' sizes and numbers may be symbols."""
        starts_early, timeline = checked_starts_early(starts_early), place.timeline
        block = None if timeline is None else timeline._block
        variant, arguments = self._variant(given, place.target, keywords, overlaps, block)
        if isinstance(place.machine, Run):
            return in_simulator(place.machine, self._specialisation(variant), arguments, grid, timeline)
        if place.rehearsal:
            place.rehearsal.builds.update(self._missing(variant, place.machine))
            return Prepared(lambda *_: None, [], place.sms)
        launcher, logs = self._launcher(variant, arguments, place.machine)
        if timeline and logs:
            timeline._readers[launcher] = timeline_reader(self._specialisation(variant).program, logs.take)
        starts_early = starts_early and place.target.has(Feature.DEPENDENT_LAUNCH)
        return on_gpu(launcher, arguments, grid, starts_early, place.is_current)

    def _variant(
        self,
        given: Sequence[NestedArgument],
        target: Target,
        keywords: dict[str, Any],
        overlaps: Overlaps = (),
        profiled_block: int | None = None,
    ) -> tuple[Variant, list[Argument]]:
        """Also gives the arguments' leaves, defaults included."""
        keywords = self._defaults | keywords
        shape = launch_shape(*(keywords.pop(name) for name in Shape._fields))
        bound = self._bind(self._signature, given, keywords)
        arguments: list[Argument] = []
        nesting = flattened(bound.args, arguments)
        types = tuple(map(type_of, arguments))
        return Variant(target, shape, nesting, overlaps, profiled_block, types, bound.kwargs), arguments

    def _specialised(
        self, given: Sequence[NestedArgument], target: Target, keywords: dict[str, Any], overlaps: Overlaps = ()
    ) -> tuple[Specialisation, list[Argument]]:
        variant, arguments = self._variant(given, target, keywords, overlaps)
        return self._specialisation(variant), arguments

    def _variant_key(self, variant: Variant) -> Hashable:
        return *variant[:-1], self._key_of(variant.constants)

    def _specialisation(self, variant: Variant) -> Specialisation:
        target, shape, nesting, overlaps, profiled_block, types, constants = variant
        with self._lock:
            known = self._specialisations.get(key := self._variant_key(variant))
            if known is None:
                if shape.cluster != (1, 1):
                    target.require(Feature.CLUSTERS, "clusters")
                empty = functools.partial(
                    Program, self._function.__name__, target, *shape, self._line, overlaps, profiled_block
                )
                known = Specialisation(self._traced(nesting, types, constants, empty), leaf_names(self._names, nesting))
            self._specialisations[key] = known  # as the newest
            return known

    def _launcher(
        self, variant: Variant, arguments: list[Argument], device: Device
    ) -> tuple[Launcher, DeviceLogs | None]:
        with self._lock:
            if not (known := self._launchers.get(key := (self._variant_key(variant), device))):
                nvrtc.check_suits(device)
                if path := self._stored_at(variant, device):
                    background.take_over(path)
                kernel = LoadedKernel((path and stored.read(path)) or self._built(variant, device), device)
                logs = None
                if variant.profiled_block is not None:
                    logs = DeviceLogs(device, len(self._specialisation(variant).program.roles) * LOG_BYTES)
                known = Launcher(kernel, arguments, {"timeline": logs.address} if logs else {}), logs
            self._launchers[key] = known
            return known

    def _stored_at(self, variant: Variant, device: Device) -> Path | None:
        return stored.path_for(self, variant, device.capability)

    def _built(self, variant: Variant, device: Device) -> Built:
        known = self._specialisation(variant)
        check_has_features(known.program, device)
        binary = compile_program(known.program, device.capability)
        built = Built(known.facts, binary.name, binary.cubin)
        if not binary._is_slow and (path := self._stored_at(variant, device)):  # or no later process would warn
            stored.write(path, built)
        return built

    def _missing(self, variant: Variant, device: Device) -> Jobs:
        """Its build, if that has yet to be done, and another process can do it."""
        is_loaded = (self._variant_key(variant), device) in self._launchers
        if is_loaded or not (path := self._stored_at(variant, device)) or path.exists():
            return {}
        return {path: functools.partial(self._built, variant, replace(device, handle=None, own_context=None))}

    def _traced(
        self, nesting: Nesting, types: Sequence[ArgumentType], constants: dict[str, Any], empty: Callable[[], Program]
    ) -> Program:
        check_supported(self._function.__code__, self._source)
        function = functools.partial(rewritten(self._function, control, self._source), **constants)
        if self._function.__code__.co_name == "<lambda>":
            function = functools.partial(control.lambda_kernel, function)
        names = leaf_names(self._names, nesting)
        state = Snapshot([self._function, *constants.values()])
        with blaming_missing_source(), _refusing_device_values(state):
            program = trace_kernel(
                taking_leaves(function, nesting, names), dict(zip(identifiers(names), types, strict=True)), empty
            )
        state.check_nothing_advanced()
        return program


def _refusing_device_values(state: Snapshot) -> AbstractContextManager[object]:
    if not state.has_device_tensors:
        return nullcontext()
    from tilewright.runtime.pytorch.device_values import RefusingDeviceValues

    return RefusingDeviceValues()


@overload
def kernel(function: Callable[..., None], /) -> Kernel: ...
@overload
def kernel(
    *, warps: int = ..., cluster: int | tuple[int, int] = ..., blocks_per_sm: int = ...
) -> Callable[[Callable[..., None]], Kernel]: ...
def kernel(
    function: Callable[..., None] | None = None,
    /,
    *,
    warps: int = 4,
    cluster: int | tuple[int, int] = 1,
    blocks_per_sm: int = 1,
) -> Kernel | Callable[[Callable[..., None]], Kernel]:
    """Makes a function a kernel. These settings are defaults, which a call may override.

    `warps` compute in each block; streams may add a producer's. `cluster` is a number of blocks, or `(x, y)`.
    `blocks_per_sm` keeps registers and default stages low enough for that many blocks to share an SM.
    """
    defaults = launch_shape(warps, cluster, blocks_per_sm)._asdict()
    return (lambda function: Kernel(function, defaults)) if function is None else Kernel(function, defaults)
