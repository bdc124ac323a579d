"""The keyword arguments of a call that say how a kernel is launched, as opposed to its own."""

from functools import reduce
from math import prod
from operator import index
from typing import Any, NamedTuple

from tilewright.errors import InvalidTypeError, InvalidValueError, ResourceError
from tilewright.ir.grid import Grid
from tilewright.ir.launch_facts import LaunchFacts
from tilewright.symbols import formula, larger
from tilewright.targets import LARGEST_CLUSTER

_CALL_KEYWORDS = ("grid", "starts_early")  # which the compiled program does not depend on
LAUNCH_KEYWORDS = (*_CALL_KEYWORDS, "warps", "cluster", "blocks_per_sm")
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


class Shape(NamedTuple):
    """What a program is traced for."""

    warps: int
    cluster: tuple[int, int]
    blocks_per_sm: int


def _whole_numbers(given: Any, what: str, most: int) -> tuple[int, ...]:
    try:
        parts = given if isinstance(given, tuple | list) else (given,)
        numbers = tuple(part if isinstance(part, int) and type(part) is not bool else index(part) for part in parts)
    except TypeError:
        raise InvalidTypeError(f"{what} takes whole numbers, not {given!r}.") from None
    if not 1 <= len(numbers) <= most:
        raise InvalidValueError(f"{what} takes one number{f', or up to {most}' if most > 1 else ''}; got {given!r}.")
    return numbers + (1,) * (most - len(numbers))


def compiled_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in _CALL_KEYWORDS}


def launch_shape(warps: object, cluster: object, blocks_per_sm: object) -> Shape:
    (count,), (blocks,) = _whole_numbers(warps, "warps", 1), _whole_numbers(blocks_per_sm, "blocks_per_sm", 1)
    x, y = _whole_numbers(cluster, "cluster", 2)
    if not 1 <= count <= 32:
        raise InvalidValueError(f"A block has 1 to 32 warps, not {count}.")
    if not 1 <= blocks <= 32:
        raise InvalidValueError(f"blocks_per_sm is 1 to 32, not {blocks}.")
    if min(x, y) < 1 or x * y > LARGEST_CLUSTER:
        raise InvalidValueError(f"A cluster has 1 to {LARGEST_CLUSTER} blocks, not {cluster!r}.")
    return Shape(count, (x, y), blocks)


def checked_starts_early(given: object) -> bool:
    if not isinstance(given, bool):
        raise InvalidTypeError(f"starts_early is True or False, not {given!r}.")
    return given


def grid_sides(grid: object) -> tuple[int, ...]:
    return _whole_numbers(grid, "grid", 3)


def checked_grid(grid: object, cluster: tuple[int, int]) -> Grid:
    x, y, z = grid_sides(grid)
    if any(not 0 <= blocks <= most for blocks, most in zip((x, y, z), _MOST_BLOCKS, strict=True)):
        raise InvalidValueError(f"A grid's sides are 0 to {_MOST_BLOCKS}; got {grid!r}.", "tw.tasks has no such limit.")
    if x % cluster[0] or y % cluster[1]:
        raise InvalidValueError(f"A grid of {grid!r} blocks does not divide into clusters of {cluster}.")
    return x, y, z


def _persistent_grid(kernel: LaunchFacts, counts: list[int], resident_clusters: int) -> Grid:
    """The fewest clusters that finish in as few waves as the whole GPU would: idle SMs leave power to spare."""
    clusters, tasks = max(resident_clusters - kernel.idle_clusters, 1), reduce(larger, counts, 1)
    if kernel.steals_tasks:
        clusters = tasks
    elif counts:
        clusters = formula("-(-{0} // -(-{0} // {1}))", tasks, clusters)
    return (clusters + kernel.idle_clusters) * kernel.cluster[0], kernel.cluster[1], 1


def grid_for(kernel: LaunchFacts, task_counts: list[int], grid: object, resident_clusters: int) -> Grid:
    if grid is None and kernel.is_persistent:
        blocks = _persistent_grid(kernel, task_counts, resident_clusters)
    elif grid is not None:
        blocks = checked_grid(grid, kernel.cluster)
    elif lines := kernel.asks_for_its_block:
        raise InvalidValueError(f"{kernel.name} asks which block it is, so its call needs grid=.", line=lines[0])
    else:
        blocks = *kernel.cluster, 1
    if kernel.is_persistent and blocks[1:] != (kernel.cluster[1], 1):
        raise InvalidValueError(
            f"tw.tasks spreads its work along the grid's first axis only, and grid={grid!r} has more."
        )
    if kernel.idle_clusters and blocks[0] <= kernel.idle_clusters * kernel.cluster[0]:
        raise InvalidValueError(f"grid={grid!r} has no block from tw.tasks' first_block on.")
    if kernel.waits and prod(blocks) > (most := resident_clusters * kernel.cluster_size):
        raise ResourceError(
            f"The blocks of {kernel.name} wait for each other, and only {most:,} of {prod(blocks):,} fit at once.",
            "Share the work out with tw.tasks, and leave out grid=. In the simulator, sms= gives more SMs.",
            kernel.waits[0][0],
        )
    return blocks
