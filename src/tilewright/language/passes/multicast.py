"""TMA multicast: where the blocks of a cluster want the same tile, each loads a share of it for all of them."""

from tilewright.ir.program import Program
from tilewright.language.pipeline.rings_producer import ProducerRing, producer_rings
from tilewright.targets import Feature


def choose_multicast(program: Program) -> None:
    for ring in producer_rings() if program.cluster_size > 1 else ():
        reason = _why_not(program, ring)
        ring.blocks_in_step = 1 if reason and not (ring.is_taken and ring.serves_a_pair) else program.cluster_size
        program.decisions.append(
            f"The stream at {ring.line} is {f'not multicast: {reason}' if reason else 'multicast'}."
        )


def _why_not(program: Program, ring: ProducerRing) -> str | None:
    if not program.target.has(Feature.MULTICAST):
        return f"{program.target} has no multicast"
    if not ring.has_common_tile:
        return "no tile that TMA loads is the same in all blocks along an axis of the cluster"
    if ring.reads_own_writes:
        return "it reads what the kernel writes"
    if ring.shared:
        return "it shares its ring"
    if ring.overlapped:
        return "other shared scopes use its memory"
    return None if ring.runs_alike else "the blocks may take different numbers of steps"
