"""The mutants of test_mutations.py that draw no report, and why."""

_WAIT = "mbarrier.try_wait.parity.shared.b64"
_BEFORE, _AFTER = "tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"
_COMMIT, _PAIR_COMMIT = (f"tcgen05.commit.cta_group::{n}.mbarrier::arrive::one.shared::cluster.b64" for n in (1, 2))


def _removed(scenario, opcode, *numbers):
    changes = ["removed", *["one more pending"] * ("wait_group" in opcode)]
    return [f"{scenario}: {opcode} #{number} {change}" for number in numbers for change in changes]


def _early(scenario, opcode, *numbers):
    return [f"{scenario}: {opcode} #{number} arrives at once" for number in numbers]


_EXCUSES = {
    "The next task's block barrier comes before the staging buffer is written again.": [
        *(_removed(scenario, "bar.warp.sync", 1) for scenario in ("sm_75", "sm_80", "sm_80 forward", "sm_80 backward")),
    ],
    "Only wgmma reads the stage, and the whole warp has just waited for it. Other readers need this sync.": [
        _removed("sm_90", "bar.warp.sync", 1, 2),
        _removed("sm_90 unaligned", "bar.warp.sync", 2, 3),
        _removed("sm_90 syrk", "bar.warp.sync", 1, 2),
        _removed("sm_90 forward", "bar.warp.sync", 1, 2, 3, 4, 5),
        _removed("sm_90 backward", "bar.warp.sync", 3, 4),
    ],
    "stmatrix is itself one instruction of the whole warp, so the lanes are together there.": [
        _removed("sm_100", "bar.warp.sync", 3),
        _removed("sm_100 multicast", "bar.warp.sync", 3),
        _removed("sm_100 forward", "bar.warp.sync", 10),
        _removed("sm_100 backward", "bar.warp.sync", 17, 19),
        _removed("sm_90", "bar.warp.sync", 3, 5, 7),
        _removed("sm_90 unaligned", "bar.warp.sync", 4, 5),
        _removed("sm_90 syrk", "bar.warp.sync", 3),
        _removed("sm_120", "bar.warp.sync", 3, 5),
        _removed("sm_90 forward", "bar.warp.sync", 6),
        _removed("sm_90 backward", "bar.warp.sync", 5, 7),
    ],
    "Nothing in this kernel goes through TMA.": [
        _removed("sm_90 unaligned", "cp.async.bulk.wait_group.read", 1),
        _removed("sm_90 unaligned", "cp.async.bulk.commit_group", 1),
        _removed("sm_90 unaligned", "fence.mbarrier_init.release.cluster", 1),
    ],
    "The fence after B's copy covers A's too.": [_removed("sm_90 unaligned", "fence.proxy.async.shared::cta", 1)],
    "Each cp.async stream syncs, commits and waits for itself, and here another's does it too.": [
        _removed("sm_80 forward", "cp.async.wait_group", 1, 2),
        _removed("sm_80 forward", "cp.async.commit_group", 1, 2),
        _removed("sm_80 forward", "bar.sync", 1, 2, 3),
        _removed("sm_80 backward", "cp.async.wait_group", 1, 2, 3),
        _removed("sm_80 backward", "cp.async.commit_group", 1, 2),
        _removed("sm_80 backward", "bar.sync", 1, 2, 3, 4),
    ],
    "The loader has just waited for the last task's queries, which were released after its keys.": [
        _removed("sm_90 forward", _WAIT, 2),
    ],
    "This gives back a stage whose release lagged, and with mma.sync none does.": [
        _removed("sm_120", opcode, 2)
        for opcode in ("fence.proxy.async.shared::cta", "bar.warp.sync", "mbarrier.arrive.shared.b64")
    ],
    "Turns change only speed.": [_removed("sm_90 forward", "bar.sync", 2, 3)],
    "These registers have not been used since the last fence.": [
        _removed("sm_90 forward", "wgmma.fence.sync.aligned", 1),
        _removed("sm_90 backward", "wgmma.fence.sync.aligned", 1, 2, 4),
    ],
    "The next commit comes before any wait.": [_removed("sm_90 backward", "wgmma.commit_group.sync.aligned", 3)],
    "Not harmless, but missed: the checker counts one lane's wait for its whole warp.": [
        _removed("sm_100 backward", "bar.warp.sync", 14),
        _removed("sm_90 backward", "bar.warp.sync", 1),
    ],
    "Two tasks of one slice each never come back to a staging buffer.": [
        _removed("sm_90 forward", "cp.async.bulk.wait_group.read", 1),
    ],
    "Not harmless, but missed: the checker does not ask that a pair's other block has started when they allocate.": [
        _removed("sm_100", "barrier.cluster", 1),
    ],
    "Nothing has used tensor memory yet.": [
        _removed("sm_100", _BEFORE, 1),
        _removed("sm_100", _AFTER, 1),
        _removed("sm_100 multicast", _BEFORE, 1),
        _removed("sm_100 multicast", _AFTER, 1),
        _removed("sm_100 forward", _BEFORE, 1),
        _removed("sm_100 forward", _AFTER, 1),
        _removed("sm_100 backward", _BEFORE, 1),
        _removed("sm_100 backward", _AFTER, 1),
    ],
    "This wait at the end is for MMAs whose result nothing reads, and here there are none.": [
        _early("sm_100", _PAIR_COMMIT, 1),
        _removed("sm_100", _WAIT, 5),
        _early("sm_100 multicast", _COMMIT, 2),
        _removed("sm_100 multicast", _WAIT, 5),
        _early("sm_100 forward", _COMMIT, 12),
        _removed("sm_100 forward", _WAIT, 21),
        _early("sm_100 backward", _COMMIT, 12),
        _removed("sm_100 backward", _WAIT, 19),
    ],
    "The lanes have done nothing on their own since they were last together.": [
        _removed("sm_100", "bar.warp.sync", 1),
        _removed("sm_100 multicast", "bar.warp.sync", 1),
        _removed("sm_100 forward", "bar.warp.sync", 1, 2, 4, 6, 7, 8, 9),
        _removed("sm_100 backward", "bar.warp.sync", 1, 2, 3, 5, 7, 9, 10, 12, 16),
    ],
    "The sync at the allocation of tensor memory, or at its release, comes next.": [
        _removed("sm_100", "barrier.cluster", 3),
        _removed("sm_100 forward", "bar.sync", 1),
        _removed("sm_100 backward", "bar.sync", 1),
    ],
    "Handovers keep their order, and a wait for another one shows that this has happened.": [
        _removed("sm_100 forward", _WAIT, 2, 4, 8, 11, 14, 18, 19, 23, 26),
        _removed("sm_100 backward", _WAIT, 5, 6, 8, 10, 12, 15, 24, 25, 26, 27, 29, 31),
    ],
    "Another handover's fence comes before tensor memory is used, or the wait told of nothing new.": [
        _removed("sm_100 forward", _AFTER, 2, 4, 6, 9, 10, 13, 15, 16),
        _removed("sm_100 backward", _AFTER, 2, 3, 5, 7, 9, 10, 12, 16, 19, 20, 21, 22, 23, 24, 26),
    ],
    "Whoever waits for this commit also waits for another that covers the same MMAs.": [
        _early("sm_100 forward", _COMMIT, 4, 5, 9, 10),
        _early("sm_100 backward", _COMMIT, 1, 4, 5, 6, 7, 9, 11),
    ],
    "Nothing has used tensor memory since the last fence, or another comes before the handover that counts.": [
        _removed("sm_100 forward", _BEFORE, 2, 3, 5, 8, 9, 10),
        _removed("sm_100 backward", _BEFORE, 2, 3, 4, 6, 10, 11),
    ],
    "A later wait comes before the columns are handed back. The hardware itself waits for the registers.": [
        _removed("sm_100 backward", "tcgen05.wait::ld.sync.aligned", 1, 2, 3, 4),
    ],
    "Only the MMA warp reads this tile, and it waits for every warp's arrival.": [
        _removed("sm_100 backward", "bar.sync", 3),
    ],
}
HARMLESS = {name: reason for reason, groups in _EXCUSES.items() for group in groups for name in group}
