"""Real ranks under torchrun, on the loopback interface: over gloo on the CPU, and sharing one GPU."""

import json

import pytest
from launching import torchrun
from places import SUPPORT
from rank_program import PARTS

from tilewright.distributed.failures import error_for
from tilewright.distributed.processes import why_no_peers

SHARING_A_GPU = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}


def check(folder, ranks, device, *parts, **environment):
    log = torchrun(ranks, SUPPORT / "rank_program.py", folder, device, *parts, **environment)
    for rank in range(ranks):
        outcomes = json.loads((folder / f"{rank}.json").read_text())
        failures = [f"{name}, on rank {rank}: {outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
        assert not failures, "\n".join(failures)
        assert outcomes.keys() == {name for part in parts for name in PARTS[part]}
    return log


def test_the_fallback_over_gloo(tmp_path):
    check(tmp_path, 2, "cpu", "falls back", "groups", "with kernels", "differing", "missing")


@pytest.mark.exhaustive
def test_the_fallback_on_four_ranks_and_in_torch(tmp_path):
    check(tmp_path, 4, "cpu", "falls back", "gradients", "in torch", "differing", "missing")


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["ops", "gradients", "variants", "kernels", "groups"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_peer_pointers(tmp_path, ranks, part):
    check(tmp_path, ranks, "cuda", part, **SHARING_A_GPU)


@pytest.mark.gpu
def test_a_rank_that_never_arrives(tmp_path):
    assert "for rank 1 to start all_reduce" in check(tmp_path, 2, "cuda", "missing", **SHARING_A_GPU)


@pytest.mark.gpu
def test_shapes_that_differ(tmp_path):
    assert "not all in the same call" in check(tmp_path, 2, "cuda", "differing", **SHARING_A_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_all_time_out_all_come_back(tmp_path, ranks):
    assert check(tmp_path, ranks, "cuda", "deadlocked", **SHARING_A_GPU).count("to signal step 0") >= ranks


@pytest.mark.gpu
def test_in_torch(tmp_path):
    check(tmp_path, 2, "cuda", "in torch", **SHARING_A_GPU)


@pytest.mark.gpu
def test_where_torch_will_not_map_the_peers(tmp_path):
    check(tmp_path, 2, "cuda", "falls back", "with kernels", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="0")


@pytest.mark.gpu
def test_the_benchmark_on_one_rank(tmp_path):
    torchrun(1, "-m", "tilewright", "bench", "distributed", "--json", tmp_path / "figures.json")
    (table,) = json.loads((tmp_path / "figures.json").read_text())["distributed"]["tables"]
    assert "ranks 1, maps_peers True" in table["title"]
    assert len(table["rows"]) == 18


def place(host="a", model="H100", identity="0", reaches="01"):
    return [host, model, identity, list(reaches)]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (place(identity="1"), ""),
        (place(host="b"), "the ranks are on several nodes"),
        (place(model="A100", identity="1"), "the GPUs are not all alike"),
        (place(identity="2"), "rank 0 does not see rank 1's GPU over NVLink"),
    ],
)
def test_which_ranks_map_each_other(other, reason):
    assert why_no_peers([place(), other], 0) == reason
    assert why_no_peers([place()] * 9, 0) == "there are more than 8 ranks"


def test_a_kernels_report_names_the_rank():
    assert "for rank 5 to signal step 7" in str(error_for(1 << 40 | 5 << 32 | 7))
    assert "for rank 3 to start a launch with the key 9" in str(error_for(2 << 40 | 3 << 32 | 9))
    assert "rank 2's is not" in str(error_for(3 << 40 | 2 << 32 | 9))
