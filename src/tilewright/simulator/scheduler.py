"""Runs the clusters of a launch, as many at once as the SMs hold, until all have exited or none can go on."""

from itertools import islice

from tilewright.errors import SimulationError
from tilewright.ir.passes.allocate import blocks_that_fit
from tilewright.ir.program import Program
from tilewright.isa.machine import Unit
from tilewright.simulator.deadlocks import deadlock
from tilewright.simulator.lanes import finish, finish_all
from tilewright.simulator.progress import Progress
from tilewright.simulator.run import Run
from tilewright.simulator.state import Block, Cluster, Device
from tilewright.simulator.stepping import TURN, take_turn

# Rounds in which lanes only spin or wait: one may yet reach a sync that frees another, or let its warp's others run.
_PATIENCE = 40


def resident_clusters(run: Run, program: Program) -> int:
    return max(run._sms * blocks_that_fit(program) // program.cluster_size, 1)


def run_clusters(device: Device, progress: Progress) -> None:
    run, program, done, idle_rounds = device.run, device.program, 0, 0
    waiting = (Cluster(device, index) for index in device.unstarted)
    running: list[Cluster] = []
    while running := running + list(islice(waiting, resident_clusters(run, program) - len(running))):
        blocks = [block for cluster in running for block in cluster.blocks]
        moved = _in_turns(blocks) if device.schedule.is_in_turns else _by_rank(blocks)
        if device.idle_iterations >= TURN:
            moved |= any([_land_a_load(block) for block in blocks])  # noqa: C419
        idle_rounds = 0 if moved else idle_rounds + 1
        some_spin = not moved and any(
            (block.spins.since == device.version).any() or block.drifts.any() for block in blocks
        )
        may_go_on = moved or (some_spin and idle_rounds < _PATIENCE)
        if not (_shares_turns(device, blocks, may_go_on) if device.fabric else may_go_on):
            raise deadlock(blocks, "no warp can go on", next(waiting, None) is not None)
        if device.idle_polls > run._spin_limit:
            reason = f"{run._spin_limit:,} polls have found no change (spin_limit= allows more)"
            raise deadlock(blocks, reason, next(waiting, None) is not None)
        running = [cluster for cluster in running if not _retire_if_done(cluster)]
        done += len(blocks) - len(running) * program.cluster_size
        progress.update(done, run.instructions)


def _in_turns(blocks: list[Block]) -> bool:
    return any([take_turn(block) or _land_a_load(block) for block in blocks])  # noqa: C419


def _by_rank(blocks: list[Block]) -> bool:
    """The first that can run does, until it waits or has changed something that a higher one may be waiting for."""
    device, moved = blocks[0].device, False
    for block in device.schedule.ranked(blocks):
        signals, polls = device.signals, device.idle_polls
        while device.idle_polls < polls + TURN and (take_turn(block) or _land_a_load(block)):
            moved = True
            if device.signals != signals or device.schedule.is_random or block.exited.all():
                if device.signals != signals:
                    device.schedule.note_run(block)
                if device.signals != signals or device.idle_polls == polls:
                    return True
    return moved


def _shares_turns(device: Device, blocks: list[Block], has_moved: bool) -> bool:
    """A rank runs until it must wait, so that it gets as far ahead as it can. Says whether any rank can go on."""
    assert device.fabric
    turns = device.fabric.turns
    if has_moved:
        turns.stalled.clear()
    else:
        turns.stalled[device.rank] = blocks
        if turns.stalled.keys() >= set(turns.running):
            return False
    if not has_moved or device.idle_polls >= TURN:
        changes = device.fabric.changes
        turns.let_others_run(device.rank)
        if device.fabric.changes != changes:
            device.version, device.idle_polls = device.version + 1, 0
    return True


def _land_a_load(block: Block) -> bool:
    loads = block.units[Unit.TMA_LOAD].operations
    if not loads:
        return False
    finish(block, loads.pop(0))
    return True


def _retire_if_done(cluster: Cluster) -> bool:
    if not all(block.exited.all() for block in cluster.blocks):
        return False
    for block in cluster.blocks:
        cluster.device.schedule.forget(block)
        finish_all(block, (Unit.CP_ASYNC, Unit.WGMMA))
        block.tensor_memory.check_all_freed(str(block))
        for unit, mend in ((Unit.TMA_LOAD, "Wait on its barrier"), (Unit.TMA_STORE, "Call tw.tma_store_wait()")):
            for operation in block.units[unit].operations:
                message = f"{str(block).capitalize()} exits while this {unit.value} still uses its shared memory."
                raise SimulationError(message, f"{mend} before the end.", operation.step.line)
    for barrier in cluster.mbarriers.values():
        if barrier.bytes_awaited:
            message = (
                f"A barrier's loads and the bytes that it expects differ by {abs(barrier.bytes_awaited):,} at the end."
            )
            raise SimulationError(message, "expect() must name just the tiles that are loaded.", barrier.expected_at)
    if cluster.order and cluster.phases:
        cluster.phases.check_visits_have_ended()
        if cluster.device.fabric:
            cluster.device.fabric.end_of(cluster.order)
        cluster.order.close()
    cluster.dissolve()
    return True
