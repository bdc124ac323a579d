"""The mutants of test_mutations.py that draw no report, and why.

Each row is a scenario, an instruction, and for each call in the kernel how many of its such instructions may go.
"""

from collections import Counter

_WAIT = "mbarrier.try_wait.parity.shared.b64"
_BEFORE = "tcgen05.fence::before_thread_sync"
_AFTER = "tcgen05.fence::after_thread_sync"
_COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
_PAIR_COMMIT = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.b64"
_WARP_SYNC = "bar.warp.sync"

_EXCUSES = {
    "The next task's block barrier comes before the staging buffer is written again.": [
        ("sm_75", _WARP_SYNC, {"tw.store": 1}),
        ("sm_80", _WARP_SYNC, {"tw.store": 1}),
        ("sm_80 forward", _WARP_SYNC, {"tw.store": 1}),
        ("sm_80 backward", _WARP_SYNC, {"tw.store": 1}),
    ],
    "Only wgmma reads the stage, and the whole warp has just waited for it. Other readers need this sync.": [
        ("sm_90", _WARP_SYNC, {"tw.stream": 2}),
        ("sm_90 unaligned", _WARP_SYNC, {"tw.stream": 2}),
        ("sm_90 syrk", _WARP_SYNC, {"tw.stream": 2}),
        ("sm_90 ping-pong", _WARP_SYNC, {"tw.stream": 2}),
        ("sm_90 stages", _WARP_SYNC, {"tw.stream": 6}),
        ("sm_90 dynamic", _WARP_SYNC, {"tw.stream": 2}),
        ("sm_90 forward", _WARP_SYNC, {"keys.release": 2, "values.release": 2, "queries.release": 1}),
        ("sm_90 backward", _WARP_SYNC, {"rows.release": 1, "held.release": 1}),
    ],
    "Nothing in this kernel goes through TMA.": [
        ("sm_90 unaligned", _WARP_SYNC, {"tw.store": 1}),
        ("sm_90 unaligned", "cp.async.bulk.wait_group.read", {"tw.store": 1}),
        ("sm_90 unaligned", "cp.async.bulk.commit_group", {"tw.store": 1}),
        ("sm_90 unaligned", "fence.mbarrier_init.release.cluster", {"the kernel": 1}),
    ],
    "The fence after B's copy covers A's too.": [
        ("sm_90 unaligned", "fence.proxy.async.shared::cta", {"tw.stream": 1}),
    ],
    "Each cp.async stream syncs, commits and waits for itself, and here another's does it too.": [
        ("sm_80 forward", "cp.async.wait_group", {"tw.stream": 2}),
        ("sm_80 forward", "cp.async.commit_group", {"tw.stream": 2}),
        ("sm_80 forward", "bar.sync", {"tw.stream": 2, "queries.take": 1}),
        ("sm_80 backward", "cp.async.wait_group", {"tw.stream": 2, "held.take": 1}),
        ("sm_80 backward", "cp.async.commit_group", {"tw.stream": 1, "held.take": 1}),
        ("sm_80 backward", "bar.sync", {"tw.stream": 2, "held.take": 2}),
    ],
    "The producer has just waited for the last task's queries, which were released after its keys.": [
        ("sm_90 forward", _WAIT, {"keys.take": 1}),
    ],
    "This gives back a stage whose release lagged, and with mma.sync none does.": [
        ("sm_120", "fence.proxy.async.shared::cta", {"tw.stream": 1}),
        ("sm_120", _WARP_SYNC, {"tw.stream": 1}),
        ("sm_120", "mbarrier.arrive.shared.b64", {"tw.stream": 1}),
    ],
    "These scopes have no copies or stores of their own to wait for.": [
        ("sm_90 stages", opcode, {"tw.shared_scope": 3})
        for opcode in (
            "cp.async.commit_group",
            "cp.async.wait_group",
            "cp.async.bulk.commit_group",
            "cp.async.bulk.wait_group",
        )
    ],
    "The next ring waits for this one's stages, or its producer meets the consumers, with a fence, as it is made.": [
        ("sm_90 stages", "bar.sync", {"the kernel": 1, "tw.shared_scope": 2}),
        ("sm_90 stages", "fence.proxy.async.shared::cta", {"tw.shared_scope": 1, "tw.stream": 1}),
    ],
    "The other ring's stage does not overlap this one, or a stage that was released after it has been waited for.": [
        ("sm_90 stages", _WAIT, {"tw.stream": 4}),
    ],
    "The operation before has ended with a sync, and used other memory.": [
        ("sm_80 tiles", "bar.sync", {"x": 1, "tw.solve_triangular": 1}),
    ],
    "Turns change only speed.": [
        ("sm_90 forward", "bar.sync", {"turn": 2}),
    ],
    "These registers have not been used since the last fence.": [
        ("sm_90 forward", "wgmma.fence.sync.aligned", {"tw.dot": 1}),
        ("sm_90 backward", "wgmma.fence.sync.aligned", {"tw.dot": 3}),
    ],
    "The next commit comes before any wait.": [
        ("sm_90 backward", "wgmma.commit_group.sync.aligned", {"tw.mma": 1}),
        ("sm_120", "cp.async.bulk.commit_group", {"tw.store": 1}),
    ],
    "Two tasks of one slice each never come back to a staging buffer.": [
        ("sm_90 forward", _WARP_SYNC, {"tw.store": 1}),
        ("sm_90 forward", "cp.async.bulk.wait_group.read", {"tw.store": 1}),
    ],
    "Nothing has used tensor memory yet.": [
        ("sm_100", _BEFORE, {"the kernel": 1}),
        ("sm_100", _AFTER, {"the kernel": 1}),
        ("sm_100 multicast", _BEFORE, {"the kernel": 1}),
        ("sm_100 multicast", _AFTER, {"the kernel": 1}),
        ("sm_100 forward", _BEFORE, {"the kernel": 1}),
        ("sm_100 forward", _AFTER, {"the kernel": 1}),
        ("sm_100 backward", _BEFORE, {"the kernel": 1}),
        ("sm_100 backward", _AFTER, {"the kernel": 1}),
    ],
    "This wait at the end is for MMAs whose result nothing reads, and here there are none.": [
        ("sm_100", _PAIR_COMMIT, {"the kernel": 1}),
        ("sm_100", _WAIT, {"the kernel": 1}),
        ("sm_100 multicast", _COMMIT, {"the kernel": 1}),
        ("sm_100 multicast", _WAIT, {"the kernel": 1}),
        ("sm_100 forward", _COMMIT, {"the kernel": 1}),
        ("sm_100 forward", _WAIT, {"the kernel": 1}),
        ("sm_100 backward", _COMMIT, {"the kernel": 1}),
        ("sm_100 backward", _WAIT, {"the kernel": 1}),
    ],
    "The lanes have done nothing on their own since they were last together.": [
        ("sm_100", _WARP_SYNC, {"tw.accumulator": 1}),
        ("sm_100 multicast", _WARP_SYNC, {"tw.accumulator": 1}),
        ("sm_100 forward", _WARP_SYNC, {"tw.accumulator": 1, "tw.dot": 2, "tw.mma": 4}),
        ("sm_100 backward", _WARP_SYNC, {"tw.accumulator": 2, "tw.dot": 4, "tw.mma": 2, "rows.release": 1}),
    ],
    "The sync at the allocation of tensor memory, or at its release, comes next.": [
        ("sm_100", "barrier.cluster", {"the kernel": 1}),
        ("sm_100 forward", "bar.sync", {"the kernel": 1}),
        ("sm_100 backward", "bar.sync", {"the kernel": 1}),
    ],
    "Handovers keep their order, and a wait for another one shows that this has happened.": [
        ("sm_100 forward", _WAIT, {"keys.take": 1, "values.take": 1, "tw.dot": 2, "tw.mma": 5}),
        ("sm_100 backward", _WAIT, {"tw.dot": 5, "tw.mma": 3, "tw.store": 2, "tw.sync": 1, "total": 1}),
    ],
    "Another handover's fence comes before tensor memory is used, or the wait told of nothing new.": [
        ("sm_100 forward", _AFTER, {"tw.dot": 2, "tw.mma": 5, "tw.any_in_warp": 1}),
        ("sm_100 backward", _AFTER, {"tw.dot": 7, "tw.mma": 4, "tw.store": 2, "tw.sync": 1, "total": 1}),
    ],
    "Whoever waits for this commit also waits for another that covers the same MMAs.": [
        ("sm_100 forward", _COMMIT, {"tw.mma": 2, "tw.any_in_warp": 1, "values.release": 1}),
        ("sm_100 backward", _COMMIT, {"tw.dot": 2, "tw.mma": 2, "tw.store": 1, "total": 1, "held.release": 1}),
    ],
    "Nothing has used tensor memory since the last fence, or another comes before the handover that counts.": [
        ("sm_100 forward", _BEFORE, {"tw.accumulator": 1, "tw.dot": 2, "tw.mma": 3}),
        ("sm_100 backward", _BEFORE, {"tw.accumulator": 2, "tw.dot": 4}),
    ],
    "A later wait comes before the columns are handed back. The hardware itself waits for the registers.": [
        ("sm_100 backward", "tcgen05.wait::ld.sync.aligned", {"an expression": 2, "tw.store": 1, "total": 1}),
    ],
    "Only the MMA warp reads this tile, and it waits for every warp's arrival.": [
        ("sm_100 backward", "bar.sync", {"tw.sync": 1}),
    ],
}


def _changes(opcode):
    return (
        ["arrives at once"]
        if "tcgen05.commit" in opcode
        else ["removed", *["one more pending"] * ("wait_group" in opcode)]
    )


# Two of those waits are never reached, since the stages do not overlap.
HARMLESS = Counter({f"sm_90 stages: {_WAIT} at tw.stream other parity": 2})
for scenario, opcode, calls in (row for rows in _EXCUSES.values() for row in rows):
    for call, count in calls.items():
        HARMLESS.update({f"{scenario}: {opcode} at {call} {change}": count for change in _changes(opcode)})
