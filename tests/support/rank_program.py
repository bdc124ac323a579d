"""What torchrun starts on each rank: `rank_program.py FOLDER DEVICE PART...`. It writes how each case went."""

import json
import os
import sys
import time
import traceback
import warnings
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import rank_cases
import torch
from rank_cases import GRADIENTS, OPS, VARIANTS, Rank, assert_near
from rank_kernels import KERNELS

import tilewright as tw
from tilewright import distributed
from tilewright.distributed import benchmark as bench_distributed
from tilewright.distributed.collectives import exchange
from tilewright.distributed.lookup import group_for
from tilewright.distributed.products import product
from tilewright.distributed.sequence_parallel import ring_forward


def says_once_that_it_falls_back(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            distributed.all_reduce(torch.ones(3, device=rank.device))
    (message,) = (str(each.message) for each in caught if each.category is tw.PerformanceWarning)
    assert "go through gloo" in message
    assert not distributed.maps_peers()
    with pytest.raises(tw.Error, match="cannot map each other's memory"):
        distributed.zeros(4, torch.float32)
    with pytest.raises(tw.Error, match="`x` is sparse"):
        distributed.all_reduce(torch.ones(3, device=rank.device).to_sparse())


def maps_its_peers(rank):
    assert distributed.maps_peers()
    assert distributed.zeros(1, torch.int32).rank_count == rank.count


def a_group_of_some_ranks(rank):
    group, _ = torch.distributed.new_subgroups(rank.count // 2)
    x = rank.data(9, dtype=torch.float32)
    own = x.chunk(2)[rank.number * 2 // rank.count]
    assert_near(distributed.all_reduce(rank.own(x), group=group), own.sum(0), 2)


def a_destroyed_group_is_let_go(rank):
    x, references = torch.ones(3, device=rank.device), []
    for _ in range(3):
        group = torch.distributed.new_group()
        assert distributed.all_reduce(x, group=group).tolist() == [rank.count] * 3
        assert all(each() is None for each in references)
        references.append(weakref.ref(group_for(group.group_name, x)))
        torch.distributed.destroy_process_group(group)


def a_live_group_is_kept(rank):
    x = torch.ones(3, device=rank.device)
    first = group_for(None, x)
    distributed.all_reduce(x, group=torch.distributed.new_group())
    assert group_for(None, x) is first


def layer(x, up, down, group=None):
    hidden = distributed.all_gather_matmul(x, up, group=group).relu()
    return distributed.all_reduce(distributed.matmul_reduce_scatter(hidden, down, group=group), group=group)


def layer_inputs(rank, seed=0):
    return [rank.own(rank.data(*shape, seed=seed) / 4) for shape in ((8, 16), (16, 24), (24, 16))]


def compiled(rank):
    backend = "inductor" if rank.device == "cuda" else "aot_eager"
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend=backend)):
        inputs = [x.requires_grad_() for x in layer_inputs(rank)]
        out = function(*inputs, torch.distributed.group.WORLD)
        results.append([out, *torch.autograd.grad(out, inputs, out)])
    torch.testing.assert_close(*results)
    q = rank.own(rank.data(1, rank.count, 4, 16))
    attend = partial(distributed.ulysses_attention, q, q, q, scale=0.3, window=[5, None])
    assert torch.equal(torch.compile(attend, fullgraph=True, backend=backend)(), attend())


def as_torch_operators(rank):
    x, up, _ = (x.requires_grad_() for x in layer_inputs(rank))
    q, k, v = (rank.own(rank.data(1, 1, 16, 32, seed=seed)).requires_grad_() for seed in range(3))
    torch.library.opcheck(*exchange.as_torch_op(x, ("all_to_all", 0, 1, None), None))
    torch.library.opcheck(*product.as_torch_op(x, up, "matmul_reduce_scatter", None))
    torch.library.opcheck(*ring_forward.as_torch_op(q, k, v, (True, None, False, False, True), None))
    with torch.autocast(rank.device, torch.float16):
        assert distributed.matmul_reduce_scatter(x.float(), up.float()).dtype is torch.float16


def in_a_graph_and_on_side_streams(rank):
    inputs, graph = layer_inputs(rank), torch.cuda.CUDAGraph()
    q = rank.own(rank.data(1, 2, 40, 64))
    first = layer(*inputs), distributed.ring_attention(q, q, q)
    with torch.cuda.graph(graph):
        out, attended = layer(*inputs), distributed.ring_attention(q, q, q)
    for seed in (1, 2, 0):
        inputs[0].copy_(layer_inputs(rank, seed)[0])
        graph.replay()
        assert torch.equal(out, layer(*inputs))
    assert torch.equal(attended, first[1])
    outs = []
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        with torch.cuda.stream(stream):
            outs.append(layer(*inputs))
    torch.cuda.synchronize()
    assert all(torch.equal(each, first[0]) for each in outs)


def the_benchmark_gives_both_sides_the_same_problem(rank):
    sizes = bench_distributed.Sizes((8,), 8, 16, 24, 8, 1)
    with mock.patch.object(bench_distributed, "device_seconds", lambda *_, **__: [1 + rank.number, 6.0]):
        for case in bench_distributed.cases(torch, sizes):
            assert bench_distributed.measure(torch, case, torch.float16, rank.device).ratio == 6 / rank.count


def shapes_that_differ(rank):
    expected = rf"not all in the same call\. .* all_reduce\(x=\({5 + rank.number},\) float32"
    distributed.all_reduce(torch.ones(4, device=rank.device))
    with pytest.raises(tw.Error, match=expected):
        distributed.all_reduce(torch.ones(5 + rank.number, device=rank.device))
        distributed.synchronize()


KEPT = []  # freeing memory fails on a GPU that has trapped


@tw.kernel(warps=1)
def wait_for_the_next_rank(signals):
    tw.meet(signals).wait(0, of=(signals.own_rank + 1) % signals.rank_count)


def ranks_that_wait_for_each_other(rank):
    KEPT.append(signals := distributed.signals(1))
    distributed.all_reduce(torch.ones(4, device=rank.device))
    distributed.synchronize()
    distributed.set_time_limit(3)
    with pytest.raises(tw.Error, match=rf"waited 3 s for rank {(rank.number + 1) % rank.count}"):
        wait_for_the_next_rank(signals)
        distributed.synchronize()


def a_rank_that_never_arrives(rank):
    x = torch.ones(4, device=rank.device)
    distributed.all_reduce(x)
    distributed.synchronize()
    distributed.set_time_limit(0.5)
    if rank.number == 1:
        return time.sleep(3 if x.is_cuda else 1)
    with pytest.raises(tw.Error, match=r"waited 0\.5 s.* for rank 1"):
        distributed.all_reduce(x)
        distributed.synchronize()
    return None


def named(*functions):
    return {function.__name__: function for function in functions}


COLLECTIVES = {
    name: case
    for name, case in (OPS | VARIANTS).items()
    if not any(word in name for word in ("matmul", "attention", "moe"))
}
PARTS = {
    "falls back": named(says_once_that_it_falls_back, a_group_of_some_ranks) | COLLECTIVES,
    "groups": named(a_destroyed_group_is_let_go, a_live_group_is_kept),
    "with kernels": {
        "collective gradients": GRADIENTS["collectives"],
        **{name: GRADIENTS[name] for name in (*rank_cases.PRODUCTS, "ring striped")},
        "ulysses_attention": partial(OPS["ulysses_attention"], calls=1),
    },
    "in torch": named(compiled, as_torch_operators, the_benchmark_gives_both_sides_the_same_problem),
    "ops": named(maps_its_peers) | OPS,
    "gradients": {f"gradient of {name}": case for name, case in GRADIENTS.items()},
    "variants": VARIANTS | named(a_group_of_some_ranks, in_a_graph_and_on_side_streams),
    "kernels": KERNELS,
    # On a GPU, each of these ends the process's use of it.
    "differing": named(shapes_that_differ),
    "deadlocked": named(ranks_that_wait_for_each_other),
    "missing": named(a_rank_that_never_arrives),
}


def main(folder, device, *parts):
    torch.distributed.init_process_group("gloo")
    distributed.set_time_limit(120)
    rank, outcomes = Rank(torch.distributed.get_rank(), torch.distributed.get_world_size(), device), {}
    for name, case in (item for part in parts for item in PARTS[part].items()):
        try:
            # Over gloo every kernel is a local one, which its op's own tests check for races.
            with tw.simulate("sm_80", check=False, schedules=1) if device == "cpu" else nullcontext():
                case(rank)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank.number}.json").write_text(json.dumps(outcomes))
    os._exit(0)  # likewise without freeing anything


if __name__ == "__main__":
    main(*sys.argv[1:])
