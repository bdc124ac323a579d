"""Plans: an op's planner checks a call, and says what to allocate and launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.cuda.driver import Device
from tilewright.dtypes import DType
from tilewright.ir.program import Program
from tilewright.isa.resources import TensorArgument
from tilewright.layouts.memory import CHUNK
from tilewright.runtime import arrays
from tilewright.runtime.builds import background
from tilewright.runtime.builds.background import Awaited, Jobs
from tilewright.runtime.dlpack import Borrowed
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.nesting import flattened
from tilewright.runtime.options import compiled_keywords
from tilewright.runtime.places import Place
from tilewright.runtime.planning.allocation import Allocation
from tilewright.runtime.replays import Script
from tilewright.runtime.symmetric import Symmetric
from tilewright.runtime.variants import Prepared
from tilewright.symbols import fixed

_SCRATCH_UNIT = 512  # as torch aligns its tensors


@dataclass(frozen=True)
class View(TensorArgument):
    """A view of the plan's array number `slot`: the given ones come first, then those that it allocates.

    Its address counts from the 16-byte boundary at or before that array's own.
    """

    slot: int


class Plan:
    """A planner gets one, with views of the call's arrays, and says what to allocate and launch."""

    def __init__(self, place: Place, given: dict[str, TensorArgument], script: Script | None = None) -> None:
        """Without a `script` that is being recorded, it only prepares the launches."""
        self.place, self._script = place, script
        self.views = {
            name: View(tensor.address % CHUNK, tensor.shape, tensor.strides, tensor.dtype, slot)
            for slot, (name, tensor) in enumerate(given.items())
        }
        self._made: list[Allocation | int | Symmetric] = []  # results, bytes of scratch memory, and what is kept
        self._launches: list[tuple[Prepared, list[Any]]] = []  # each with its arguments' leaves
        self._effects: list[Callable[[], object]] = []
        self._missing: dict[Any, Any] | None = None  # while launches are only asked for their builds

    def scratch(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """New memory that holds garbage. It is the caller's library's, so it is safe on any stream and in a graph.

        `order` lists the axes from the outermost in memory to the contiguous one.
        """
        return self._allocated(Allocation.dense(shape, dtype, order), is_result=False)

    def result(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """As `scratch`, but the call returns it."""
        return self._allocated(Allocation.dense(shape, dtype, order), is_result=True)

    def _allocated(self, new: Allocation, *, is_result: bool) -> View:
        arrays.check_limits(new.shape, "result" if is_result else "scratch")
        self._made.append(new if is_result else prod(new.shape) * new.dtype.size)
        return View(0, new.shape, new.strides, new.dtype, len(self.views) + len(self._made) - 1)

    def kept(self, memory: Symmetric) -> View:
        """Memory that outlasts the call, and is the same in each."""
        tensor, slot = arrays.describe(memory, "memory").tensor, len(self.views) + len(self._made)
        self._made.append(memory)
        return View(tensor.address % CHUNK, tensor.shape, tensor.strides, tensor.dtype, slot, peers=tensor.peers)

    def launch(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> None:
        if self._missing is None:
            leaves: list[Any] = []
            flattened(arguments, leaves)
            self._launches.append((kernel._prepare(arguments, self.place, **_constants_fixed(keywords)), leaves))
        elif isinstance(self.place.machine, Device):
            variant, _ = kernel._variant(arguments, self.place.target, compiled_keywords(_constants_fixed(keywords)))
            self._missing |= kernel._missing(variant, self.place.machine)

    def in_each_call(self, function: Callable[[], object]) -> None:
        """Runs it before the launches. The planner itself runs only now and then."""
        self._effects.append(function)

    @property
    def is_for_all_sizes(self) -> bool:
        """Whether the cache is being filled ahead of time."""
        return bool(self.place.rehearsal and self.place.rehearsal.is_for_all_sizes)

    @property
    def sizes_vary(self) -> bool:
        """Whether the op has been called with other sizes too, or is being built for all."""
        return self.is_for_all_sizes or bool(self._script and self._script.sizes_vary)

    def expect(self, *others: Callable[[], object]) -> None:
        """Has other processes build the kernels that these would launch, since calls of other sizes will need them."""
        if self.place.rehearsal:
            self.place.rehearsal.builds.update(self._builds_for(*others))
        elif jobs := background.most_jobs() and self._builds_for(*others):
            background.submit(jobs)

    def prefer(self, best: Callable[[], object], stand_in: Callable[[], object]) -> None:
        """Plans `best()`; or, while other processes build its kernels, `stand_in()`, which gives the same bits.

        The stand-in itself is built only for an op that has been called with several sizes.
        """
        script, device = self._script, self.place.machine
        if self.place.rehearsal:
            self.expect(stand_in)
        elif jobs := background.most_jobs() and self._builds_for(best):
            assert script
            assert isinstance(device, Device)
            if self.sizes_vary or not self._builds_for(stand_in):
                best = best if script.asks(Awaited(jobs, device).are_due) else stand_in
        best()

    def _builds_for(self, *planners: Callable[[], object]) -> Jobs:
        if not self._script or not isinstance(self.place.machine, Device):
            return {}
        made, outer, self._missing = len(self._made), self._missing, {}  # those planners may expect others too
        with self._script.paused():
            for planner in planners:
                planner()
        del self._made[made:]
        jobs, self._missing = self._missing, outer
        return jobs

    def program(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Program:
        """What `launch` would run."""
        return kernel._program(arguments, self.place.target, **_constants_fixed(keywords))

    def resident_clusters(self, kernel: Kernel, /, *arguments: Any, **keywords: Any) -> int:
        """How many of that launch's would run at once."""
        return kernel._prepare(arguments, self.place, **_constants_fixed(keywords)).resident_clusters

    def finish(self, script: Script, first: Any) -> None:
        """The statements that allocate, launch and give the results. `first` is the call's first array."""
        names, results, stream = list(self.views), list[str](), script.variable("stream")
        starts = [script.define(0, f"addresses[{view.slot}]") - view.address for view in self.views.values()]
        # Each allocation costs the host a microsecond or two, so all scratch memory is one.
        sizes = [made + (_SCRATCH_UNIT - 1) & -_SCRATCH_UNIT for made in self._made if isinstance(made, int)]
        if sizes:
            whole = Allocation((sum(sizes),), (1,), dtypes.uint8, (0,)).state(script, "scratch", first)
            scratch = accumulate(sizes, initial=whole)
        for made in self._made:
            if isinstance(made, Allocation):
                starts.append(made.state(script, name := f"result{len(results)}", first))
                results.append(f"{name}.returned()" if isinstance(first, Borrowed) else name)
            elif isinstance(made, Symmetric):
                script.names.of_constant(made)  # which keeps it
                starts.append(arrays.describe(made, "memory").tensor.address // CHUNK * CHUNK)
            else:
                starts.append(next(scratch))
        launches = [
            prepared.at([starts[leaf.slot] + leaf.address for leaf in leaves if isinstance(leaf, View)], stream)
            for prepared, leaves in self._launches
        ]
        for slot in {leaves[i].slot for prepared, leaves in self._launches for i in prepared.written}:
            if slot < len(names):
                script.call(arrays.note_write, [script.variable(f"held[{slot}]"), names[slot]])
        for effect in self._effects:
            script.call(effect, ())
        for launch in filter(None, launches):
            script.call(*launch)
        if isinstance(first, Borrowed):
            script.state("held[0].hand_back()")
        script.state(f"return [{', '.join(results)}]")


def _constants_fixed(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value if name == "grid" else fixed(value) for name, value in keywords.items()}
