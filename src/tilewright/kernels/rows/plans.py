"""How the norms and softmax cut rows into tiles, and share those among threads, blocks and clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import DType
from tilewright.errors import InvalidTypeError
from tilewright.kernels.common.powers_of_two import floor_power_of_two, power_of_two
from tilewright.kernels.common.repacking import LINE_BYTES
from tilewright.kernels.rows.bands import Tiling
from tilewright.kernels.rows.configs import RowConfig
from tilewright.kernels.rows.views import runs_down
from tilewright.language.core.elementwise import cdiv
from tilewright.layouts.memory import CHUNK
from tilewright.layouts.thread import WARP, Factor, ThreadLayout, prime_factors
from tilewright.runtime import arrays
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.planning.arguments import check_tensors, listed
from tilewright.runtime.planning.plans import Plan, View
from tilewright.targets import LARGEST_CLUSTER, REGISTER_FILE, Feature, Target

FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_FLOAT64_REGISTERS = 128  # its exponentials and quotients are long routines
_MOST_BLOCKS_DOWN = 65535
_MOST_BLOCKS_PER_SM = 16
_MOST_ROWS_IN_A_THREAD = 4
_FEWEST_PARTS = 3  # of an unaligned row that is parked, so that little of it is padding
_LEAST_PARKED_BYTES_OF_WORDS = 32768  # elements that fill a register keep enough in flight there, even one by one
_OTHER_SHARED_BYTES = 4096  # at most, in a block that parks
_MOST_BYTES = 128  # that a thread loads of one operand. An element that is loaded alone takes a whole register


def check_floats(op: str, **given: Any) -> None:
    check_tensors(**given)
    for name, each in given.items():
        if each.dtype not in FLOATS:
            raise InvalidTypeError(f"{op} takes {listed(FLOATS)}, and `{name}` is {each.dtype}.")


def working_type(*tensors: View | None) -> DType:
    return dtypes.float64 if any(each and each.dtype is dtypes.float64 for each in tensors) else dtypes.float32


def vector_length(tensors: Sequence[View], axis: int = -1) -> int:
    """How many elements along `axis` one access can move in all of them."""
    kinds = [arrays.type_of(each) for each in tensors]
    is_aligned = all(kind.ends_aligned and kind.unit_axis == axis % kind.rank for kind in kinds)
    return CHUNK // max(each.dtype.size for each in tensors) if is_aligned else 1


def grid_layout(shape: tuple[int, int], threads: tuple[int, int], along: int, vector: int) -> ThreadLayout:
    """For threads that stand `(down, across)`, with neighbours, and runs of `vector` elements, on axis `along`."""
    runs = [vector if axis == along else 1 for axis in (0, 1)]
    order = along, 1 - along
    digits = prime_factors((threads[axis], axis, runs[axis]) for axis in order)
    spans = [count * run for count, run in zip(threads, runs, strict=True)]
    registers = Factor(vector, along, 1), *(Factor(shape[axis] // spans[axis], axis, spans[axis]) for axis in order)
    lane_bits = WARP.bit_length() - 1
    return ThreadLayout(shape, registers, digits[:lane_bits], digits[lane_bits:])


@dataclass(frozen=True)
class RowLaunch:
    plan: Plan
    tiling: Tiling
    blocks: int  # side by side on a row
    cluster: int
    blocks_per_sm: int
    bands: int
    stays: bool

    def _keywords(self, constants: dict[str, Any]) -> dict[str, Any]:
        shape = {"warps": self.tiling.layout.warp_count, "cluster": self.cluster, "blocks_per_sm": self.blocks_per_sm}
        return constants | shape | {"tiling": self.tiling}

    def blocks_down(self, kernel: Kernel, *arguments: Any, **constants: Any) -> int:
        """The fewest that take no more turns than all that there is room for would."""
        room = _MOST_BLOCKS_DOWN
        if self.stays:
            resident = self.plan.resident_clusters(kernel, *arguments, grid=self.blocks, **self._keywords(constants))
            room = max(resident * self.cluster // self.blocks, 1)
        return cdiv(self.bands, cdiv(self.bands, room))

    def __call__(self, kernel: Kernel, *arguments: Any, down: int = 0, **constants: Any) -> None:
        grid = self.blocks, down or self.blocks_down(kernel, *arguments, **constants)
        self.plan.launch(kernel, *arguments, grid=grid, **self._keywords(constants))


class _Access(NamedTuple):
    """How threads must stand on a tile, for their loads to coalesce."""

    along: int  # the contiguous axis
    vector: int
    elements: int  # the most that a thread holds
    least_down: int
    least_across: int

    @property
    def rows(self) -> int:
        """In one access of a thread."""
        return 1 if self.along else self.vector


def _access(tensors: list[View], elements: int) -> _Access:
    (rows, width), along = tensors[0].shape[-2:], int(not runs_down(tensors[0]))
    vector = min(vector_length(tensors, along - 2), elements if along else 2)
    sizes = [each.dtype.size for each in tensors] + [4] * (vector == 1 or not along)
    elements = min(elements, _MOST_BYTES // max(sizes))
    if not along:
        return _Access(along, vector, elements, min(WARP, power_of_two(cdiv(rows, vector))), 1)
    lanes = LINE_BYTES // CHUNK if vector > 1 else WARP
    return _Access(along, vector, elements, 1, min(lanes, power_of_two(cdiv(width, vector))))


def _layout(access: _Access, warps: int, rows: int, width: int) -> ThreadLayout:
    """Of a tile that is at least `width` wide. Few widths need a kernel of their own, and no number of rows does."""
    most = access.elements // access.rows
    across = max(power_of_two(cdiv(width, most)), access.least_across)
    unit = max(access.vector // access.rows, power_of_two(cdiv(width, across)) // 4)
    in_thread = cdiv(width, across * unit) * unit
    down = max(warps * WARP // across, access.least_down)
    repeats = min(floor_power_of_two(most // in_thread), _MOST_ROWS_IN_A_THREAD)
    if not access.along:  # the rows are then an inner axis, which may be short
        down = max(min(down, power_of_two(cdiv(rows, access.rows))), WARP // across)
        repeats = min(repeats, power_of_two(cdiv(rows, down * access.rows)))
    return grid_layout((down * access.rows * repeats, across * in_thread), (down, across), access.along, access.vector)


class _Cut(NamedTuple):
    """How a row is shared out."""

    layout: ThreadLayout
    blocks: int
    loops: bool
    registers: int
    parked: int = 0
    period: int = 0


def _parked(target: Target, config: RowConfig, vector: int, tensors: list[View], working: DType) -> _Cut | None:
    """Room is counted for all the tensors but the first, which is a result."""
    parking = config.aligned if vector > 1 else config.unaligned
    if not (parking and target.has(Feature.CLUSTERS)):
        return None
    width, sizes = tensors[0].shape[-1], [each.dtype.size for each in tensors[1:]]
    least_bytes = parking.least_bytes if max(sizes) < 4 else _LEAST_PARKED_BYTES_OF_WORDS
    if width * max(sizes) <= least_bytes or any(each.strides[-1] != 1 for each in tensors):
        return None
    share = parking.block_bytes // max(sizes)
    rows = parking.rows if parking.rows * width <= LARGEST_CLUSTER * share else 1
    elements = min(parking.elements * 4 // working.size, _MOST_BYTES // max(sizes))
    threads, in_thread = config.warps * WARP, max(elements // rows, vector)
    while vector == 1 and _FEWEST_PARTS * threads * in_thread > width:
        threads, in_thread = (threads // 2, in_thread) if threads > WARP else (threads, in_thread // 2)
    layout = grid_layout((rows, threads * in_thread), (1, threads), 1, vector)
    parts = cdiv(width, layout.shape[1])
    parked = cdiv(parts, min(cdiv(rows * width, share), LARGEST_CLUSTER))
    two_fit = 2 * (parked * prod(layout.shape) * sum(sizes) + _OTHER_SHARED_BYTES) <= target.shared_bytes
    return _Cut(layout, cdiv(parts, parked), True, parking.registers, parked, threads * vector) if two_fit else None


def _in_registers(target: Target, config: RowConfig, access: _Access, rows: int, width: int, reduces: bool) -> _Cut:
    # The columns that a block takes if it can choose, and the most that its registers hold.
    usual = access.elements // access.rows * max(config.most_warps * WARP // access.least_down, 1)
    widest = access.elements * floor_power_of_two(REGISTER_FILE // config.registers) if access.along else usual
    blocks = cdiv(width, usual)
    if reduces:
        blocks = min(power_of_two(blocks), LARGEST_CLUSTER if target.has(Feature.CLUSTERS) else 1)
    loops = width > blocks * widest
    # A loop over parts keeps its addresses in registers too.
    layout = _layout(access, config.warps, rows, cdiv(3 * usual, 4) if loops else cdiv(width, blocks))
    return _Cut(layout, blocks, loops, config.registers)


def row_launch(
    plan: Plan, config: RowConfig, tensors: Sequence[View | None], working: DType | None = None, *, reduces: bool = True
) -> RowLaunch:
    """For what `as_rows` gave. Unless the kernel `reduces` rows, any number of blocks can share one."""
    given, target = [each for each in tensors if each], plan.place.target
    (*leading, rows, width), working = given[0].shape, working or working_type(*given)
    access = _access(given, config.elements * 4 // working.size)
    cut = _parked(target, config, access.vector, given, working)
    cut = cut or _in_registers(target, config, access, rows, width, reduces)
    (layout, blocks, loops, registers, parked, period), is_aligned = cut, access.vector > 1
    bands = prod(leading) * cdiv(rows, layout.shape[0])
    registers = max(registers, _FLOAT64_REGISTERS * (working is dtypes.float64))
    blocks_per_sm = min(max(REGISTER_FILE // (registers * layout.thread_count), 1), _MOST_BLOCKS_PER_SM)
    stays = not (is_aligned or parked) if config.stays is None else config.stays
    tiling = Tiling(
        layout,
        working,
        is_ragged=bool(width % (layout.shape[1] * (1 if parked else blocks))),
        loops=loops,
        parked=parked,
        repeats=stays or bool(parked and not is_aligned) or bands > _MOST_BLOCKS_DOWN,
        prefetches=stays and not loops,
        is_aligned=is_aligned,
        period=period,
    )
    return RowLaunch(plan, tiling, blocks, blocks if reduces else 1, blocks_per_sm, bands, stays)
